"""The matrix of any set distance between two lists of clouds."""

import collections
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import as_real, check_choice
from pointcloud_manifold.distances._chamfer import chamfer
from pointcloud_manifold.distances._earth_movers import earth_movers
from pointcloud_manifold.distances._hausdorff import averaged_hausdorff, hausdorff
from pointcloud_manifold.distances._hellinger import hellinger
from pointcloud_manifold.distances._pairwise_hellinger import default_bandwidth, fill_by_products
from pointcloud_manifold.distances._pairwise_sliced import pairwise_sliced_wasserstein
from pointcloud_manifold.distances.directions import directions_for
from pointcloud_manifold.distances.sliced import sliced_wasserstein
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size, chunks
from pointcloud_manifold.ops.runtime.inputs import as_input_cloud
from pointcloud_manifold.ops.runtime.operators import is_plain

_METRICS: dict[str, Callable[..., Tensor]] = {
    "averaged_hausdorff": averaged_hausdorff,
    "chamfer": chamfer,
    "earth_movers": earth_movers,
    "hausdorff": hausdorff,
    "hellinger": hellinger,
    "sliced_wasserstein": sliced_wasserstein,
}


class _Group(NamedTuple):
    """Clouds of one size, and their places in a list."""

    indices: Tensor
    clouds: Tensor


def pairwise(clouds: Any, others: Any = None, metric: str = "hellinger", **options: Any) -> Tensor:
    """Return a set distance between each of `clouds` and each of `others`.

    The Hellinger distances are one sparse matrix product of the densities' square roots, taken on
    the CPU. Pairs too close for that are measured again, so all meet `rtol`. With a gradient, or
    above three dimensions, they are measured pair by pair. The sliced Wasserstein distances come
    from :func:`pairwise_sliced_wasserstein`, and the other metrics from batches of pairs.

    Parameters
    ----------
    clouds : array-like of shape (N, n, D), list of N clouds of any sizes, or CloudSet
    others : M clouds in any of those forms, optional
        By default `clouds`, and then each pair is measured once. N M may be at most 2**31.
    metric : str, default="hellinger"
        The name of :func:`hellinger`, :func:`chamfer`, :func:`hausdorff`,
        :func:`averaged_hausdorff`, :func:`earth_movers` or :func:`sliced_wasserstein`.
    **options
        That function's options, such as `bandwidth`, `rtol`, `power` or `n_projections`.
        Hellinger's `bandwidth` is by default a fifth of the median cloud's radius, which is the
        median distance of its points from their coordinate-wise median. It comes from `others` if
        they are given, so ``pairwise(train)`` and ``pairwise(test, train)`` have the same one.

    Returns
    -------
    Tensor, shape (N, M)
        With the inputs' device and widest dtype, and differentiable. Without `others` it is
        symmetric, with a zero diagonal.

    Examples
    --------
    >>> from pointcloud_manifold.distances import pairwise
    >>> clouds = [[[0, 0]], [[0, 0], [2, 0]], [[0, 0], [2, 0], [5, 0]]]
    >>> pairwise(clouds, metric="hausdorff").tolist()
    [[0.0, 2.0, 5.0], [2.0, 0.0, 3.0], [5.0, 3.0, 0.0]]
    >>> pairwise(clouds[:1], clouds, bandwidth=1.0).round(decimals=2).tolist()
    [[0.0, 0.33, 0.52]]
    """
    function = _METRICS[check_choice(metric, "metric", _METRICS)]
    options = _with_defaults(function, metric, options)
    clouds, others = _as_lists(clouds, others)
    columns = others or clouds
    check_size(len(clouds) * len(columns), "pairs of clouds")
    if metric == "hellinger" and options["bandwidth"] is None:
        options["bandwidth"] = default_bandwidth(columns)
    if metric == "sliced_wasserstein":
        distances = _sliced(clouds, others, **options)
    else:
        distances = _measure(functools.partial(function, **options), clouds, others)
    return distances + distances.T if others is None else distances


def _with_defaults(function: Callable, metric: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return all of a metric's options, and refuse unknown ones. One with no default is None."""
    parameters = list(inspect.signature(function).parameters.values())[2:]
    defaults = {x.name: None if x.default is x.empty else x.default for x in parameters}
    if unknown := sorted(options.keys() - defaults.keys()):
        known = ", ".join(defaults) or "none"
        raise TypeError(f"the metric {metric!r} has no option {unknown[0]!r}: it takes {known}")
    return defaults | options


def _as_lists(clouds: Any, others: Any) -> tuple[list[Tensor], list[Tensor] | None]:
    """Return both arguments as lists of clouds of one dimension, device and dtype."""
    named = _by_name(clouds, "clouds")
    count, first = len(named), named["clouds[0]"]
    named |= {} if others is None else _by_name(others, "others")
    for name, cloud in named.items():
        if cloud.shape[1] != first.shape[1] or cloud.device != first.device:
            raise ValueError(
                f"all clouds must have one dimension and device, but clouds[0] has shape "
                f"{tuple(first.shape)} on {first.device}, and {name} has {tuple(cloud.shape)} on "
                f"{cloud.device}"
            )
    dtype = functools.reduce(torch.promote_types, {cloud.dtype for cloud in named.values()})
    everything = [cloud.to(dtype) for cloud in named.values()]
    return everything[:count], everything[count:] or None


def _by_name(value: Any, name: str) -> dict[str, Tensor]:
    """Return each cloud in `value`, under the name that an error should give it."""
    value, named = getattr(value, "points", value), {}
    for index, cloud in enumerate(value if isinstance(value, Iterable) else ()):
        label = f"{name}[{index}]"
        cloud = as_real(cloud, label)
        if cloud.ndim != 2:
            raise ValueError(
                f"{name} must have shape (N, n_points, D) or be a list of clouds (n_points, D), "
                f"but {label} has shape {tuple(cloud.shape)}"
            )
        named[label] = as_input_cloud(cloud, label)
    if not named:
        raise ValueError(f"{name} must be an array or a list of at least one cloud, got {value!r}")
    return named


def _measure(
    function: functools.partial[Tensor], clouds: list[Tensor], others: list[Tensor] | None
) -> Tensor:
    """Return the matrix of `function`. Without `others`, each pair has one of its two entries."""
    function(clouds[0][None][:0], clouds[0])  # An empty batch checks the options.
    distances = clouds[0].new_zeros((len(clouds), len(others or clouds)))
    missing = torch.ones(distances.shape, dtype=torch.bool, device="cpu")
    if others is None:
        missing.triu_(1)
    if function.func is hellinger and clouds[0].shape[1] <= 3:
        inputs = [*clouds, *(others or []), as_real(function.keywords["bandwidth"], "bandwidth")]
        if is_plain(*inputs) and not dispatch.needs_gradient(*inputs):
            fill_by_products(distances, missing, clouds, others, **function.keywords)
    with progress("Comparing clouds", int(missing.count_nonzero())) as bar:
        batches = _batches(missing | missing.T if others is None else missing, clouds, others)
        for a, b in bar.each(batches, lambda batch: len(batch[0].indices)):
            distances[a.indices, b.indices] = function(a.clouds, b.clouds)
    return distances


def _batches(
    missing: Tensor, clouds: list[Tensor], others: list[Tensor] | None
) -> Iterator[tuple[_Group, _Group]]:
    """Yield the `missing` pairs in batches, as their first clouds and their second ones."""
    for a, b in _pairs_of_groups(clouds, others):
        size = chunk_size(8 * (a.clouds[0].numel() + b.clouds[0].numel()), a.clouds.device)
        for rows in chunks(len(a.indices), len(b.indices)):  # List some rows' pairs at a time.
            wanted = missing[a.indices[rows, None], b.indices]
            pairs = (wanted.triu(rows.start + 1) if a is b else wanted).nonzero()
            for start in range(0, len(pairs), size):
                i, j = pairs[start : start + size].T
                yield _Group(*(x[rows][i] for x in a)), _Group(*(x[j] for x in b))


def _sliced(clouds: list[Tensor], others: list[Tensor] | None, **options: Any) -> Tensor:
    """Return what `_measure` would for the sliced Wasserstein distance, by its own products."""
    # The directions are drawn once, since a generator would give each group different ones.
    directions = directions_for(
        clouds[0], options["n_projections"], options["directions"], options["random_state"]
    )
    distances = clouds[0].new_zeros((len(clouds), len(others or clouds)))
    with progress("Comparing clouds", distances.numel() / (2 if others is None else 1)) as bar:
        for a, b in bar.each(_pairs_of_groups(clouds, others), _count_pairs):
            second = None if a is b else b.clouds
            block = pairwise_sliced_wasserstein(a.clouds, second, directions=directions)
            distances[a.indices[:, None], b.indices] = block.triu() if a is b else block
    return distances


def _pairs_of_groups(
    clouds: list[Tensor], others: list[Tensor] | None
) -> Iterator[tuple[_Group, _Group]]:
    """Pair the groups of equal size in both lists. Without `others`, each pair comes once."""
    if others is None:
        return itertools.combinations_with_replacement(_groups(clouds), 2)
    return itertools.product(_groups(clouds), _groups(others))


def _count_pairs(groups: tuple[_Group, _Group]) -> float:
    a, b = groups
    return len(a.indices) * len(b.indices) / (2 if a is b else 1)


def _groups(clouds: list[Tensor]) -> list[_Group]:
    by_size = collections.defaultdict(list)
    for index, cloud in enumerate(clouds):
        by_size[len(cloud)].append(index)
    return [
        _Group(torch.tensor(indices, device="cpu"), torch.stack([clouds[i] for i in indices]))
        for indices in by_size.values()
    ]
