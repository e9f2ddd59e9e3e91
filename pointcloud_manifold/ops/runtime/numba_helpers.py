"""Compile a kernel and its helper functions as one LLVM module.

Numba treats a helper that has ``njit`` as a program of its own. It optimizes the helper and makes
machine code of it, and does both again in each caller, and in each caller of those. It also starts
anew for each constant argument. That is more than half of the time that our kernels would take to
compile. Here a helper is only translated, once for each kernel and each set of argument types. LLVM
then optimizes it once, in place, where it knows the constants.

This builds on Numba's compiler classes: ``tests/ops/test_jit.py`` fails if they change.
"""

import inspect
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import codegen, compiler, targetconfig
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable


class _Library(codegen.JITCodeLibrary):
    """The code of one kernel and its helpers."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: Numba's description of each helper, by its function and its argument types.
        self.helpers: dict[tuple, Any] = {}

    def finalize(self) -> None:
        for helper in self.helpers.values():  # LLVM drops an internal function once it is inlined.
            self.get_function(helper.llvm_func_name).linkage = "internal"
        super().finalize()


class KernelCompiler(compiler.Compiler):
    """The ``pipeline_class`` of functions that call `inline` helpers."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        """Open the kernel's library before its types are inferred, since that compiles helpers."""
        context = self.state.targetctx
        self.state.library = library = _Library(context.codegen(), func.__qualname__)
        library.enable_object_caching()
        with context.push_code_library(library):
            return super().compile_extra(func)


def inline(function: Callable[..., Any]) -> Any:
    """Let kernels and other helpers call `function`. It takes the options of the kernel."""

    def describe(args: tuple) -> Any:
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = contexts[1].active_code_library
        if (function, args) not in library.helpers:
            flags = targetconfig.ConfigStack().top().copy()
            flags.forceinline = flags.no_compile = True
            flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
            result = compiler.compile_extra(*contexts, function, args, None, flags, {}, library)
            library.helpers[function, args] = result.fndesc
        return library.helpers[function, args]

    def return_type(*args: Any) -> Any:
        return describe(args).restype

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.call_internal(builder, describe(signature.args), signature, args)

    return_type.pysig = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: return_type)
    return function
