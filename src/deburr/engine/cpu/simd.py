"""A vector of 16 floats for Numba kernels. LLVM maps it to whatever registers the processor has.

Arrays of uint16 hold bfloat16. Offsets count elements of a C-contiguous array, and are not checked.
Numba's disk cache does not see edits to this file: delete `__pycache__` here after changing it.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from deburr.engine.cpu.arrays import LANES
from deburr.engine.noise import MIXING, STRIDE

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)

helper = numba.njit(error_model="numpy", forceinline=True, _nrt=False)


def kernel(function: Any) -> Any:
    compiled = numba.njit(function, parallel=True, error_model="numpy")
    with suppress(RuntimeError):  # there is nowhere to write, so each process compiles for itself
        compiled.enable_caching()
    return compiled


def follow_torch_threads() -> None:
    wanted = torch.get_num_threads()
    numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(wanted)  # the two share a thread pool, and Numba's start-up resizes it


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_type: Any) -> None:
        super().__init__(manager, front_type, _FLOATS)


vector = _Vector()


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


def _shuffle(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(_WORDS, list(lanes)))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)  # a NaN on the left survives


def _add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


def _fma(builder: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v16f32"), operands)


def _address(context: Any, builder: Any, array_type: Any, data: Any, offset: Any) -> Any:
    start = context.make_array(array_type)(context, builder, data).data
    lanes = _HALVES if array_type.dtype == types.uint16 else _FLOATS
    return builder.bitcast(builder.gep(start, [offset]), lanes.as_pointer())


@intrinsic
def load(typing: Any, source: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_address(context, builder, source, *args), align=2)
        if source.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(value, _WORDS), _words(16)), _FLOATS)
        return value

    return vector(source, types.intp), emit


@intrinsic
def store(typing: Any, target: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = args[2]
        if target.dtype == types.uint16:  # round to nearest, ties to even
            bits = builder.bitcast(result, _WORDS)
            odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
            result = builder.trunc(
                builder.lshr(builder.add(builder.add(bits, _words(0x7FFF)), odd), _words(16)), _HALVES
            )
        builder.store(result, _address(context, builder, target, *args[:2]), align=2)
        return context.get_dummy_value()

    return types.none(target, types.intp, vector), emit


@intrinsic
def prefetch(typing: Any, source: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(context, builder, source, *args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        hints = map(cgutils.int32_t, (0, 2, 1))  # for reading, into the second-level cache, as data
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *hints])
        return context.get_dummy_value()

    return types.none(source, types.intp), emit


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), args[0], ir.IntType(32)(0))
        return _shuffle(builder, one, one, [0] * LANES)

    return vector(types.float32), emit


@intrinsic
def lane(typing: Any, value: Any, index: Any) -> Any:
    return types.float32(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    return vector(vector, vector, vector), lambda context, builder, signature, args: _fma(builder, *args)


class _Pairs(ir.Type):
    """32 bfloat16, a type that llvmlite lacks."""

    def _to_string(self) -> str:
        return "<32 x bfloat>"


_PAIRS = _Pairs()


@intrinsic
def dot(typing: Any, like: Any, left: Any, right: Any, addend: Any) -> Any:
    """`fma`. If `like` is an array of bfloat16, each lane holds two of those, and both products are added."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if like.dtype != types.uint16:
            return _fma(builder, *args[1:])
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _PAIRS, _PAIRS])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        return builder.call(function, [args[3], *(builder.bitcast(part, _PAIRS) for part in args[1:3])])

    return vector(like, vector, vector, vector), emit


@intrinsic
def transpose(typing: Any, target: Any, to: Any, to_stride: Any, source: Any, at: Any, stride: Any) -> Any:
    """Copies a block of 16 by 16 float32, with rows and columns swapped."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def address(kind: Any, data: Any, offset: Any, step: Any, row: int) -> Any:
            return _address(context, builder, kind, data, builder.add(offset, builder.mul(step, step.type(row))))

        rows = [builder.load(address(source, args[3], args[4], args[5], row), align=1) for row in range(LANES)]
        for bit in (1, 2, 4, 8):  # each swaps one bit of the row's number with that of the lane's
            for row in (row for row in range(LANES) if not row & bit):
                low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
                pair = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = (_shuffle(builder, *pair, [at + up for at in low]) for up in (0, bit))
        for row, value in enumerate(rows):
            builder.store(value, address(target, args[0], args[1], args[2], row), align=4)
        return context.get_dummy_value()

    return types.none(target, types.intp, types.intp, source, types.intp, types.intp), emit


@intrinsic
def where_less(typing: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return vector(vector, vector, vector, vector), emit


@intrinsic
def any_less(typing: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(vector, vector), emit


@intrinsic
def hashes(typing: Any, key: Any, first: Any) -> Any:
    """`noise.hashes` of 16 tokens in a row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        key, first = (
            _shuffle(builder, one, one, [0] * LANES)
            for one in (builder.insert_element(_words(0), value, ir.IntType(32)(0)) for value in args)
        )
        tokens = builder.add(first, ir.Constant(_WORDS, list(range(LANES))))
        bits = builder.add(builder.mul(tokens, _words(STRIDE)), key)
        for shift, factor in MIXING:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, _words(shift))), _words(factor))
        return builder.uitofp(bits, _FLOATS)

    return vector(types.uint32, types.uint32), emit


@intrinsic
def _two_to_the(typing: Any, shifted: Any) -> Any:
    """2**n, from a float whose low bits hold n + 127."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], _WORDS), _words(23)), _FLOATS)

    return vector(vector), emit


@intrinsic
def sum_each(typing: Any, vectors: Any) -> Any:
    """Lane i of the result is the sum of the i-th of 16 vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        level = cgutils.unpack_tuple(builder, args[0])
        for width in (8, 4, 2, 1):
            low = [index for index in range(2 * LANES) if not index & width]
            high = [index + width for index in low]
            level = [
                builder.fadd(_shuffle(builder, left, right, low), _shuffle(builder, left, right, high))
                for left, right in zip(level[::2], level[1::2])
            ]
        return level[0]

    return vector(vectors), emit


def _lanewise(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def operation(typing: Any, left: Any, right: Any) -> Any:
        return vector(vector, vector), lambda context, builder, signature, args: combine(builder, *args)

    return operation


def _across(combine: Callable[..., Any], group: int) -> Any:
    """Combines each run of `group` lanes, and leaves the result in all of them."""

    @intrinsic
    def operation(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = args[0]
            for bit in range(group.bit_length() - 1):
                partners = [index ^ (1 << bit) for index in range(LANES)]
                result = combine(builder, result, _shuffle(builder, result, result, partners))
            return result

        return vector(vector), emit

    return operation


def _bind(symbol: Any, instruction: str) -> None:
    operation = _lanewise(lambda builder, left, right: getattr(builder, instruction)(left, right))

    @overload(symbol, jit_options={"forceinline": True})
    def implement(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 - Numba compares signatures
        return (lambda left, right: operation(left, right)) if left == right == vector else None


_bind(operator.add, "fadd")
_bind(operator.sub, "fsub")
_bind(operator.mul, "fmul")
_bind(operator.truediv, "fdiv")
maximum = _lanewise(_larger)
sum_all, max_all = _across(_add, LANES), _across(_larger, LANES)
sum_fours, max_fours = _across(_add, 4), _across(_larger, 4)


@helper
def store4(target: Any, offset: int, stride: int, values: Any) -> None:
    store(target, offset, values[0])
    store(target, offset + stride, values[1])
    store(target, offset + 2 * stride, values[2])
    store(target, offset + 3 * stride, values[3])


@helper
def exp(value: Any) -> Any:
    """e**value within two ulps, and exactly zero below -87."""
    floor, rounder = splat(-87.0), splat(12582912.0 + 127.0)  # adding 1.5 * 2**23 rounds to a whole number
    bounded = where_less(splat(88.0), value, splat(88.0), maximum(value, floor))
    shifted = fma(bounded, splat(1.4426950408889634), rounder)
    whole = shifted - rounder
    rest = fma(whole, splat(2.12194440e-4), fma(whole, splat(-0.693359375), bounded))
    series = fma(splat(1.9875691500e-4), rest, splat(1.3981999507e-3))
    series = fma(fma(series, rest, splat(8.3334519073e-3)), rest, splat(4.1665795894e-2))
    series = fma(fma(series, rest, splat(1.6666665459e-1)), rest, splat(5.0000001201e-1))
    series = fma(series, rest * rest, rest) + splat(1.0)
    return where_less(value, floor, splat(0.0), series * _two_to_the(shifted))
