"""A whole compiler for a device whose driver builds kernels from source."""

from __future__ import annotations

from collections.abc import Mapping

from xlapy.backend import DeviceCode
from xlapy.codegen.c.dialect import C99, Dialect
from xlapy.codegen.c.render import render_c
from xlapy.codegen.launch_compiler import LaunchCompiler
from xlapy.ir import ElementType, Node, ops
from xlapy.kernels import GridMachine, Machine, Routine


class SourceCompiler(LaunchCompiler):
    """Its code is source in `dialect`, and `build_options` are for the driver's compiler."""

    def __init__(
        self, machine: Machine | GridMachine, dialect: Dialect = C99, build_options: str = ""
    ) -> None:
        super().__init__(machine)
        self.dialect, self.build_options = dialect, build_options

    @property
    def _held(self) -> frozenset[ElementType]:
        return super()._held & (self.dialect.elements | self.dialect.halves)

    def supports(self, node: Node) -> bool:
        if isinstance(node.op, ops.Elementwise):
            return node.elements <= self._held and self.dialect.can_calculate(node)
        return super().supports(node)

    def render(self, routines: Mapping[str, Routine]) -> DeviceCode:
        source = render_c(routines, self.dialect)
        return DeviceCode(source.encode(), tuple(routines), self.build_options)
