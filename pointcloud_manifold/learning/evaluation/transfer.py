"""How well a linear SVM classifies the codes of an encoder."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from sklearn.metrics import recall_score
from sklearn.svm import LinearSVC

from pointcloud_manifold._progress import Bar, progress
from pointcloud_manifold._validation import RandomState, as_generator, check_choice, check_positive
from pointcloud_manifold.learning.labels import as_classes, as_codes, positions, spread

#: The values of C that each protocol chooses from.
_COSTS = {"rescaled": tuple(4.0**k for k in range(-1, 7)), "paper": (1.0,)}
_N_FOLDS = 5
#: Cross-validation stops early once this many codes have been held out.
_ENOUGH_HELD_OUT = 1500
#: A fall by this over the root of the count is at least twice the standard error of an accuracy.
_CLEAR_FALL = 1.0
#: The solver's tolerance. The final fit has scikit-learn's default. A looser one halves the time at
#: a large C, and changes about one prediction in a thousand, which is too few to decide on a C.
_FINAL_TOLERANCE, _VALIDATION_TOLERANCE = 1e-4, 1e-3


@dataclass(frozen=True)
class TransferScore:
    """The result of :func:`svm_transfer`. Accuracies run from 0 to 1.

    Attributes
    ----------
    accuracy : float
        The share of the test codes that were classified correctly.
    class_accuracy : float
        The mean of that share over the test set's classes.
    validation_accuracy : float or None
        The accuracy of `C` on held-out training codes; None if there was no C to choose.
    C : float
        The weight of the loss in the final fit.
    n_labels : int
        How many training codes were used.
    predictions : ndarray of shape (M,)
        The label given to each test code.

    Examples
    --------
    >>> from pointcloud_manifold.learning import svm_transfer
    >>> codes, labels = [[0.0], [0.2], [0.4], [9.0], [9.2], [9.4]], [0, 0, 0, 1, 1, 1]
    >>> score = svm_transfer(codes, labels, [[1.0], [2.0], [8.0]], [0, 1, 1], protocol="paper")
    >>> score.predictions.tolist(), score.class_accuracy
    ([0, 0, 1], 0.75)
    """

    accuracy: float
    class_accuracy: float
    validation_accuracy: float | None
    C: float
    n_labels: int
    predictions: np.ndarray = field(repr=False, compare=False)


def svm_transfer(
    train_codes: Any,
    train_labels: Any,
    test_codes: Any,
    test_labels: Any,
    *,
    protocol: str = "rescaled",
    C: float | Sequence[float] | None = None,
    label_share: float = 1.0,
    random_state: RandomState = 0,
) -> TransferScore:
    r"""Fit a linear SVM to the training codes, and score it on the test codes.

    The classifier is scikit-learn's ``LinearSVC``, with its primal solver. For each class against
    the rest, with :math:`y_i = \pm 1`, it solves

    .. math:: \min_{w, b} \tfrac12 (|w|^2 + b^2) + C \sum_i \max(0, 1 - y_i (w^\top z_i + b))^2.

    Parameters
    ----------
    train_codes : array-like of shape (N, dim)
    train_labels : array-like of shape (N,)
        Whole numbers or text, of two classes or more.
    test_codes : array-like of shape (M, dim)
    test_labels : array-like of shape (M,)
        A label that no training code has counts as an error.
    protocol : {"rescaled", "paper"}
        "rescaled" subtracts the training codes' mean, divides by their root mean square distance
        from it, and chooses C from 1/4, 1, 4, ..., 4096. Shifting, turning or inflating the codes
        then changes nothing. "paper" takes C = 1 on the raw codes, and so also judges their scale.
    C : float or sequence of float, optional
        Replaces the protocol's values. Of several, the smallest with the best validation accuracy
        is fitted to all training codes. Stratified fifths of these are held out in turn, until
        1,500 codes or all have been. Larger values are skipped once the accuracy has fallen by
        two standard errors or more. The test set has no part in the choice.
    label_share : float
        The share of the training set to use, in (0, 1]: drawn from each class in proportion, with
        at least one code of each. Rescaling and validation see only those.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Draws that share and the folds.

    Returns
    -------
    TransferScore

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Table 1.

    Examples
    --------
    >>> from pointcloud_manifold.learning import svm_transfer
    >>> train, test = [[0.0], [1.0], [8.0], [9.0]], [[2.0], [7.0]]
    >>> svm_transfer(train, ["cone", "cone", "box", "box"], test, ["cone", "box"]).accuracy
    1.0
    """
    costs, share = check_costs(protocol, C), check_share(label_share, "label_share")
    train = as_codes(train_codes, "train_codes")
    test = as_codes(test_codes, "test_codes", train.shape[1])
    names, classes, truth = index_classes(train_labels, len(train), test_labels, len(test))
    rng = as_generator(random_state)
    if share < 1:
        rows = _stratified_subset(classes, share, rng)
        train, classes = train[rows], classes[rows]
    if protocol == "rescaled":
        centre, scale = train.mean(0), spread(train, "train_codes")
        train, test = (train - centre) / scale, (test - centre) / scale

    with progress("Fitting the SVM", len(costs) + (len(costs) > 1)) as bar:
        cost, validation = costs[0], None
        if len(costs) > 1:
            accuracies = _validate(train, classes, costs, rng, bar)
            cost, validation = costs[accuracies.argmax()], float(accuracies.max())
        found = _classify(train, classes, test, cost, _FINAL_TOLERANCE)
    per_class = recall_score(truth, found, labels=np.unique(truth), average="macro")
    accuracy = float(np.mean(found == truth))
    return TransferScore(accuracy, float(per_class), validation, cost, len(train), names[found])


def check_costs(protocol: str, C: float | Sequence[float] | None) -> list[float]:
    """Return the values of C to choose from, in rising order."""
    default = _COSTS[check_choice(protocol, "protocol", _COSTS)]
    costs = np.ravel(default if C is None else C).tolist()
    if not costs:
        raise ValueError(f"C must be a number or hold at least one, got {C!r}")
    return sorted({check_positive(cost, "C") for cost in costs})


def check_share(share: float, name: str) -> float:
    """Return `share` as a float in (0, 1]."""
    if check_positive(share, name) > 1:
        raise ValueError(f"{name} must be at most 1 (0.05 for 5%), got {share!r}")
    return float(share)


def index_classes(
    train_labels: Any, n_train: int, test_labels: Any, n_test: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the training set's labels, and both sets' indices into them.

    Classes that only the test set has get negative indices.
    """
    names, classes = as_classes(train_labels, "train_labels", n_train, at_least=2)
    tested, truth = as_classes(test_labels, "test_labels", n_test)
    known = positions(tested, names)
    if (known < 0).all():
        raise ValueError(
            f"test_labels must share classes with train_labels, got {tested[:3].tolist()} "
            f"and the like against {names[:3].tolist()}"
        )
    return names, classes, np.where(known < 0, -1 - np.arange(len(known)), known)[truth]


def _shuffled_by_class(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.lexsort((rng.random(len(classes)), classes))


def _stratified_subset(classes: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return a `share` of the rows, from each class in proportion and with at least one of each.

    Each row gets a priority: 0 for the first of its class, and else about its quantile within the
    class. For one seed, the rows of a smaller share are therefore among those of a larger one.
    """
    order, sizes = _shuffled_by_class(classes, rng), np.bincount(classes)
    ranks = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    priority = np.where(ranks == 0, 0, (ranks + rng.random(len(order))) / np.repeat(sizes, sizes))
    return np.sort(order[priority.argsort()[: max(len(sizes), round(share * len(order)))]])


def _validate(
    codes: np.ndarray,
    classes: np.ndarray,
    costs: Sequence[float],
    rng: np.random.Generator,
    bar: Bar,
) -> np.ndarray:
    """Return the accuracies of the rising `costs` on held-out codes, until they clearly fall.

    The fits at a large C take most of the time, and only overfit more once the accuracy falls.
    The folds are stratified. Unlike scikit-learn's, they allow classes of fewer codes than folds.
    """
    order = _shuffled_by_class(classes, rng)
    folds = [order[first::_N_FOLDS] for first in range(min(_N_FOLDS, len(order)))]
    folds = folds[: 1 + np.searchsorted(np.cumsum([len(held) for held in folds]), _ENOUGH_HELD_OUT)]

    def count_hits(cost: float, held: np.ndarray) -> int:
        train = np.delete(codes, held, 0), np.delete(classes, held)
        found = _classify(*train, codes[held], cost, _VALIDATION_TOLERANCE)
        return int(np.sum(found == classes[held]))

    n_held, accuracies = sum(map(len, folds)), []
    pool = ThreadPoolExecutor(torch.get_num_threads())  # LinearSVC releases the GIL.
    try:
        jobs = [[pool.submit(count_hits, cost, held) for held in folds] for cost in costs]
        for fits in bar.each(jobs):
            accuracies.append(sum(fit.result() for fit in fits) / n_held)
            if accuracies[-1] < max(accuracies) - _CLEAR_FALL / n_held**0.5:
                break
    finally:  # Also after Ctrl-C, only the fits that have begun are waited for.
        pool.shutdown(cancel_futures=True)
    return np.array(accuracies)


def _classify(
    train: np.ndarray, classes: np.ndarray, test: np.ndarray, cost: float, tolerance: float
) -> np.ndarray:
    """Return the classes of the `test` codes under an SVM that is fitted to the `train` codes."""
    if (classes == classes[0]).all():  # A fold of very few labels may have only one class.
        return np.full(len(test), classes[0])
    # The dual solver does not converge at a large C. The primal one uses no random numbers, but
    # without a seed scikit-learn would still draw one from NumPy's global generator.
    return (
        LinearSVC(C=cost, tol=tolerance, dual=False, random_state=0)
        .fit(train, classes)
        .predict(test)
    )
