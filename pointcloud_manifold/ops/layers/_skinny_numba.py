"""A matrix product that reads both factors where they lie.

BLAS first copies them into panels, which is most of its time when one side is only a batch long.
"""

import numpy as np

from pointcloud_manifold.ops.runtime.jit import jit
from pointcloud_manifold.ops.runtime.simd import LINE, address, advance, full, load_line, store

#: Rows of the tile of the result that is kept in registers.
_ROWS = 4


@jit()
def multiply(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, depth: int, top: int, bottom: int,
    first: int, last: int,
) -> None:  # fmt: skip
    """Write ``out[top:bottom, first:last]`` of ``left @ right``, with `depth` terms in each pass.

    The columns must fill whole lines.
    """
    n_terms, stride = right.shape
    lanes = LINE // right.itemsize
    for start in range(0, n_terms, depth):
        count = min(depth, n_terms - start)
        factors = advance(address(left), start)
        for i in range(top, bottom, _ROWS):
            # Past the last row, it is computed again.
            j, k, m = min(i + 1, bottom - 1), min(i + 2, bottom - 1), min(i + 3, bottom - 1)
            of_a, of_b = advance(factors, i * n_terms), advance(factors, j * n_terms)
            of_c, of_d = advance(factors, k * n_terms), advance(factors, m * n_terms)
            for column in range(first, last, lanes):
                source = advance(address(right), start * stride + column)
                target = advance(address(out), column)
                a = b = c = d = full(load_line(source, 0), 0)
                if start:
                    a, b = load_line(target, i * stride), load_line(target, j * stride)
                    c, d = load_line(target, k * stride), load_line(target, m * stride)
                for p in range(count):
                    line = load_line(source, p * stride)
                    a, b = a + line * of_a[p], b + line * of_b[p]
                    c, d = c + line * of_c[p], d + line * of_d[p]
                store(target, i * stride, a)
                store(target, j * stride, b)
                store(target, k * stride, c)
                store(target, m * stride, d)
