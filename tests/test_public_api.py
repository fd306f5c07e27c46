"""What a plugin may use. After a deliberate change, refresh the snapshot with:

python tests/test_public_api.py
"""

import ast
import difflib
import enum
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

import attrs
import pytest

from xlapy.lazy import lazy

ROOT = Path(__file__).parent.parent
SNAPSHOT = Path(__file__).with_name("public_api.txt")
LAYERS = ("ir", "passes", "instructions", "kernels", "backend", "codegen")
PUBLIC_MODULES = ("xlapy", *(f"xlapy.{layer}" for layer in LAYERS))


def public_names(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    own = (
        name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
    )
    return sorted(name for name in own if not name.startswith("_"))


def signature(function):
    """As the source spells it, which is the same on every version of Python."""
    found = inspect.signature(function)
    parameters = [
        each.replace(default=each.default if is_plain(each.default) else ...)
        for each in found.parameters.values()
    ]
    text = str(found.replace(parameters=parameters)).replace("Ellipsis", "...")
    return re.sub(r"(: |-> )(['\"])(.*?)\2", r"\1\3", text)


def is_plain(default):
    return default is inspect.Parameter.empty or isinstance(default, int | float | str | None)


def describe_class(name, cls):
    bases = ", ".join(base.__name__ for base in cls.__bases__ if base is not object)
    yield f"class {name}({bases})"
    if issubclass(cls, enum.Enum):
        yield f"    members: {', '.join(cls.__members__)}"
        return
    if attrs.has(cls) and (fields := attrs.fields(cls)):
        spelled = (
            x.alias + ("" if x.default is attrs.NOTHING else "=...") for x in fields if x.init
        )
        yield f"    fields: {', '.join(spelled)}"
    for member, value in sorted(vars(cls).items()):
        hand_written = member in ("__init__", "__call__") and not attrs.has(cls)
        if member.startswith("_") and not hand_written:
            continue
        mark = "abstract " if getattr(value, "__isabstractmethod__", False) else ""
        if inspect.isfunction(value) or isinstance(value, staticmethod | classmethod):
            yield f"    {mark}def {member}{signature(getattr(cls, member))}"
        elif isinstance(value, property | lazy):
            yield f"    {mark}property {member}"


def describe_module(module, seen):
    for name in public_names(module):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from describe_module(value, seen)
        elif not getattr(value, "__module__", "").startswith("xlapy"):
            yield path
        elif inspect.isclass(value):
            first = seen.setdefault(value, path)
            yield from describe_class(path, value) if first == path else [f"{path} = {first}"]
        else:
            yield f"def {path}{signature(value)}" if inspect.isfunction(value) else path


def describe_api():
    seen = {}
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return [line for module in modules for line in describe_module(module, seen)]


def test_the_public_signatures_match_the_snapshot():
    recorded = SNAPSHOT.read_text().splitlines()
    changes = "\n".join(difflib.unified_diff(recorded, describe_api(), lineterm="", n=0))
    assert not changes, f"if this is meant, run `python tests/test_public_api.py`:\n{changes}"


def tier(page, heading):
    """The (module, name) pairs in the table under a heading."""
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return [(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)]


def test_each_public_name_is_in_exactly_one_tier():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    listed = Counter(tier(page, "The contract") + tier(page, "The toolkit"))
    public = Counter(
        (module, name)
        for module in PUBLIC_MODULES
        for name in importlib.import_module(module).__all__
    )
    assert not public - listed, "give these a tier in docs/api.md"
    assert not listed - public, "docs/api.md lists these twice, or they are not public"


def private_imports(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            wanted = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            wanted = [(node.module, alias.name) for alias in node.names]
        else:
            continue
        for module, name in wanted:
            root = module.partition(".")[0]
            if root.startswith("xlapy") and root != package and not is_public(module, name):
                yield f"{module}.{name}" if name else module


def is_public(module, name):
    parent, _, child = module.rpartition(".")
    if module not in PUBLIC_MODULES and not (parent in PUBLIC_MODULES and is_public(parent, child)):
        return False
    if name is None or f"{module}.{name}" in PUBLIC_MODULES:
        return True
    return name in public_names(importlib.import_module(module))


@pytest.mark.parametrize("plugin", sorted(ROOT.glob("plugins/xlapy_*")), ids=lambda path: path.name)
def test_a_plugin_imports_only_public_names(plugin):
    found = {
        (path.name, name)
        for path in plugin.rglob("*.py")
        for name in private_imports(path.read_text(), plugin.name)
    }
    assert found == set()


def test_the_import_check_sees_each_kind_of_private_import():
    source = """
import xlapy, xlapy.runtime, xlapy_cuda
from xlapy.ir import ops, graph
from xlapy.ir.ops import Add
from xlapy.backend.stream import Stream
from xlapy_cpu import pool
"""
    expected = {"xlapy.runtime", "xlapy_cuda", "xlapy.ir.graph", "xlapy.backend.stream.Stream"}
    assert set(private_imports(source, "xlapy_cpu")) == expected


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(describe_api()) + "\n")
