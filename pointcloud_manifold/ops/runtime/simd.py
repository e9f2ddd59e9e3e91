"""SIMD vectors and raw pointers for Numba kernels.

Numba's auto-vectorizer gives up on the short loops of a stencil. These are LLVM's own
vector types, which it lowers to whatever the processor has (AVX-512, AVX2, NEON).
A `Vector` of floats supports ``+ - * /`` with another, or with a scalar on the right.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

#: Lanes of a narrow vector, and of a wide one: two narrow ones side by side.
LANES = 8
WIDE = 2 * LANES
#: Bytes in a cache line, which `load_line` reads: 16 numbers in float32, or 8 in float64.
LINE = 8 * LANES
_INT = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `width` numbers in one register."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Emit the instruction that picks `lanes` from the concatenation of two vectors."""
    mask = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, mask)


def compare(builder: Any, relation: str, left: Any, right: Any) -> Any:
    """Emit the comparison of two vectors of floats or of integers. With NaN it is false."""
    integers = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if integers else builder.fcmp_ordered)(relation, left, right)


def _splat(context: Any, builder: Any, value: Any, source: Any, kind: Vector) -> Any:
    blank = ir.Constant(context.get_value_type(kind), ir.Undefined)
    value = context.cast(builder, value, source, kind.dtype)
    return shuffle(builder, builder.insert_element(blank, value, _INT(0)), blank, [0] * kind.width)


def _vector_address(context: Any, builder: Any, pointer: Any, index: Any, kind: Vector) -> Any:
    address = builder.gep(pointer, [index], inbounds=True)
    return builder.bitcast(address, context.get_value_type(kind).as_pointer())


@intrinsic
def address(_: Any, array: Any) -> Any:
    """Return a pointer to a C-contiguous array, which the caller must keep alive."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return (types.CPointer(array.dtype)(array), build) if array.layout == "C" else None


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """Return the pointer `count` elements further on."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]], inbounds=True)

    return pointer(pointer, types.intp), build


@intrinsic(prefer_literal=True)
def stack(_: Any, like: Any, size: Any) -> Any:
    """Allocate `size` (a constant) uninitialized elements on the stack, of the type of `like`."""

    def build(context: Any, builder: Any, _: Any, __: Any) -> Any:
        element = context.get_value_type(like.dtype)
        with builder.goto_entry_block():  # not Numba's alloca_once, which fills it with zeros
            memory = builder.alloca(ir.ArrayType(element, size.literal_value))
        memory.align = 64
        return builder.bitcast(memory, element.as_pointer())

    return (like(like, size), build) if isinstance(size, types.IntegerLiteral) else None


@intrinsic
def zeros(_: Any, shape: Any, dtype: Any) -> Any:
    """Return ``np.zeros(shape, dtype)`` for a tuple `shape`, aligned for vectors.

    Numba would compile three functions of its own for each dtype and number of axes.
    """
    kind = types.Array(dtype.dtype, len(shape), "C")

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        sides = cgutils.unpack_tuple(builder, args[0])
        size = itemsize = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        strides: list[Any] = []
        for side in reversed(sides):
            strides, size = [size, *strides], builder.mul(size, side)
        memory = context.nrt.meminfo_alloc_aligned(builder, size, LINE)
        start = context.nrt.meminfo_data(builder, memory)
        cgutils.memset(builder, start, size, 0)
        array = context.make_array(kind)(context, builder)
        start = builder.bitcast(start, array.data.type)
        context.populate_array(
            array, data=start, shape=sides, strides=strides, itemsize=itemsize, meminfo=memory
        )
        return array._getvalue()

    return kind(types.UniTuple(types.intp, len(shape)), dtype), build


def _loader(width: Callable[[Any], int]) -> Any:
    """Return an intrinsic that reads ``width(dtype)`` numbers at ``pointer[index:]``."""

    @intrinsic
    def load(_: Any, pointer: Any, index: Any) -> Any:
        kind = Vector(pointer.dtype, width(pointer.dtype))

        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.load(_vector_address(context, builder, args[0], args[1], kind), align=1)

        return kind(pointer, types.intp), build

    return load


load_narrow = _loader(lambda _: LANES)
load = _loader(lambda _: WIDE)
load_line = _loader(lambda dtype: 8 * LINE // dtype.bitwidth)


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    """Write `vector` at ``pointer[index:]``. Integers are cut to the pointer's type."""
    kind = Vector(pointer.dtype, vector.width)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes = args[2] if kind == vector else builder.trunc(args[2], context.get_value_type(kind))
        builder.store(lanes, _vector_address(context, builder, args[0], args[1], kind), align=1)
        return context.get_dummy_value()

    return types.none(pointer, types.intp, vector), build


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """Return a vector of the type of `like`, with `value` in every lane."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _splat(context, builder, args[1], value, like)

    return like(like, value), build


@intrinsic
def join(_: Any, low: Any, high: Any) -> Any:
    """Return two narrow vectors as a wide one."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[1], range(WIDE))

    return Vector(low.dtype, WIDE)(low, high), build


@intrinsic
def sums(_: Any, vector: Any) -> Any:
    """Return a tuple with the sum of each group of `LANES` lanes."""
    starts = range(0, vector.width, LANES)
    kind = types.UniTuple(vector.dtype, len(starts))

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        total = args[0]
        for bit in (4, 2, 1):
            partner = shuffle(builder, total, total, [i ^ bit for i in range(vector.width)])
            total = builder.fadd(total, partner)
        lanes = [builder.extract_element(total, _INT(i)) for i in starts]
        return context.make_tuple(builder, kind, lanes)

    return kind(vector), build


@intrinsic
def where_less(_: Any, left: Any, right: Any, yes: Any, no: Any) -> Any:
    """Return the lanes of `yes` where ``left < right``, and those of `no` elsewhere."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(compare(builder, "<", args[0], args[1]), args[2], args[3])

    return yes(left, left, yes, yes), build


@intrinsic
def count_less(_: Any, left: Any, right: Any) -> Any:
    """Return the number of lanes where ``left < right``."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(left.width))
        return builder.zext(builder.ctpop(bits), context.get_value_type(types.intp))

    return types.intp(left, left), build


def _extreme(comparison: str) -> Any:
    """Return an intrinsic that reduces a vector to its smallest or its largest lane."""

    @intrinsic
    def extreme(_: Any, vector: Any) -> Any:
        def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
            best, width = args[0], vector.width
            while width := width // 2:
                low, high = (shuffle(builder, best, best, range(i, i + width)) for i in (0, width))
                best = builder.select(builder.fcmp_ordered(comparison, low, high), low, high)
            return builder.extract_element(best, _INT(0))

        return vector.dtype(vector), build

    return extreme


lowest = _extreme("<")
highest = _extreme(">")


def _define(instruction: str, *operators: Callable[..., Any]) -> None:
    """Make Python's `operators` compile to an LLVM `instruction` on vectors."""

    def result_type(left: Any, right: Any) -> Any:
        fits = isinstance(left, Vector) and (right == left or isinstance(right, types.Number))
        return left if fits else None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        other = args[1] if right == left else _splat(context, builder, args[1], right, left)
        return getattr(builder, instruction)(args[0], other, flags=["contract", "nsz"])

    for each in operators:
        type_callable(each)(lambda _: result_type)
        lower_builtin(each, Vector, types.Any)(build)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)
