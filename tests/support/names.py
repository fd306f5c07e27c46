"""Looks up the Python names and command-line flags that a release offered."""

import enum
import inspect
import pkgutil
import re

import attrs
import click

from xlapy.cli.entry import COMMANDS, xlapy


def parameters(function):
    """In order. A keyword-only one starts with `*`, and one with a default ends with `=`."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(each.kind.name, "") + each.name + "=" * (each.default is not each.empty)
        for each in inspect.signature(function).parameters.values()
    ]


def takes_old_calls(old, new):
    """Whether each call that suited the parameters `old` suits `new`."""

    def bare(each):
        return each.strip("*=")

    def in_order(given):
        return [bare(each) for each in given if not each.startswith("*")]

    optional = {bare(each) for each in new if each.endswith("=") or each.startswith(("**", "..."))}
    required = {bare(each) for each in new} - optional
    return (
        in_order(new)[: len(in_order(old))] == in_order(old)
        and {bare(each) for each in old} <= optional | required
        and required <= {bare(each) for each in old if not each.endswith("=")}
    )


def members(cls):
    """The public attributes of a class and its instances, if xlapy defines them."""
    found = set(cls.__members__) if issubclass(cls, enum.Enum) else set()
    if attrs.has(cls):
        found.update(each.name for each in attrs.fields(cls))
    for base in cls.__mro__:
        if base.__module__.startswith("xlapy"):
            found.update(vars(base), inspect.get_annotations(base))
            if hasattr(code := vars(base).get("__init__"), "__code__") and not attrs.has(base):
                found.update(re.findall(r"self\.(\w+)\b(?!\()", inspect.getsource(code)))
    return {name for name in found if not name.startswith("_")}


def look_up(path):
    """`module:name` or `module:Class.member`. An attribute of instances gives None."""
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        owner, _, member = path.rpartition(".")
        if ":" in owner and member in members(pkgutil.resolve_name(owner)):
            return None
        raise


def command_flags():
    """For each command, its flags."""
    context = click.Context(xlapy)
    commands = {name: xlapy.get_command(context, name) for name in COMMANDS}
    return {
        name: sorted(x for p in command.params for x in (*p.opts, *p.secondary_opts) if x[0] == "-")
        for name, command in commands.items()
    }
