"""The linear SVM of scikit-learn's ``LinearSVC``, solved exactly by the finite Newton method.

For each class against the rest, with a constant one appended to the codes, it minimizes
``|w|^2 / 2 + C sum_i max(0, 1 - y_i w.x_i)^2``. Given the rows that violate the margin, that is a
ridge regression, so a few linear solves find the minimum however ill-conditioned the codes are.
See Keerthi and DeCoste, "A Modified Finite Newton Method for Fast Solution of Large Scale Linear
SVMs". All products use SciPy's BLAS: NumPy's has its own threads, and the two would contend.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import blas, cho_factor, cho_solve

#: Past this value of ``C sum |x|^2``, the penalty drowns in the rounding of the normal equations.
_MAX_STIFFNESS = 1e14
#: A step that lowers the objective by less than this share of it ends the search.
_RTOL = 1e-12


def fit_svm(
    codes: np.ndarray, classes: np.ndarray, n_classes: int, costs: Sequence[float]
) -> np.ndarray:
    """Return weights ``(len(costs), n_classes, dim + 1)``, the intercept last, for each C.

    `classes` run from 0 to ``n_classes - 1``. Each C starts from the solution for the one before.
    """
    rows = np.ones((len(codes), codes.shape[1] + 1))
    rows[:, :-1] = codes
    if not (stiffness := max(costs) * np.einsum("ij,ij", rows, rows)) <= _MAX_STIFFNESS:
        raise ValueError(
            f"C = {max(costs):g} times the codes' sum of squares is {stiffness:.3g}, expected at "
            f"most {_MAX_STIFFNESS:g}: lower C, or rescale the codes"
        )
    full = blas.dsyrk(1.0, rows.T) if len(rows) >= rows.shape[1] else None
    weights = np.empty((len(costs), n_classes, rows.shape[1]))
    for label in range(n_classes):
        problem = _OneAgainstRest(rows, np.where(classes == label, 1.0, -1.0), full)
        for index, cost in enumerate(costs):
            weights[index, label] = problem.solve(0.5 / cost)
    return weights


def predict_svm(weights: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the class of each code under the `weights` ``(n_classes, dim + 1)``."""
    return (blas.dgemm(1.0, codes, weights[:, :-1], trans_b=True) + weights[:, -1]).argmax(1)


class _OneAgainstRest:
    """One class's problem. It keeps its solution and its normal equations from solve to solve."""

    def __init__(self, rows: np.ndarray, signs: np.ndarray, full_gram: np.ndarray | None) -> None:
        self.rows, self.signs = rows, signs
        self.weights, self.slack = np.zeros(rows.shape[1]), np.ones(len(rows))
        #: The rows that `gram` (its upper triangle) and `moment` are sums over.
        self.summed = np.ones(len(rows), bool)
        self.gram = None if full_gram is None else full_gram.copy("F")
        self.moment = blas.dgemv(1.0, rows.T, signs)

    def solve(self, ridge: float) -> np.ndarray:
        """Return the minimizer of ``ridge |w|^2 + |max(slack, 0)|^2``."""
        value = self._objective(ridge)
        while True:
            active = self.slack > 0
            step = self._regress(active, ridge) - self.weights
            fall = self.signs * blas.dgemv(1.0, self.rows.T, step, trans=True)
            exact = np.array_equal(self.slack > fall, active)
            length = 1.0 if exact else self._line_search(step, fall, ridge)
            self.weights = self.weights + length * step
            self.slack -= length * fall
            before, value = value, self._objective(ridge)
            if exact or not before - value > _RTOL * before:
                return self.weights

    def _objective(self, ridge: float) -> float:
        return ridge * np.square(self.weights).sum() + np.square(self.slack.clip(min=0)).sum()

    def _regress(self, active: np.ndarray, ridge: float) -> np.ndarray:
        """Return the ridge regression of the signs on the `active` rows, by the smaller system."""
        if not active.any():
            return np.zeros_like(self.weights)
        if np.count_nonzero(active) < len(self.weights):
            columns = self.rows[active].T
            kernel = blas.dsyrk(1.0, columns, trans=True)
            return blas.dgemv(1.0, columns, _solve_shifted(kernel, ridge, self.signs[active]))
        assert self.gram is not None
        if np.count_nonzero(active != self.summed) > np.count_nonzero(active):
            self.gram[:], self.moment[:], self.summed[:] = 0, 0, False
        for factor, changed in ((1.0, active & ~self.summed), (-1.0, self.summed & ~active)):
            if changed.any():
                columns = self.rows[changed].T
                self.gram = blas.dsyrk(factor, columns, 1.0, self.gram, overwrite_c=True)
                self.moment += blas.dgemv(factor, columns, self.signs[changed])
        self.summed = active
        return _solve_shifted(self.gram.copy("F"), ridge, self.moment)

    def _line_search(self, step: np.ndarray, fall: np.ndarray, ridge: float) -> float:
        """Return the best length for `step`, along which the objective's slope is a polyline."""
        active = self.slack > 0
        offset = ridge * (self.weights * step).sum() - (self.slack * fall)[active].sum()
        rate = ridge * np.square(step).sum() + np.square(fall[active]).sum()
        crossing = np.flatnonzero(np.where(active, fall > 0, fall < 0))
        kinks = self.slack[crossing] / fall[crossing]
        order = kinks.argsort()
        kinks, fall = kinks[order], fall[crossing[order]]
        changes = -fall * np.abs(fall)  # A row that leaves takes its curvature along.
        rates = rate + np.append(0, changes.cumsum())
        offsets = offset - np.append(0, (changes * kinks).cumsum())
        piece = np.append(offsets[:-1] + rates[:-1] * kinks >= 0, True).argmax()
        return -offsets[piece] / rates[piece] if rates[piece] > 0 else 0.0


def _solve_shifted(upper: np.ndarray, shift: float, right: np.ndarray) -> np.ndarray:
    """Solve ``(A + shift I) x = right``, overwriting the `upper` triangle of A."""
    upper[np.diag_indices_from(upper)] += shift
    factor = cho_factor(upper, overwrite_a=True, check_finite=False)
    return cho_solve(factor, right, check_finite=False)
