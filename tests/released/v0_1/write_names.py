"""Wrote `names.json`. It runs only on xlapy 0.1: `python write_names.py ITS_CHECKOUT > names.json`.

It lists all that a plugin may import, and what else the manual shows.
"""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

from tests.support.names import command_flags, look_up, members, parameters

checkout = Path(sys.argv[1])
manual = "\n".join(x.read_text() for x in [checkout / "README.md", *checkout.glob("docs/*.md")])
code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL))
shown = set(re.findall(r"\w+", code))
names = {}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("xlapy")


def record(path, whole):
    """With all its members if `whole`, and otherwise with those whose names the manual shows."""
    value = look_up(path)
    if inspect.ismodule(value):
        names[path] = None
        for name in public_names(value) if whole else ():
            record(f"{path}.{name}", whole)
        return
    is_class = inspect.isclass(value) and is_ours(value)
    made_by_users = is_class and inspect.isfunction(value.__init__) and (whole or f"{value.__name__}(" in code)
    has_parameters = made_by_users or (inspect.isroutine(value) and is_ours(value))
    names[path] = parameters(value) if has_parameters else None
    if is_class:
        inherited = [members(x) for x in value.__mro__[1:] if whole and x.__name__ in EXPORTED]
        for member in sorted(members(value).difference(*inherited)):
            if whole or member in shown:
                found = look_up(f"{path}.{member}")
                is_method = inspect.isfunction(found) or inspect.ismethod(found)
                names[f"{path}.{member}"] = parameters(found) if is_method else None


def public_names(module):
    own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    return sorted(getattr(module, "__all__", [x for x in own if x[0] != "_"]))


MODULES = ["xlapy", *[f"xlapy.{x}" for x in "ir passes instructions kernels backend codegen".split()]]
EXPORTED = {x for name in [*MODULES, "xlapy.ir.ops"] for x in public_names(importlib.import_module(name))}
for module in MODULES:
    for name in public_names(importlib.import_module(module)):
        record(f"{module}:{name}", whole=True)

imported = [
    f"{module}:{name}"
    for module, listed in re.findall(r"^ *from (xlapy\S*) import (.*)", manual, re.MULTILINE)
    for name in listed.split(", ")
    if module not in MODULES
]
in_prose = """
xlapy.importers.tensorflow:from_tensorflow xlapy.ir.accuracy:ULP_BOUNDS xlapy.pjrt:FallbackWarning
xlapy.onnx_backend:prepare xlapy.onnx_backend:run_model xlapy.onnx_backend:run_node
xlapy.onnx_backend:supports_device xlapy.onnx_backend:is_compatible
xlapy.serving.cluster:application xlapy.serving.server:ModelServer
xlapy_conformance.strategies:op_cases xlapy_conformance.strategies:models
xlapy_conformance.strategies:tensors
""".split()
exported = [
    f"{module}:{name}"
    for module in ("xlapy.runtime", "xlapy.serving", "xlapy.quantize", "xlapy.text", "xlapy_npu.machine")
    for name in importlib.import_module(module).__all__
    if name in shown
]
for path in sorted({*imported, *in_prose, *exported}):
    record(path, whole=False)

flags = {
    command: [x for x in known if re.search(rf"(?<![\w-]){x}(?![\w-])", code)]
    for command, known in command_flags().items()
}


# The manual has these words too, in another sense.
COINCIDENCES = (
    r"xlapy.text:Source|xlapy.quantize:(RescaleRule\.|Quantized)|xlapy.runtime:Plan|.*ModelServer.core"
    r"|xlapy.runtime:Device\.(?!close)|xlapy.runtime:DeviceArray\.|.*:Case\.(module|operations)"
)
names = {path: value for path, value in names.items() if not re.match(COINCIDENCES, path)}


def table(entries):
    return "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"


print(f'{{"flags": {table(flags)},\n"names": {table(names)}}}')
