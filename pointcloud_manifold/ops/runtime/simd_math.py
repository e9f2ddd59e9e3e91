"""Elementary functions of the vectors of `simd`."""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pointcloud_manifold.ops.runtime.jit import inline
from pointcloud_manifold.ops.runtime.simd import full, where_less

#: `exp` raises lower exponents to this, so that products with it do not become subnormal.
_LEAST_EXPONENT = -300.0
#: Adding this rounds a number to an integer k, and leaves the exponent field of 2**k in the
#: lowest bits of the sum.
_ROUNDER = 1.5 * 2**52 + 1023
#: The Taylor coefficients of the exponential.
_SERIES = tuple(1 / math.factorial(k) for k in range(12))


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type])
        name = f"llvm.sqrt.v{vector.width}f{vector.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return vector(vector), build


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        integers = ir.VectorType(ir.IntType(64), vector.width)
        shift = ir.Constant(integers, [52] * vector.width)
        return builder.bitcast(builder.shl(builder.bitcast(args[0], integers), shift), args[0].type)

    return vector(vector), build


@inline
def least(a: Any, b: Any) -> Any:
    """Return the smaller of two vectors, lane by lane."""
    return where_less(a, b, a, b)


@inline
def most(a: Any, b: Any) -> Any:
    """Return the larger of two vectors, lane by lane."""
    return where_less(b, a, a, b)


@inline
def at_least(vector: Any, floor: float) -> Any:
    """Return `vector` with its lanes raised to `floor`."""
    return most(vector, full(vector, floor))


@inline
def exp(vector: Any) -> Any:
    """Return the exponential of each float64 lane, to 1e-13, for lanes that do not overflow."""
    vector = at_least(vector, _LEAST_EXPONENT)
    rounded = vector * (1 / math.log(2)) + _ROUNDER
    rest = vector - (rounded - _ROUNDER) * math.log(2)
    square = rest * rest
    even, odd = full(rest, _SERIES[10]), full(rest, _SERIES[11])
    for term in range(8, -1, -2):
        even, odd = even * square + _SERIES[term], odd * square + _SERIES[term + 1]
    return (even + odd * rest) * _low_bits_as_exponent(rounded)
