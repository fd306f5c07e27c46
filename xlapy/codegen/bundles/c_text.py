"""Spells names, text and templates so that they are valid in C99 and in C++."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from string import Template

from xlapy.errors import XlapyError

_MAX_NAME_LENGTH = 63
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float
    for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator
    or or_eq private protected public register reinterpret_cast requires restrict return short
    signed sizeof static static_assert static_cast struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile while xor
    xor_eq
"""
#: What the example and its headers declare, and what a bundle would replace in the C library.
_TAKEN = """
    BUFSIZ EOF FILE NULL abort abs access acos alarm alloca asin assert atan atexit atof atoi atol
    bind bsearch calloc ceil clock close connect cos cosh div erf errno exit exp fabs fclose feof
    ferror fflush fgetc fgets floor fmod fopen fork fprintf fputc fputs fread free fscanf fseek
    ftell fwrite gamma getc getchar getenv getline gets index kill labs link linux listen log main
    malloc memcmp memcpy memmove memset mmap offsetof open pause perror pipe poll pow printf putc
    putchar puts qsort raise rand random read realloc recv remove rename rewind round scanf select
    send signal sin sinh sleep snprintf socket sprintf sqrt srand sscanf stat std stderr stdin
    stdout strcmp strcpy strlen strtod strtol strtoll sync system tan tanh time tmpfile trunc unix
    wait write
"""


def check_bundle_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        problem = "is not a C identifier: use ASCII letters, digits and _, and no digit first"
    elif len(name) > _MAX_NAME_LENGTH:
        problem = f"is longer than {_MAX_NAME_LENGTH} characters"
    elif name in (_KEYWORDS + _TAKEN).split() or re.match(r"_[_A-Z]|_start$|.*_t$", name):
        problem = "is reserved in C or C++"
    elif name == "llvm":
        problem = "is reserved in LLVM"
    else:
        return
    raise XlapyError(f"the bundle's name {name!r} {problem}")


def string(text: str) -> str:
    """A C string literal in which nothing can end it, start a comment or form a trigraph."""
    data = text.encode(errors="replace")
    return '"' + re.sub(rb"[^\w .:-]", lambda byte: b"\\%03o" % byte[0][0], data).decode() + '"'


def braces(items: Iterable[object], empty: str = "0") -> str:
    """An initialiser. C has no empty one."""
    return "{" + (", ".join(map(str, items)) or empty) + "}"


def defines(name: str, values: Mapping[str, object]) -> str:
    return "".join(f"#define {name.upper()}_{key} {value}\n" for key, value in values.items())


def fill(package: str, template: str, name: str, **values: object) -> str:
    """A package's file, with `$name`, `$NAME` and each of `values` put in."""
    text = files(package).joinpath(template).read_text()
    return Template(text).substitute(name=name, NAME=name.upper(), **values)
