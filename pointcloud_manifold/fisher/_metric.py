"""The Fisher metric of point clouds, as functions of tensors."""

from typing import Any

from torch import Tensor

from pointcloud_manifold._validation import check_last_axes, flatten_batches
from pointcloud_manifold.fisher.form import DEFAULT_RTOL, FisherForm, check_matrix_size
from pointcloud_manifold.ops.runtime.inputs import as_input, as_input_cloud


def inner_product(
    u: Any,
    v: Any,
    cloud: Any,
    bandwidth: Any,
    *,
    quadrature: str = "integral",
    rtol: float = DEFAULT_RTOL,
    kernel: str = "gaussian",
) -> Tensor:
    r"""Return the Fisher inner product of two velocity fields on a cloud.

    With :math:`p` the cloud's kernel density, and :math:`\partial_U p` its rate of
    change as the points move at the velocities :math:`U`,

    .. math:: \langle U, V \rangle = \int \frac{\partial_U p \; \partial_V p}{p} \, dx.

    Time and memory are linear in n. The result is differentiable to any order in `u`, `v`,
    `cloud` and `bandwidth`; its dtype and device follow the inputs.

    Parameters
    ----------
    u, v : array-like, shape (..., n, D)
        A velocity for each point.
    cloud : array-like, shape (..., n, D)
        The points. Batch axes broadcast.
    bandwidth : float or array-like of shape (D, D)
        The kernel's scale :math:`\sigma` or matrix :math:`\Sigma`: for the Gaussian, its standard
        deviation or its covariance.
    quadrature : {"integral", "points"}
        The integral itself, or the estimator of the paper's Appendix F, which sums over the
        cloud's own points. That one has rank at most n and is not the Fisher metric.
    rtol : float
        The integral's error, relative to :math:`\|U\| \|V\|`. Below 1e-5 it needs float64.
    kernel : {"gaussian", "sigmoid"}
        See :func:`density`. The sigmoid kernel is slower. The three compact kernels are
        refused, because they give a point infinite Fisher information.

    Returns
    -------
    Tensor, shape (...)

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Equations 4 to 6.

    Examples
    --------
    A lone point has the metric :math:`I / \sigma^2`:

    >>> import pointcloud_manifold as pcm
    >>> value = pcm.fisher.inner_product([[1.0, 2.0]], [[3.0, 0.0]], [[0.0, 0.0]], 0.5)
    >>> round(float(value), 2)
    12.0
    """
    cloud, form = _prepare(cloud, bandwidth, quadrature, rtol, kernel)
    u, v = _as_field(u, "u", cloud), _as_field(v, "v", cloud)
    batch, (u, v, cloud) = flatten_batches(u=(u, 2), v=(v, 2), cloud=(cloud, 2))
    return form.inner_product(cloud, u, v).reshape(batch)


def squared_norm(
    v: Any,
    cloud: Any,
    bandwidth: Any,
    *,
    quadrature: str = "integral",
    rtol: float = DEFAULT_RTOL,
    kernel: str = "gaussian",
) -> Tensor:
    r"""Return the squared Fisher norm of a velocity field.

    .. math:: \langle V, V \rangle \le \frac{1}{n \sigma^2} \sum_i |v_i|^2,

    with equality for points that are far apart and the Gaussian kernel.

    Parameters
    ----------
    v : array-like, shape (..., n, D)
    cloud, bandwidth, quadrature, rtol, kernel
        As for :func:`inner_product`.

    Returns
    -------
    Tensor, shape (...)

    Examples
    --------
    Spinning a ring of points hardly changes its density, but inflating it does:

    >>> import torch
    >>> from pointcloud_manifold.fisher import squared_norm
    >>> angles = torch.arange(24) * (torch.pi / 12)
    >>> ring = torch.stack([angles.cos(), angles.sin()], 1)
    >>> spin = torch.stack([-angles.sin(), angles.cos()], 1)
    >>> [round(float(squared_norm(v, ring, 0.2)), 1) for v in (spin, ring)]
    [0.0, 24.5]
    """
    cloud, form = _prepare(cloud, bandwidth, quadrature, rtol, kernel)
    batch, (v, cloud) = flatten_batches(v=(_as_field(v, "v", cloud), 2), cloud=(cloud, 2))
    return form.squared_norm(cloud, v).reshape(batch)


def gram_matrix(
    vectors: Any,
    cloud: Any,
    bandwidth: Any,
    *,
    quadrature: str = "integral",
    rtol: float = DEFAULT_RTOL,
    kernel: str = "gaussian",
) -> Tensor:
    r"""Return all inner products :math:`G_{ab} = \langle V_a, V_b \rangle` of m directions.

    Parameters
    ----------
    vectors : array-like, shape (..., m, n, D)
    cloud, bandwidth, quadrature, rtol, kernel
        As for :func:`inner_product`.

    Returns
    -------
    Tensor, shape (..., m, m)

    Examples
    --------
    Two points on a line move together, or apart:

    >>> from pointcloud_manifold.fisher import gram_matrix
    >>> motions = [[[1.0], [1.0]], [[-1.0], [1.0]]]
    >>> gram_matrix(motions, [[0.0], [1.0]], 1.0).abs().numpy().round(2)
    array([[0.8 , 0.  ],
           [0.  , 0.34]])
    """
    cloud, form = _prepare(cloud, bandwidth, quadrature, rtol, kernel)
    vectors = _as_field(vectors, "vectors", cloud)
    if vectors.ndim < 3:
        raise ValueError(f"vectors must have shape (..., m, n, D), got {tuple(vectors.shape)}")
    batch, (vectors, cloud) = flatten_batches(vectors=(vectors, 3), cloud=(cloud, 2))
    m = vectors.shape[1]
    check_matrix_size(len(cloud), m)
    return form.gram(cloud, vectors).reshape(*batch, m, m)


def metric_vector_product(
    v: Any,
    cloud: Any,
    bandwidth: Any,
    *,
    quadrature: str = "integral",
    rtol: float = DEFAULT_RTOL,
    kernel: str = "gaussian",
) -> Tensor:
    r"""Return :math:`H V`, for which :math:`\langle U, V \rangle = \sum_i u_i \cdot (H V)_i`.

    The matrix is never formed.

    Parameters
    ----------
    v : array-like, shape (..., n, D)
    cloud, bandwidth, quadrature, rtol, kernel
        As for :func:`inner_product`.

    Returns
    -------
    Tensor, shape (..., n, D)

    Examples
    --------
    For points far apart, :math:`H = I / (n \sigma^2)`:

    >>> from pointcloud_manifold.fisher import metric_vector_product
    >>> metric_vector_product([[1.0], [-3.0]], [[0.0], [50.0]], 0.5).numpy().round(2)
    array([[ 2.],
           [-6.]])
    """
    cloud, form = _prepare(cloud, bandwidth, quadrature, rtol, kernel)
    batch, (v, cloud) = flatten_batches(v=(_as_field(v, "v", cloud), 2), cloud=(cloud, 2))
    return form.apply(cloud, v[:, None]).reshape(*batch, *cloud.shape[1:])


def metric_matrix(
    cloud: Any,
    bandwidth: Any,
    *,
    quadrature: str = "integral",
    rtol: float = DEFAULT_RTOL,
    kernel: str = "gaussian",
) -> Tensor:
    r"""Return the dense matrix :math:`H` of the metric.

    .. math:: H_{ia, jb} = \int \frac1p \frac{\partial p}{\partial x_{ia}}
        \frac{\partial p}{\partial x_{jb}} \, dx

    Row ``i * D + j`` is coordinate j of point i, as in ``v.flatten(-2)``. A batch may hold
    :math:`2^{29}` entries in all, which is one cloud of 7,700 points in 3-D.

    Parameters
    ----------
    cloud, bandwidth, quadrature, kernel
        As for :func:`inner_product`.
    rtol : float
        The integral's error, relative to the largest eigenvalue. Small eigenvalues need it tight.

    Returns
    -------
    Tensor, shape (..., n * D, n * D)

    Examples
    --------
    Only points whose kernels overlap are coupled:

    >>> from pointcloud_manifold.fisher import metric_matrix
    >>> metric_matrix([[0.0], [1.0], [50.0]], 1.0).numpy().round(2)
    array([[0.19, 0.08, 0.  ],
           [0.08, 0.19, 0.  ],
           [0.  , 0.  , 0.33]])
    """
    cloud, form = _prepare(cloud, bandwidth, quadrature, rtol, kernel)
    batch, (cloud,) = flatten_batches(cloud=(cloud, 2))
    matrix = form.matrix(cloud)
    return matrix.reshape(*batch, *matrix.shape[1:])


def _prepare(
    cloud: Any, bandwidth: Any, quadrature: str, rtol: float, kernel: str
) -> tuple[Tensor, FisherForm]:
    cloud = as_input_cloud(cloud, "cloud")
    n_points, dim = cloud.shape[-2:]
    return cloud, FisherForm(n_points, dim, bandwidth, quadrature, rtol, kernel, cloud.device)


def _as_field(value: Any, name: str, cloud: Tensor) -> Tensor:
    return check_last_axes(as_input(value, name), name, cloud.shape[-2:])
