"""Integer vectors and bit masks, to go with the vectors of `simd`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pointcloud_manifold.ops.runtime.simd import Vector, compare, shuffle


@intrinsic
def integer_zeros(_: Any, like: Any) -> Any:
    """Return a vector of int32 zeros, as wide as `like`."""
    kind = Vector(types.int32, like.width)

    def build(context: Any, *_: Any) -> Any:
        return ir.Constant(context.get_value_type(kind), None)

    return kind(like), build


@intrinsic
def tally_less(_: Any, counts: Any, left: Any, right: Any) -> Any:
    """Return the integer vector `counts`, raised by one in the lanes where ``left < right``."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        less = builder.fcmp_ordered("<", args[1], args[2])
        return builder.sub(args[0], builder.sext(less, args[0].type))

    return counts(counts, left, left), build


@intrinsic
def bits_at_most(_: Any, left: Any, right: Any) -> Any:
    """Return an integer whose bit i says whether ``left <= right`` in lane i."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        bits = builder.bitcast(compare(builder, "<=", *args), ir.IntType(left.width))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(left, left), build


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set, or 64 if none is."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), build


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """Return the number of bits that are set."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), build


@intrinsic
def add_pair_products(_: Any, total: Any, left: Any, right: Any) -> Any:
    """Return `total` plus, in each int32 lane, the inner product of two pairs of int16.

    On x86 this compiles to one multiplication (``pmaddwd``), where floats would need two.
    """

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        short, long = (ir.VectorType(ir.IntType(bits), 2 * total.width) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(x, short), long) for x in args[1:]))
        even, odd = (shuffle(builder, products, products, range(i, long.count, 2)) for i in (0, 1))
        return builder.add(args[0], builder.add(even, odd))

    return total(total, total, total), build
