"""Fills in the templates of a new backend package."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from importlib import metadata, resources

from attrs import frozen

from xlapy.backend import API_VERSION
from xlapy.errors import XlapyError

MAX_NAME_LENGTH = 32


@frozen
class Source:
    """One file of the backend's own package."""

    name: str
    template: str
    content: str


@frozen
class Kind:
    about: str
    sources: tuple[Source, ...]


KINDS = {
    "python": Kind(
        "It has a kernel for each primitive, and xlapy lowers every other op to those.",
        (
            Source("__init__.py", "python_backend.py.in", "The hook, `Compiler` and `Executable`"),
            Source("kernels.py", "python_kernels.py.in", "The kernels: call your device here"),
        ),
    ),
    "graph": Kind(
        "Its compiler takes whole partitions of the graph, as a vendor's own graph compiler does.",
        (
            Source("__init__.py", "graph_backend.py.in", "The hook, `Compiler` and `Executable`"),
            Source("toolchain.py", "graph_toolchain.py.in", "Call your compiler and driver here"),
            Source("kernels.py", "python_kernels.py.in", "NumPy, standing in for the device"),
        ),
    ),
    "device": Kind(
        "It generates kernels in C, for a device with its own memory and queue. It needs a C\n"
        "compiler, and the host simulates the device. Comments with YOURS mark what to replace.",
        (
            Source(
                "__init__.py", "device_backend.py.in", "The hook, machine, dialect and compiler"
            ),
            Source("driver.py", "device_driver.py.in", "Memory, code and the queue"),
        ),
    ),
    "llvm": Kind(
        "It describes a processor, and xlapy's code generator does the rest through LLVM.",
        (
            Source("__init__.py", "llvm_backend.py.in", "The hook"),
            Source("target.py", "llvm_target.py.in", "The processor: describe yours here"),
            Source("compiler.py", "llvm_compiler.py.in", "The `Compiler`"),
        ),
    ),
}

_COMMON_FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    ".gitignore": "gitignore.in",
    ".github/workflows/ci.yml": "ci.yml.in",
    "tests/test_backend.py": "test_backend.py.in",
}


def render_package(name: str, kind: Kind, xlapy_source: str) -> dict[str, bytes]:
    """The content of each file, by its path in the package's folder."""
    _check_name(name)
    # YAML would end the value at ": " or " #", and GitHub would evaluate braces.
    if not re.fullmatch(r"[\w@%+=:,./~#?&-]*(?<!:)", xlapy_source):
        raise XlapyError(f"{xlapy_source!r} is not a URL, or a path without spaces and quotes")
    module = f"xlapy_{name.replace('-', '_')}"
    fields = {
        "name": name,
        "Name": "".join(word.capitalize() for word in re.split("[-_]", name)),
        "module": module,
        "api_version": str(API_VERSION),
        "xlapy_version": metadata.version("xlapy"),
        "xlapy_source": xlapy_source,
        "about": kind.about,
        "files": "\n".join(f"| `{module}/{file.name}` | {file.content} |" for file in kind.sources),
    }
    templates = _COMMON_FILES | {f"{module}/{file.name}": file.template for file in kind.sources}
    return {path: _fill(template, fields).encode() for path, template in templates.items()}


def _fill(template: str, fields: Mapping[str, str]) -> str:
    text = (resources.files("xlapy.cli") / "templates" / template).read_text("utf-8")
    return re.sub(r"%\{(\w+)\}", lambda match: fields[match[1]], text)


def _check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise XlapyError(
            f"{name!r} cannot name a backend: use up to {MAX_NAME_LENGTH} lower-case letters and "
            "digits, starting with a letter, with single - or _ between words"
        )
    ours = metadata.distribution("xlapy").entry_points.select(group="xlapy").names
    if name in {*ours, "conformance"}:
        raise XlapyError(f"the name {name!r} is taken by a part of xlapy")


def installed_source() -> str:
    """The public URL that this xlapy came from, in pip's syntax, or "" if there is none."""
    origin = json.loads(metadata.distribution("xlapy").read_text("direct_url.json") or "{}")
    url: str = origin.get("url", "")
    # A local path means nothing to a CI runner, and a user name may be a token.
    if not re.fullmatch(r"https://[\w%+:./~-]+", url):
        return ""
    if control := origin.get("vcs_info"):
        return f"{control['vcs']}+{url}@{control['commit_id']}"
    return url
