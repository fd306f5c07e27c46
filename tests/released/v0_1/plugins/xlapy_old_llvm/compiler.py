"""Compiles a whole program to one native function, and calls it in this process."""

from xlapy.codegen import JitCompiler

from .target import describe_target


class OldLlvmCompiler(JitCompiler):
    """Inherits `supports`, the layout and fusion passes, and `run_backend`.

    Decline an op in `supports`, and xlapy lowers it. For a device that this process does not run
    on, override `run_backend`: `render_program` and `compile_object` give the code to load.
    """

    def __init__(self) -> None:
        super().__init__(describe_target())
