"""A quicker way to compile functions that only kernels call.

Numba optimises each function and makes machine code of it, and then does both again in every
caller. That was half of the time to compile. Here only the kernel at the top pays.
"""

from typing import Any

from numba.core import codegen, compiler


class _SourceLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        # Callers copy the first module. The second is what would become machine code.
        linkages = (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        )
        for module, linkage in linkages:
            for function in module.functions:
                if not function.is_declaration and function.linkage.name != "internal":
                    function.linkage = linkage


class LinkOnly(compiler.Compiler):
    """Numba's own pipeline, but its result can only be linked into a caller."""

    def compile_extra(self, function: Any) -> Any:
        """Called by Numba."""
        self.state.library = _SourceLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
