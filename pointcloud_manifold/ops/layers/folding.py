"""FoldingNet's network of two hidden ReLU layers, evaluated along a path through the points.

`_folding_numba` explains why that needs only a fraction of the usual multiplications.
"""

import torch
from torch import Tensor
from torch.nn import functional

from pointcloud_manifold.ops.layers import _folding_numba
from pointcloud_manifold.ops.runtime import dispatch, threads
from pointcloud_manifold.ops.runtime.operators import is_plain, torch_op
from pointcloud_manifold.ops.runtime.simd import LINE

#: With fewer points or units, too large a share of the units switches at each step.
_MIN_POINTS, _MIN_WIDTH = 256, 128
#: Rounding errors add up along a path, so a new one starts after this many points.
_MAX_PATH = 512
#: Paths are dealt into this many groups, each with its own sum of the weights' gradients. The
#: result then does not depend on the number of threads.
_MAX_GROUPS = 16


def can_fold(
    points: Tensor, first: Tensor, shifts: Tensor, second: Tensor, bias: Tensor, last: Tensor
) -> bool:
    """Whether :func:`fold_along` takes these arguments, and is quicker than matrix products.

    Under ``torch.func``, autocast or a torch function mode, the matrix products serve better.
    """
    tensors = points, first, shifts, second, bias, last
    return (
        points.shape[-2] >= _MIN_POINTS
        and max(points.shape[-1], len(last)) <= 3
        and all(width >= _MIN_WIDTH and width % _folding_numba.WORD == 0 for width in second.shape)
        and shifts.numel() > 0
        and {x.dtype for x in tensors} in ({torch.float32}, {torch.float64})
        and dispatch.uses_numba(points)
        and not torch.is_autocast_enabled("cpu")
        and not torch.overrides.has_torch_function(tensors)
        and is_plain(*tensors)
    )


def fold_along(
    order: Tensor,
    points: Tensor,
    first: Tensor,
    shifts: Tensor,
    second: Tensor,
    bias: Tensor,
    last: Tensor,
) -> Tensor:
    """Return ``relu(relu(points @ first.T + shifts[:, None]) @ second.T + bias) @ last.T``.

    No activation is stored. Derivatives beyond the first use matrix products.

    Parameters
    ----------
    order : Tensor of int64, shape (n,)
        All rows of `points`. The closer each is to the one before, the less there is to do.
    points : Tensor, shape (B, n, d) or (n, d)
    first, shifts : Tensor, shapes (H, d) and (B, H)
    second, bias : Tensor, shapes (K, H) and (K,)
    last : Tensor, shape (D, K)

    Returns
    -------
    Tensor, shape (B, n, D)
    """
    n_clouds, (n_points, dim) = len(shifts), points.shape[-2:]
    n_paths = -(-n_points // _MAX_PATH)
    # The kernel takes paths of equal length, in three dimensions, and its weights in panels.
    rows = torch.cat([order, order[-1:].expand(-n_points % n_paths)])
    paths = functional.pad(points.index_select(-2, rows), (0, 4 - dim)).expand(n_clouds, -1, -1)
    slopes = functional.pad(first.T, (0, 0, 0, 3 - dim)).expand(n_clouds, -1, -1)
    table = torch.cat([second.T, bias[None], functional.pad(last, (0, 0, 0, 3 - len(last)))])
    out = _fold(
        paths.reshape(n_clouds * n_paths, -1, 4).contiguous(),
        torch.cat([slopes, shifts[:, None]], dim=1),
        table.unflatten(1, (-1, LINE // table.element_size())).transpose(0, 1).contiguous(),
    )
    return out.view(n_clouds, -1, 3)[..., : len(last)].index_select(1, order.argsort())


def _by_definition(paths: Tensor, first: Tensor, panels: Tensor) -> Tensor:
    points, table = paths.view(len(first), -1, 4), panels.transpose(0, 1).flatten(1)
    hidden = torch.baddbmm(first[:, 3:], points[..., :3], first[:, :3]).relu()
    return ((hidden @ table[:-4] + table[-4]).relu() @ table[-3:].T).view(len(paths), -1, 3)


def _seconds(paths: Tensor, panels: Tensor) -> float:
    return 2e-12 * paths.shape[:2].numel() * panels.numel()


def _backward(
    gradient: Tensor, _: tuple[()], paths: Tensor, first: Tensor, panels: Tensor
) -> tuple[Tensor, ...]:
    n_paths, n_groups = len(paths), min(len(paths), _MAX_GROUPS)
    grad_paths, grad_first = torch.zeros_like(paths), first.new_empty((n_paths, first.shape[2], 4))
    grad_panels = panels.new_zeros((n_groups, *panels.shape))
    tensors = paths, first, panels, gradient.contiguous(), grad_paths, grad_first
    arrays = [x.detach().numpy() for x in tensors]

    def task(start: int, stop: int) -> None:
        for group in range(start, stop):
            ends = group * n_paths // n_groups, (group + 1) * n_paths // n_groups
            _folding_numba.fold_backward(*arrays, grad_panels.numpy()[group], *ends)

    threads.parallel_for(task, n_groups, 3 * _seconds(paths, panels))
    return grad_paths, grad_first.unflatten(0, (len(first), -1)).sum(1).mT, grad_panels.sum(0)


@torch_op(backward=_backward, definition=_by_definition)
def _fold(paths: Tensor, first: Tensor, panels: Tensor) -> tuple[Tensor, tuple[()]]:
    out = paths.new_empty((*paths.shape[:2], 3))
    arrays = [x.detach().numpy() for x in (paths, first, panels, out)]
    threads.parallel_for(
        lambda start, stop: _folding_numba.fold(*arrays, start, stop),
        len(paths),
        _seconds(paths, panels),
    )
    return out, ()
