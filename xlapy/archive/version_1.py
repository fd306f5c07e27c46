"""Migrates the JSON tree of a version 1 archive, which has class paths and unnamed fields."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib import resources
from typing import Any

_RENAMED = {"Maker": "Producer", "SavedLaunch": "Launch", "SavedProgram": "CompiledProgram"}
#: Only its path told each of these from another class of the same name.
_RENAMED_PATHS = {
    "xlapy.kernels.routine.Variable": "RoutineVariable",
    **{f"xlapy.kernels.tile_work.{name}": f"Tile{name}" for name in ("Load", "Store", "Map")},
}
#: The emulated `cuda` described its chip by the `repr` of the host's target.
_TARGET_REPR = re.compile(
    r"Target\(triple='(?P<triple>.*?)', cpu='(?P<cpu>.*?)', features='(?P<features>.*?)'"
)


@cache
def _fields() -> dict[str, list[str]]:
    """The fields that each of xlapy's classes had, in order. This table never changes."""
    rows = resources.files(__package__).joinpath("version_1_fields.txt").read_text().splitlines()
    return {name: fields for name, *fields in map(str.split, rows)}


def migrate(tree: Any, fields_of: Callable[[str], Sequence[str] | None]) -> Any:
    """The same value in version 2. `fields_of` a tag gives today's fields, or None for an enum."""
    if isinstance(tree, list):
        return [migrate(each, fields_of) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((path, body),) = tree.items()
    body = migrate(body, fields_of)
    if "." not in path:
        return {path: body}
    module, _, name = path.rpartition(".")
    name = _RENAMED_PATHS.get(path, name)
    is_ours = module.startswith("xlapy.")
    tag = _RENAMED.get(name, name) if is_ours else f"{name}@{module}"
    if (names := fields_of(tag)) is None:
        return {tag: body}
    # Nothing records the order of a vendor's fields, so any that they added must come last.
    names = (is_ours and _fields().get(name)) or names[: len(body)]
    fields = dict(zip(names, body, strict=True))
    if tag == "CompiledProgram":
        fields["plan"], fields["producer"] = fields.pop("steps"), fields.pop("maker")
    elif tag == "Producer":
        fields["calling_convention"] = 1
        if fields["version"].startswith("xlapy "):
            fields["version"] = ""
        if fields["spec"].startswith("cuda:") and (target := _TARGET_REPR.match(fields["chip"])):
            fields["chip"] = json.dumps(target.groupdict())
    return {tag: fields}
