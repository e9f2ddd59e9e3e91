"""The lattice's sums and their gradients on a GPU, in two Triton kernels.

Space is cut into cubic *cells* of ``window - 1`` nodes a side, so a point's window overlaps two
cells on each axis. An *entry* is a point in one of those ``2 ** D`` cells. The first kernel finds
the occupied cells with a hash table, and lists the entries of each. The second spreads a cell's
points, integrates, and gathers their gradients, all in registers: no field is stored in memory,
and the size of every buffer follows from the number of points.

The Gaussian is a product over the axes, so spreading and gathering are small matrix products. The
axes are called x, y and z; a cloud of fewer dimensions lacks the leading ones.
"""

# Triton reads a kernel's annotations, so only compile-time constants have one.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointcloud_manifold.ops.lattice._grid import FLOOR, PHASE, Grid

#: A block of nodes has this many along y and z: the smallest side of a matrix product in Triton.
_SIDE = tl.constexpr(16)
_FLOOR, _PHASE = tl.constexpr(FLOOR), tl.constexpr(PHASE)
#: A coordinate that no window reaches, for the lanes that hold no point or no node.
_FAR = tl.constexpr(1e4)
#: The nodes of a block along x, the points that it takes at a time, and the warps that share them.
_BLOCKS = {torch.float32: (4, 64, 4), torch.float64: (1, 16, 4)}
_MAX_PROGRAMS = 2**13
#: Triton's interpreter, which runs kernels on the CPU for the tests, has no bfloat16 products.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _locate(clouds, entries, axis, dim, spacing, window):
    """Return the entries' cells on one axis, and their points' positions within them."""
    position = tl.load(clouds + (entries >> dim).to(tl.int64) * dim + axis) / spacing + _PHASE
    valid = tl.abs(position) < 2.0**50
    cell = tl.floor((tl.where(valid, position, 0) + (1 - window / 2)) / (window - 1))
    cell += entries >> axis & 1
    within = (position - cell * (window - 1)) * spacing
    return cell.to(tl.int64), tl.where(valid, within, float("nan"))


@triton.jit(do_not_specialize=["n_points", "n_entries"])
def list_kernel(
    clouds,
    positions,
    table,
    counts,
    heads,
    links,
    cells,
    n_cells,
    n_points,
    n_entries,
    dim: tl.constexpr,
    spacing: tl.constexpr,
    window: tl.constexpr,
    n_lists: tl.constexpr,
    block: tl.constexpr,
):
    """List the occupied cells, and link the entries of each.

    A cell is named by the first of its entries to reach the hash table, which has two slots for
    each entry and so cannot overflow. A cell's entries are dealt out to `n_lists` linked lists, so
    that they can be read that many at a time. Slots and links hold an entry plus one, or zero.
    """
    entries = tl.program_id(0) * block + tl.arange(0, block)
    real = entries < n_entries
    entries = tl.minimum(entries, n_entries - 1)
    owners = (entries >> dim) // n_points
    key = owners.to(tl.int64)
    for axis in tl.static_range(dim):
        cell, within = _locate(clouds, entries, axis, dim, spacing, window)
        tl.store(positions + entries.to(tl.int64) * dim + axis, within)
        key = (key * 1000003 + cell) * 6364136223846793005
    slots = (key >> 33 & 0x7FFFFFFF).to(tl.int32) % (2 * n_entries)

    # Linear probing. Cells are compared by their coordinates, so equal hashes do no harm.
    names, searching = entries, tl.full((), 1, tl.int32)
    while searching > 0:
        held = tl.atomic_cas(table + slots, tl.zeros_like(entries), entries + 1, sem="relaxed")
        names = tl.where(held == 0, entries, held - 1)
        differs = (names >> dim) // n_points != owners
        for axis in tl.static_range(dim):
            theirs, _ = _locate(clouds, names, axis, dim, spacing, window)
            ours, _ = _locate(clouds, entries, axis, dim, spacing, window)
            differs |= theirs != ours
        slots = (slots + differs.to(tl.int32)) % (2 * n_entries)
        searching = tl.max(differs.to(tl.int32))

    ranks = tl.atomic_add(counts + names, 1, mask=real, sem="relaxed")
    lists = heads + names.to(tl.int64) * n_lists + (ranks & n_lists - 1)
    previous = tl.atomic_xchg(lists, entries + 1, mask=real, sem="relaxed")
    tl.store(links + entries, previous, mask=real)
    new = real & (ranks == 0)
    rows = tl.atomic_add(n_cells + tl.zeros_like(entries), 1, mask=new, sem="relaxed")
    tl.store(cells + rows, names, mask=new)


@triton.jit
def _load_rows(table, rows, live, width, other):
    """Return rows of a `table` as three components ``(n_lists, 1)``, padded in front with zeros."""
    ends = table + (rows + 1) * width
    z = tl.load(ends - 1, mask=live, other=other)[:, None]
    y = tl.load(ends - 2, mask=live, other=0)[:, None] if width > 1 else tl.zeros_like(z)
    x = tl.load(ends - 3, mask=live, other=0)[:, None] if width > 2 else tl.zeros_like(z)
    return x, y, z


@triton.jit
def _add_rows(table, rows, live, width, x, y, z):
    """Sum three components over their nodes, and add them to the rows that `_load_rows` reads."""
    ends = table + (rows + 1) * width
    tl.atomic_add(ends - 1, tl.sum(z, 1), mask=live, sem="relaxed")
    if width > 1:
        tl.atomic_add(ends - 2, tl.sum(y, 1), mask=live, sem="relaxed")
    if width > 2:
        tl.atomic_add(ends - 3, tl.sum(x, 1), mask=live, sem="relaxed")


@triton.jit
def _nodes(block, size, count, spacing, dtype):
    """Return the coordinates ``(1, size)`` of a block of an axis's `count` nodes."""
    steps = (block * size + tl.arange(0, size))[None, :]
    return tl.where(steps < count, steps.to(dtype) * spacing, _FAR)


@triton.jit
def _hermite(u, reach):
    """Return the Gaussian, cut off at `reach`, times the first three Hermite polynomials."""
    limit = tl.full((), reach, u.dtype)  # Triton 3.6 would compare with `reach` in float32.
    value = tl.where(tl.abs(u) > limit, 0, tl.exp(u * u * -0.5))
    return value, value * u, value * (u * u - 1)


@triton.jit
def _round(x):
    """Round float32 numbers to the precision of bfloat16. This is quicker than two conversions."""
    return (x.to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _split(x):
    """Return two bfloat16 numbers whose sum has the leading 16 bits of a float32 number."""
    high = _round(x)
    if _INTERPRETED:
        return high, _round(x - high)
    else:
        return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def _dot(a, b):
    """Return ``a @ b`` from the tensor cores, which lack float32 and take it as three products."""
    if a.dtype == tl.float64:
        return tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64)
    else:
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _outer(x, y):
    """Return each point's products of factors on two axes, as one row."""
    return tl.reshape(x[:, :, None] * y[:, None, :], (x.shape[0], x.shape[1] * _SIDE))


@triton.jit
def _contract(x, rows):
    """Sum rows like those of `_outer` over their first axis, with the factors `x`."""
    return tl.sum(x[:, :, None] * tl.reshape(rows, (x.shape[0], x.shape[1], _SIDE)), 1)


@triton.jit(do_not_specialize=["n_points", "m"])
def integrate_kernel(
    positions,
    vectors,
    counts,
    heads,
    links,
    cells,
    n_cells,
    values,
    d_clouds,
    d_vectors,
    n_points,
    m,
    dim: tl.constexpr,
    spacing: tl.constexpr,
    window: tl.constexpr,
    n_lists: tl.constexpr,
    depth: tl.constexpr,
    hellinger: tl.constexpr,
    pull: tl.constexpr,
):
    """Add the sums over blocks of nodes to the outputs, for the direction ``program_id(1)``."""
    dtype: tl.constexpr = vectors.dtype.element_ty
    reach: tl.constexpr = window * spacing / 2
    width: tl.constexpr = 2 if hellinger else dim
    side_x: tl.constexpr = window - 1 if dim > 2 else 1
    side_y: tl.constexpr = window - 1 if dim > 1 else 1
    n_x: tl.constexpr = (side_x + depth - 1) // depth
    n_y: tl.constexpr = (side_y + _SIDE - 1) // _SIDE
    n_blocks: tl.constexpr = n_x * n_y * ((window + _SIDE - 2) // _SIDE)
    n_jobs = tl.load(n_cells).to(tl.int64) * n_blocks  # A wide window has thousands of blocks.
    for index in range(tl.program_id(0), n_jobs, tl.num_programs(0)):
        job = tl.cast(index, tl.int64)
        cell, block = tl.load(cells + job // n_blocks), (job % n_blocks).to(tl.int32)
        cloud = (cell >> dim) // n_points
        direction = cloud * m + tl.program_id(1)
        shift = (direction - cloud).to(tl.int64) * n_points  # From a point's row to its vector's.
        node_x = _nodes(block % n_x, depth, side_x, spacing, dtype)
        node_y = _nodes(block // n_x % n_y, _SIDE, side_y, spacing, dtype)
        node_z = _nodes(block // (n_x * n_y), _SIDE, window - 1, spacing, dtype)
        lists, count = heads + cell.to(tl.int64) * n_lists, tl.load(counts + cell)

        # Spread. For the Hellinger distance, (vy, vz) are a point's masses in p and in q.
        p = tl.zeros((depth * _SIDE, _SIDE), dtype)
        q, linked = p, tl.load(lists + tl.arange(0, n_lists))
        for _ in range(0, count, n_lists):
            entries, live = linked - 1, linked > 0
            linked = tl.load(links + entries, mask=live, other=0)
            x, y, z = _load_rows(positions, entries, live, dim, -_FAR)
            vx, vy, vz = _load_rows(vectors + shift * width, entries >> dim, live, width, 0)
            x0, x1, _x2 = _hermite(node_x - x, reach)
            y0, y1, _y2 = _hermite(node_y - y, reach)
            z0, z1, _z2 = _hermite(node_z - z, reach)
            plane = tl.trans(_outer(x0, y0))
            if hellinger:
                p += _dot(plane, z0 * vy)
                q += _dot(plane, z0 * vz)
            else:
                p += _dot(plane, z0)
                q += _dot(plane, z1 * vz)
                q += _dot(tl.trans(_outer(x1 * vx, y0) + _outer(x0, y1 * vy)), z0)

        # Integrate, and keep the integrand's derivatives in p and q.
        p, q = tl.trans(p), tl.trans(q)
        if hellinger:
            p, q = tl.sqrt(p + _FLOOR), tl.sqrt(q + _FLOOR)
            integrand, d_p, d_q = (p - q) * (p - q), (p - q) / p, (q - p) / q
        else:
            ratio = q / (p + _FLOOR)
            integrand, d_p, d_q = q * ratio, -ratio * ratio, 2 * ratio
        tl.atomic_add(values + direction, tl.sum(integrand), sem="relaxed")

        # Gather, along z, x and y in turn. Moving a point raises the Hermite degree on that axis.
        # The digits in a name are the degrees along x and z, or along z alone.
        linked = tl.load(lists + tl.arange(0, n_lists))
        for _ in range(0, count if pull else 0, n_lists):
            entries, live = linked - 1, linked > 0
            linked = tl.load(links + entries, mask=live, other=0)
            points = entries >> dim
            x, y, z = _load_rows(positions, entries, live, dim, -_FAR)
            vx, vy, vz = _load_rows(vectors + shift * width, points, live, width, 0)
            x0, x1, x2 = _hermite(node_x - x, reach)
            z0, z1, z2 = _hermite(node_z - z, reach)
            p0 = _dot(z0, d_p)
            p00, p10, p01 = _contract(x0, p0), _contract(x1, p0), _contract(x0, _dot(z1, d_p))
            q0 = _dot(z0, d_q)
            q00, q10, q20 = _contract(x0, q0), _contract(x1, q0), _contract(x2, q0)
            q1 = _dot(z1, d_q)
            q01, q11 = _contract(x0, q1), _contract(x1, q1)
            y0, y1, y2 = _hermite(node_y - y, reach)
            if hellinger:
                fx = (p10 * vy + q10 * vz) * y0
                fy = (p00 * vy + q00 * vz) * y1
                fz = (p01 * vy + q01 * vz) * y0
            else:
                fx = (p10 + q20 * vx + q11 * vz) * y0 + q10 * vy * y1
                fy = (p00 + q10 * vx + q01 * vz) * y1 + q00 * vy * y2
                fz = (p01 + q11 * vx + _contract(x0, _dot(z2, d_q)) * vz) * y0 + q01 * vy * y1
                _add_rows(d_vectors + shift * dim, points, live, dim, q10 * y0, q00 * y1, q01 * y0)
            _add_rows(d_clouds + shift * dim, points, live, dim, fx, fy, fz)


def integrate(
    clouds: Tensor, vectors: Tensor, grid: Grid, hellinger: bool, pull: bool
) -> tuple[Tensor, ...]:
    """Be the `DeviceForm.kernel` of the metric or, given masses as `vectors`, of `hellinger`."""
    (n_clouds, n_points, dim), m = clouds.shape, vectors.shape[1]
    (depth, n_lists, n_warps), n_entries = _BLOCKS[vectors.dtype], n_clouds * n_points * 2**dim
    positions = vectors.new_empty((n_entries, dim))
    sizes = [n_entries * each for each in (2, 1, n_lists, 1, 1)] + [1]
    table, *lists = clouds.new_zeros(sum(sizes), dtype=torch.int32).split(sizes)
    list_kernel[(triton.cdiv(n_entries, 128),)](
        *(clouds, positions, table, *lists, n_points, n_entries, dim, *grid, n_lists, 128),
        enable_fp_fusion=False,  # A cell must come out the same wherever it is computed.
    )
    values = clouds.new_zeros((n_clouds, m))
    d_clouds, d_vectors = vectors.new_zeros((2, n_clouds, m, n_points, dim))
    integrate_kernel[(min(n_clouds * n_points, _MAX_PROGRAMS), m)](
        *(positions, vectors, *lists, values, d_clouds, d_vectors, n_points, m),
        *(dim, *grid, n_lists, depth if dim == 3 else 1, hellinger, pull),
        num_warps=n_warps,
        num_stages=1,
        maxnreg=255,
        enable_fp_fusion=True,
    )
    gradients = d_clouds, torch.zeros_like(vectors) if hellinger else d_vectors
    return values.to(vectors.dtype), *(gradients if pull else ())
