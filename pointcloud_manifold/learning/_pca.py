"""Principal components on a Riemannian manifold, under its metric."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pointcloud_manifold._validation import as_shaped, as_tensor
from pointcloud_manifold.learning.shapes.components import check_n_components, principal_components


class MetricPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    r"""Principal components of the data's logarithms at their Frechet mean, under the metric.

    The components :math:`e_k` are orthonormal under the metric at the mean :math:`\mu`, and a
    point x has the scores :math:`\langle e_k, \log_\mu x \rangle_\mu`. So a motion that the metric
    hardly charges for, such as the spin of a ring, explains hardly any variance. geomstats'
    ``TangentPCA`` takes Euclidean components instead. On clouds no dense matrix is formed.

    Parameters
    ----------
    space : PointCloudStatisticalManifold or LatentSpace
        Or the quotient of a space of clouds. For clouds whose rows are corresponding landmarks,
        make the space with ``landmarks=True``.
    n_components : int or None
        None keeps all that have variance.

    Attributes
    ----------
    mean_ : ndarray, shape ``space.shape``
    components_ : ndarray, shape ``(n_components, *space.shape)``
        Tangent vectors at the mean.
    explained_variance_, explained_variance_ratio_ : ndarray, shape (n_components,)

    See Also
    --------
    ShapeAtlas : Components of surfaces, from shapes in any pose.

    References
    ----------
    Fletcher, Lu, Pizer and Joshi, "Principal Geodesic Analysis for the Study of Nonlinear
    Statistics of Shape".

    Examples
    --------
    The codes vary more along their first axis, but the second moves the shape further:

    >>> import torch
    >>> import pointcloud_manifold as pcm
    >>> clouds = pcm.PointCloudStatisticalManifold(1, 2, bandwidth=1.0)
    >>> space = pcm.LatentSpace(lambda z: (z * torch.tensor([0.1, 3]))[:, None], 2, clouds)
    >>> pca = pcm.learning.MetricPCA(space, 1).fit([[2, 0], [-2, 0], [0, 1], [0, -1]])
    >>> abs(pca.components_).round(2).tolist()
    [[0.0, 0.33]]
    """

    def __init__(self, space: Any, n_components: int | None = 2) -> None:
        self.space, self.n_components = space, n_components

    def fit(self, X: Any, y: Any = None, base_point: Any = None) -> Self:
        """Find the components of the points `X`, at `base_point` or else at their Frechet mean."""
        self.fit_transform(X, base_point=base_point)
        return self

    def fit_transform(self, X: Any, y: Any = None, base_point: Any = None) -> np.ndarray:
        """Fit, and return the scores of `X` without solving their geodesics again."""
        from pointcloud_manifold.geometry.tangent import metric_at  # This imports geomstats.

        lower = metric_at(self.space)
        points = self._as_points(X)
        check_n_components(self.n_components, len(points))
        mean = self.space.metric.frechet_mean(points) if base_point is None else base_point
        mean = (
            as_shaped(mean, "base_point", self.space.shape)
            .detach()
            .to(points)
            .view(self.space.shape)
        )
        logs = self._logs(points, mean)
        # The logarithms sum to zero at the mean, but not at any other base point.
        offset = logs.mean(0)
        found = principal_components(logs - offset, lambda x: lower(mean, x), self.n_components)
        self.mean_, self._offset, self._duals = (
            mean.cpu().numpy(),
            offset.numpy(),
            found.duals.numpy(),
        )
        self.components_ = found.vectors.numpy().reshape(-1, *self.space.shape)
        self.explained_variance_ = found.variances.numpy()
        self.explained_variance_ratio_ = found.ratios.numpy()
        return (logs.numpy() - self._offset) @ self._duals.T

    def transform(self, X: Any) -> np.ndarray:
        """Return the scores ``(N, n_components)`` of the points `X`."""
        check_is_fitted(self)
        points = self._as_points(X)
        logs = self._logs(points, points.new_tensor(self.mean_))
        return (logs.numpy() - self._offset) @ self._duals.T

    def inverse_transform(self, scores: Any) -> np.ndarray:
        """Return the points ``(..., *space.shape)`` that have `scores`, by the exponential map."""
        check_is_fitted(self)
        given = as_shaped(scores, "scores", (len(self.components_),)).detach().cpu().numpy()
        vectors = np.tensordot(given, self.components_, 1) + self._offset.reshape(self.mean_.shape)
        ends = self.space.metric.exp(torch.from_numpy(vectors), torch.from_numpy(self.mean_))
        return as_tensor(ends, "the geodesics' ends").detach().cpu().numpy()

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _as_points(self, X: Any) -> Tensor:
        points = as_shaped(X, "X", self.space.shape).detach().double()
        if points.ndim != len(self.space.shape) + 1:
            raise ValueError(f"X must have one batch axis, got shape {tuple(points.shape)}")
        return points

    def _logs(self, points: Tensor, mean: Tensor) -> Tensor:
        return as_tensor(self.space.metric.log(points, mean), "log").detach().cpu().flatten(1)
