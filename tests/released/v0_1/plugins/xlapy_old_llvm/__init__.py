"""The old_llvm backend. xlapy fuses, tiles and vectorises a model, and LLVM makes the code."""

from xlapy.backend import Backend, Compiler, hookimpl


def make_compiler() -> Compiler:
    # Imported here, so that listing the backends does not load LLVM.
    from .compiler import OldLlvmCompiler

    return OldLlvmCompiler()


@hookimpl
def xlapy_backend() -> Backend:
    return Backend(
        name="old_llvm",
        api_version=1,
        summary="Native code from LLVM, for the target that it describes",
        make_compiler=make_compiler,
    )
