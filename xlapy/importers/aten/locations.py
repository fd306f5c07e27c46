"""The module and the line of Python that a node came from."""

from __future__ import annotations

import re
from functools import lru_cache

import torch

from xlapy.ir import Location

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9})')
_IN_PYTORCH = re.compile(r"[/\\](site|dist)-packages[/\\]torch[/\\]|^<eval_with_key>")
#: Dynamo spells a path as the code that reads it: `L['self']._modules['layers'].0`.
_SPELLING = re.compile(r"^[LG]\['self'\]|^[LG](?=\[)|_modules|[^\w.]+")


def location_of(node: torch.fx.Node, fallback: str) -> Location:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = list(modules.values())[-1][0] if modules else ""
    return _location(node.meta.get("stack_trace") or "", path, fallback)


@lru_cache(maxsize=4096)
def _location(stack_trace: str, path: str, fallback: str) -> Location:
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if not _IN_PYTORCH.search(frame[0])]
    file, line = (own or frames or [(fallback, 0)])[-1]
    name = ".".join(filter(None, _SPELLING.sub(".", path).split(".")))
    return Location(file, int(line), name=name)
