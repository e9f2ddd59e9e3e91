"""How well a Gaussian mixture finds the classes among codes."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score, silhouette_score
from sklearn.mixture import GaussianMixture

from pointcloud_manifold._limits import MAX_MATRIX_ENTRIES, check_size
from pointcloud_manifold._validation import RandomState, as_generator, check_count
from pointcloud_manifold.learning.labels import as_classes, as_codes, spread


@dataclass(frozen=True)
class ClusteringScore:
    """The result of :func:`gmm_clustering`. Each score is 1 at best.

    Attributes
    ----------
    nmi : float
        The normalized mutual information of the test codes' clusters and classes.
    ari : float
        Their adjusted Rand index.
    silhouette : float
        The silhouette coefficient of the clusters, by Euclidean distance. NaN if the test codes
        fall into one cluster, or each into its own.
    mixture : sklearn.mixture.GaussianMixture
        The fitted mixture, in the codes' own units.

    Examples
    --------
    >>> from pointcloud_manifold.learning import gmm_clustering
    >>> codes, labels = [[0.0], [0.2], [0.4], [9.0], [9.2], [9.4]], [0, 0, 0, 1, 1, 1]
    >>> score = gmm_clustering(codes, codes, labels, n_init=1)
    >>> sorted(score.mixture.means_.round(1).ravel().tolist())
    [0.2, 9.2]
    """

    nmi: float
    ari: float
    silhouette: float
    mixture: GaussianMixture = field(repr=False, compare=False)


def gmm_clustering(
    train_codes: Any,
    test_codes: Any,
    test_labels: Any,
    *,
    n_components: int | None = None,
    n_init: int = 10,
    random_state: RandomState = 0,
) -> ClusteringScore:
    """Fit a Gaussian mixture to the training codes, and score its clusters of the test codes.

    The covariances are full, and their floor is a millionth of the codes' variance, so the scores
    do not depend on the codes' scale.

    Parameters
    ----------
    train_codes : array-like of shape (N, dim)
        The paper passes its training and validation sets together.
    test_codes : array-like of shape (M, dim)
    test_labels : array-like of shape (M,)
    n_components : int, optional
        By default the number of classes in `test_labels`.
    n_init : int
        How many starts to try. The fit under which the training codes are likeliest is kept.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    ClusteringScore

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Table 6 and
    Appendix E.1.1.

    Examples
    --------
    >>> from pointcloud_manifold.learning import gmm_clustering
    >>> codes, labels = [[0.0], [0.2], [0.4], [9.0], [9.2], [9.4]], [0, 0, 0, 1, 1, 1]
    >>> score = gmm_clustering(codes, codes, labels, n_init=1)
    >>> round(score.nmi, 3), round(score.silhouette, 2)
    (1.0, 0.97)
    """
    train = as_codes(train_codes, "train_codes")
    test = as_codes(test_codes, "test_codes", train.shape[1])
    names, truth = as_classes(test_labels, "test_labels", len(test))
    count = len(names) if n_components is None else check_count(n_components, "n_components")
    if count > len(train):
        raise ValueError(f"train_codes must hold {count} codes or more, got {len(train)}")
    check_size(
        count * train.shape[1] ** 2,
        "entries in the mixture's covariance matrices",
        MAX_MATRIX_ENTRIES,
        "project the codes to fewer dimensions first",
    )
    mixture = GaussianMixture(
        count,
        reg_covar=1e-6 * spread(train, "train_codes") ** 2 / train.shape[1],
        max_iter=1000,
        n_init=check_count(n_init, "n_init"),
        random_state=int(as_generator(random_state).integers(2**32)),
    )
    clusters = mixture.fit(train).predict(test)
    defined = 1 < len(np.unique(clusters)) < len(test)
    return ClusteringScore(
        float(normalized_mutual_info_score(truth, clusters)),
        float(adjusted_rand_score(truth, clusters)),
        float(silhouette_score(test - test.mean(0), clusters)) if defined else math.nan,
        mixture,
    )
