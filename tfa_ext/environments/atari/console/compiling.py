"""Makes plain functions callable from Numba, so that one source serves the CPU and CUDA.

A marked function is still plain Python when Python calls it, as Numba's CUDA simulator does. Its
integers are all int64, which behave alike in all three.

Numba optimises a function again inside every function above it, which here would take minutes. So
the callers of a large function only name it, and it is linked once, into the kernel.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
"""No reference counts, and no exceptions."""
MARKED: dict[Callable[..., Any], bool] = {}
"""Every marked function and whether it stays apart, for the CUDA backend to register."""
WORD_BITS = 64
to_int: Any = np.int64  # `int` would leave a byte unsigned in Numba
_APART: dict[str, tuple[Any, bool]] = {}  # by name: what `link` must define, and whether it is rare
_NOWHERE = 1  # their address until then: Numba loads their callers too, but only the kernel runs


def _define(
    function: Function, typer: Callable[..., Any], generate: Callable[..., Any]
) -> Function:
    """Gives the CPU's Numba the signature of a call of `function`, and its code."""

    class Template(templates.AbstractTemplate):
        key, metadata = function, {"target": "cpu"}

        def generic(self, args: Any, keywords: Any) -> Any:
            return typer(*map(types.unliteral, args))

    templates.infer_global(function, types.Function(Template))
    extending.lower_builtin(function, types.VarArg(types.Any))(generate)
    MARKED[function] = False
    return function


@functools.cache
def _dispatcher(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
    return numba.njit(**options)(function)


def _compile(function: Callable[..., Any], args: tuple) -> Any:
    dispatcher = _dispatcher(function)
    dispatcher.compile(args)
    return dispatcher.overloads[args]


def _inline(context: Any, builder: Any, callee: Any, values: Any) -> Any:
    context.add_linking_libs([callee.library])
    function, signature = context.declare_function(builder.module, callee.fndesc), callee.signature
    call = context.call_conv.call_function
    return call(builder, function, signature.return_type, signature.args, values)[1]


def _declare(context: Any, module: Any, callee: Any, is_rare: bool) -> Any:
    """Returns a plain C function for `callee`, which passes its arguments in registers."""
    signature = callee.signature
    is_void = signature.return_type == types.none
    result = ir.VoidType() if is_void else context.get_value_type(signature.return_type)
    kind = ir.FunctionType(result, [context.get_value_type(each) for each in signature.args])
    function = cgutils.get_or_insert_function(module, kind, f"{callee.fndesc.mangled_name}.apart")
    for attribute in ("noinline", "nounwind", *["cold"] * is_rare):
        function.attributes.add(attribute)
    return function


def _call(context: Any, builder: Any, callee: Any, values: Any, is_rare: bool) -> Any:
    function = _declare(context, builder.module, callee, is_rare)
    if function.name not in _APART:
        _APART[function.name] = callee, is_rare
        binding.add_symbol(function.name, _NOWHERE)
    result = builder.call(function, values)
    return context.get_dummy_value() if isinstance(result.type, ir.VoidType) else result


def _mark(function: Function, emit: Callable[..., Any]) -> Function:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(context, builder, _compile(function, signature.args), values)

    _define(function, lambda *args: _compile(function, args).signature, generate)
    MARKED[function] = emit is not _inline
    return function


def inlined(function: Function) -> Function:
    """Marks a function that LLVM copies into its callers."""
    return _mark(function, _inline)


def compiled(function: Function) -> Function:
    """Marks a function that stays apart from its callers."""
    return _mark(function, functools.partial(_call, is_rare=False))


def rare(function: Function) -> Function:
    """Marks a function that stays apart, and for whose call its callers keep nothing ready."""
    return _mark(function, functools.partial(_call, is_rare=True))


@extending.intrinsic
def link(typing: Any) -> Any:
    """Ends a kernel, and defines in it each function that stays apart."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for callee, is_rare in _APART.values():
            function = _declare(context, builder.module, callee, is_rare)
            body = ir.IRBuilder(function.append_basic_block())
            result = _inline(context, body, callee, function.args)
            if callee.signature.return_type == types.none:
                body.ret_void()
            else:
                body.ret(result)

    return types.void(), generate


def specialised(
    function: Callable[..., Any], table: np.ndarray, keys: Collection[int]
) -> Callable[[int, tuple], Any]:
    """Returns `call(key, args)`, which is `function(table[key], *args)`, for an inlined function.

    The CPU jumps to a copy of `function` for each of `keys`, in which the table's entry is a
    constant, so that nothing is decoded at run time. A GPU is better off with the one copy.
    """

    def call(key: int, args: tuple) -> Any:
        return function(table[key], *args)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
        own = _compile(function, (types.int64, *signature.args[1]))
        unpacked = cgutils.unpack_tuple(builder, values[1])
        shared, outside, end = (builder.append_basic_block() for _ in range(3))
        switch = builder.switch(values[0], outside)
        for key, entry in enumerate(table.tolist()):
            switch.add_case(key, builder.append_basic_block() if key in keys else shared)
            if key in keys:
                builder.position_at_end(switch.cases[-1][1])
                constant = context.get_constant(types.int64, entry)
                builder.store(_inline(context, builder, own, [constant, *unpacked]), result)
                builder.branch(end)
        builder.position_at_end(outside)
        builder.unreachable()
        builder.position_at_end(shared)
        if len(keys) < len(table):
            other = _compile(call, signature.args)
            builder.store(_call(context, builder, other, values, is_rare=True), result)
        builder.branch(end)
        builder.position_at_end(end)
        return builder.load(result)

    def typer(key: Any, args: Any) -> Any:
        return _compile(function, (types.int64, *args)).signature.return_type(types.int64, args)

    return _define(call, typer, generate)


@inlined
def copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    """Numba's own copy of a slice needs memory and exceptions."""
    for index in range(count):
        target[index] = source[index]


def fill(pixels: np.ndarray, start: int, mask: int, value: int) -> None:
    """Sets to `value` those of the 64 bytes from `start` whose bit in `mask` is set."""
    if mask:
        for bit in range(WORD_BITS):
            if mask >> bit & 1:
                pixels[start + bit] = value


def _fill_at_once(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`fill` as one vector operation, which LLVM does not find by itself."""
    pixels, start, mask, value = values
    vector = ir.VectorType(ir.IntType(8), WORD_BITS)
    data = context.make_array(signature.args[0])(context, builder, pixels).data
    pointer = builder.bitcast(builder.gep(data, [start]), vector.as_pointer())
    first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
    new = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WORD_BITS)(None))
    is_set = builder.bitcast(mask, ir.VectorType(ir.IntType(1), WORD_BITS))
    builder.store(builder.select(is_set, new, builder.load(pointer, align=1)), pointer, align=1)
    return context.get_dummy_value()


_define(
    fill,
    lambda pixels, *_: types.void(pixels, types.int64, types.int64, types.uint8),
    _fill_at_once,
)
