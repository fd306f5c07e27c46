"""`cpu`, with a fault that only its bundles have."""

from attrs import evolve, frozen

from xlapy.backend import Backend, hookimpl
from xlapy.codegen import host_target
from xlapy.ir import ops
from xlapy.passes import rewrite
from xlapy_cpu.compiler import CpuCompiler

_RUN = "  bundle->detail = NULL;\n"
#: For each fault in the bundle's C, a piece of it and what replaces that.
EDITS = {
    "crash": (_RUN, f"{_RUN}*(volatile int *)0 = 1;\n"),
    "overrun": (_RUN, f"{_RUN}((char *)outputs[0].data)[outputs[0].size] = 0;\n"),
    "scribble": (_RUN, f"{_RUN}if (inputs[0].data) ++*(char *)inputs[0].data;\n"),
    "trusting": ("return NET_ERROR_WEIGHTS;", "code = 0;"),
    "forgetful": ("if (from < 0) return 0;", "if (from < 0) return 0;\nreturn NET_ERROR_STATE;"),
    "syntax": (_RUN, "not C"),
}


@frozen
class Options:
    fault: str = "adds"


def _add_instead(node, build):
    return build.add(*node.operands) if isinstance(node.op, ops.Subtract) else None


class MisbundlingCompiler(CpuCompiler):
    def __init__(self, options):
        super().__init__(host_target(1))
        self.fault = options.fault

    def compile_bundle(self, programs, options):
        if self.fault == "adds":
            programs = [
                evolve(each, function=rewrite(each.function, [_add_instead])) for each in programs
            ]
        files = dict(super().compile_bundle(programs, options))
        if self.fault in EDITS:
            old, new = map(str.encode, EDITS[self.fault])
            assert old in files["net.h"]
            files["net.h"] = files["net.h"].replace(old, new)
        return files


@hookimpl
def xlapy_backend():
    return Backend(
        name="misbundled", api_version=1, options=Options, make_compiler=MisbundlingCompiler
    )
