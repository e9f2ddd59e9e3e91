"""The five radial kernels, as functions of the squared radius in bandwidths."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

KERNELS = ("gaussian", "uniform", "triangular", "epanechnikov", "sigmoid")
#: The kernels that vanish outside the unit ball, up to their normalizing constants.
COMPACT: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda squared: (squared <= 1).to(squared.dtype),
    "triangular": lambda squared: (1 - squared.clamp(min=1e-32).sqrt()).relu(),
    "epanechnikov": lambda squared: (1 - squared).relu(),
}
#: Below this squared radius the sigmoid kernel is evaluated by its series, because the derivatives
#: of the square root are infinite at zero.
_SERIES_BELOW = 0.01
_SERIES_TERMS = 7


def log_mass(kernel: str, dim: int) -> float:
    """Return the logarithm of the integral of the kernel that is one at the origin."""
    if kernel == "gaussian":
        return dim / 2 * math.log(2 * math.pi)
    log_ball = dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1)
    if kernel == "sigmoid":
        from scipy.special import zeta  # Slow to import, and only needed here.

        # The integral of r^(D - 1) sech r is 2 Gamma(D) times Dirichlet's beta function.
        beta = math.pi / 4 if dim == 1 else (zeta(dim, 0.25) - zeta(dim, 0.75)) / 4.0**dim
        return log_ball + math.lgamma(dim + 1) + math.log(2 * beta)
    means = {"uniform": 1, "triangular": 1 / (dim + 1), "epanechnikov": 2 / (dim + 2)}
    return log_ball + math.log(means[kernel])


def log_sigmoid(squared: Tensor) -> Tensor:
    """Return ``log sech r``, at any radius."""
    radius = squared.clamp(min=_SERIES_BELOW).sqrt()
    values = math.log(2) - radius - (-2 * radius).exp().log1p()
    close = (squared < _SERIES_BELOW).nonzero(as_tuple=True)
    return values.index_put_(close, -_hyperbolic(squared[close], 0).log())


def sigmoid_and_slope(squared: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``K = sech r`` and ``-K' / r``."""
    radius = squared.clamp(min=_SERIES_BELOW).sqrt()
    decay = (-radius).exp()
    values = 2 / (decay + decay.reciprocal())
    slopes = values * (1 - values * decay) / radius
    close = (squared < _SERIES_BELOW).nonzero(as_tuple=True)
    if len(close[0]) == 0:
        return values, slopes
    sech = _hyperbolic(squared[close], 0).reciprocal()
    slope = _hyperbolic(squared[close], 1) * sech**2
    return values.index_put(close, sech), slopes.index_put(close, slope)


def _hyperbolic(squared: Tensor, odd: int) -> Tensor:
    """Return ``cosh r``, or if `odd` ``sinh(r) / r``, for small r."""
    total = torch.zeros_like(squared)
    for term in reversed(range(_SERIES_TERMS)):
        total = total * squared + 1 / math.factorial(2 * term + odd)
    return total


def sigmoid_reach(nearest: float, n_points: int, dtype: torch.dtype) -> float:
    """Return the reach of `Pairs` that keeps every sigmoid term above the rounding of `dtype`.

    It serves targets that lie up to `nearest` from their closest point.
    """
    further = math.log(2 * n_points / torch.finfo(dtype).eps)
    return math.sqrt(further * (further + 2 * nearest))
