"""Numba's compiler, without the work that these kernels have no use for.

It halves the time to compile. Everything here only leaves steps out, so where another version of
Numba names them otherwise, they simply run.
"""

from typing import Any

from numba.core import codegen, compiler

# They serve closures, `with`, literals and array expressions.
_IDLE_PASSES = {
    "DeadBranchPrune",
    "FindLiterallyCalls",
    "InlineClosureLikes",
    "InlineInlinables",
    "InlineOverloads",
    "LiteralPropagationSubPipelinePass",
    "LiteralUnroll",
    "MakeFunctionToJitFunction",
    "NopythonRewrites",
    "RewriteDynamicRaises",
    "RewriteSemanticConstants",
    "WithLifting",
}
# The kernels spell out their own vectors.
_NO_VECTORISING = {"opt": 2, "loop_vectorize": False, "slp_vectorize": False}


class _KernelLibrary(codegen.JITCodeLibrary):
    """Optimised once. Numba's earlier rounds are there to remove reference counts."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager(**_NO_VECTORISING)
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Neither optimised nor made machine code, since every caller does both again."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        _set_linkage(self._shared_module, "linkonce_odr")
        _set_linkage(self._final_module, "available_externally")


def _set_linkage(module: Any, linkage: str) -> None:
    for function in module.functions:
        if not function.is_declaration and function.linkage.name != "internal":
            function.linkage = linkage


class KernelCompiler(compiler.Compiler):
    """For a function that Python calls."""

    library_type: Any = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        """Called by Numba."""
        state, pipelines = self.state, super().define_pipelines()
        state.library = self.library_type(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        for pipeline in pipelines:
            pipeline.passes = [p for p in pipeline.passes if p[0].__name__ not in _IDLE_PASSES]
        return pipelines


class HelperCompiler(KernelCompiler):
    """For a function that only kernels call."""

    library_type = _HelperLibrary
