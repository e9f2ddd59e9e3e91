"""Linear-SVM transfer with few labels, and with noisy clouds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import RandomState, as_generator, check_count
from pointcloud_manifold.learning.evaluation.transfer import (
    TransferScore,
    check_costs,
    check_share,
    index_classes,
    svm_transfer,
)


@dataclass(frozen=True)
class FewLabelScore:
    """The test accuracies for one share of labels, from :func:`few_label_transfer`.

    Attributes
    ----------
    mean : float
    std : float
        Their mean and standard deviation over the draws.
    draws : tuple of TransferScore

    Examples
    --------
    >>> from pointcloud_manifold.learning import few_label_transfer
    >>> codes, labels = [[0.0], [0.2], [0.4], [9.0], [9.2], [9.4]], [0, 0, 0, 1, 1, 1]
    >>> score = few_label_transfer(codes, labels, codes, labels, shares=[0.5], C=1)[0.5]
    >>> score.std, [draw.n_labels for draw in score.draws]
    (0.0, [3, 3, 3])
    """

    mean: float
    std: float
    draws: tuple[TransferScore, ...]


def few_label_transfer(
    train_codes: Any,
    train_labels: Any,
    test_codes: Any,
    test_labels: Any,
    *,
    shares: Sequence[float] = (0.5, 0.1, 0.05, 0.01),
    n_draws: int = 3,
    protocol: str = "rescaled",
    C: float | Sequence[float] | None = None,
    random_state: RandomState = 0,
) -> dict[float, FewLabelScore]:
    """Run :func:`svm_transfer` on random parts of the training set.

    C is chosen within each part, so that no further label is used. The parts depend only on the
    labels and `random_state`: two encoders are compared on the same ones.

    Parameters
    ----------
    train_codes, train_labels, test_codes, test_labels : array-like
        As for :func:`svm_transfer`.
    shares : sequence of float
        The shares of the training set that keep their labels, each in (0, 1].
    n_draws : int
        How many parts to draw for each share.
    protocol, C, random_state
        As for :func:`svm_transfer`.

    Returns
    -------
    dict of float to FewLabelScore
        By share.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Table 7.

    Examples
    --------
    >>> from pointcloud_manifold.learning import few_label_transfer
    >>> codes, labels = [[0.0], [0.2], [0.4], [9.0], [9.2], [9.4]], [0, 0, 0, 1, 1, 1]
    >>> scores = few_label_transfer(codes, labels, codes, labels, shares=[1, 0.5], C=1)
    >>> {share: score.mean for share, score in scores.items()}
    {1.0: 1.0, 0.5: 1.0}
    """
    shares = [check_share(share, "shares") for share in np.ravel(shares).tolist()]
    seeds = as_generator(random_state).integers(2**63, size=check_count(n_draws, "n_draws"))
    data, scores = (train_codes, train_labels, test_codes, test_labels), {}
    with progress("Fitting SVMs", len(seeds) * sum(shares)) as bar:
        for share in shares:
            turns = bar.each([share] * len(seeds), float)  # A fit's time follows its share.
            draws = tuple(
                svm_transfer(*data, protocol=protocol, C=C, label_share=share, random_state=seed)
                for _, seed in zip(turns, seeds.tolist(), strict=True)
            )
            accuracies = np.array([draw.accuracy for draw in draws])
            scores[share] = FewLabelScore(float(accuracies.mean()), float(accuracies.std()), draws)
    return scores


def noise_transfer(
    encode: Callable[[Any], Any] | Mapping[float, Callable[[Any], Any]],
    train_clouds: Any,
    train_labels: Any,
    test_clouds: Any,
    test_labels: Any,
    *,
    noise: Callable[..., Any],
    levels: Sequence[float] | None = None,
    protocol: str = "rescaled",
    C: float | Sequence[float] | None = None,
    random_state: RandomState = 0,
) -> dict[float, TransferScore]:
    """Add noise to the training and test clouds, encode them, and run :func:`svm_transfer`.

    Parameters
    ----------
    encode : callable, or dict of float to callable
        Maps what `noise` returns to codes, as a fitted model's ``transform`` does. The paper
        trains one encoder for each level, on clouds with that noise: pass those as a dict.
    train_clouds : array-like of shape (N, n, D)
    train_labels : array-like of shape (N,)
    test_clouds : array-like of shape (M, n, D)
    test_labels : array-like of shape (M,)
    noise : callable
        Called as ``noise(clouds, level, random_state=seed)``. The paper's is
        :func:`~pointcloud_manifold.datasets.add_noise`.
    levels : sequence of float, optional
        By default the keys of `encode`, or else the paper's 0.01, 0.05, 0.1 and 0.2.
    protocol, C
        As for :func:`svm_transfer`.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Gives one seed for the training clouds' noise and one for the test clouds', at all levels.

    Returns
    -------
    dict of float to TransferScore
        By level.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Table 2 and
    Appendix D.4.

    Examples
    --------
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.learning import noise_transfer
    >>> sizes = np.array([1, 5] * 4)
    >>> clouds = sizes[:, None, None] * np.random.default_rng(0).normal(size=(8, 50, 3))
    >>> data = clouds[:6], sizes[:6], clouds[6:], sizes[6:]
    >>> scores = noise_transfer(lambda x: x.std(1), *data, noise=pcm.datasets.add_noise, C=1)
    >>> scores[0.05].accuracy
    1.0
    """
    if levels is None:
        levels = list(encode) if isinstance(encode, Mapping) else (0.01, 0.05, 0.1, 0.2)
    encoders: dict[float, Any] = {
        level: encode.get(level) if isinstance(encode, Mapping) else encode
        for level in np.ravel(levels).tolist()
    }
    for level, encoder in encoders.items():
        if not callable(encoder):
            raise ValueError(
                f"encode must give a function of clouds, such as a model's transform, for the "
                f"level {level}: got {type(encoder).__name__}"
            )
    if not callable(noise):
        raise ValueError(f"noise must be a function of clouds and a level, got {noise!r}")
    # Encoding is slow, so check the arguments of svm_transfer before it.
    check_costs(protocol, C)
    index_classes(train_labels, len(train_clouds), test_labels, len(test_clouds))
    train_seed, test_seed, seed = as_generator(random_state).integers(2**32, size=3).tolist()
    with progress("Scoring levels of noise", len(encoders)) as bar:
        return {
            level: svm_transfer(
                encoder(noise(train_clouds, level, random_state=train_seed)),
                train_labels,
                encoder(noise(test_clouds, level, random_state=test_seed)),
                test_labels,
                protocol=protocol,
                C=C,
                random_state=seed,
            )
            for level, encoder in bar.each(encoders.items())
        }
