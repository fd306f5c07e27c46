"""The reference for the loop IR and the machines leaves nothing out."""

from typing import get_args

import attrs
import pytest

from tests.support.cli import REPOSITORY
from xlapy.kernels import GridMachine, Machine, TileMachine, routine

PAGE = (REPOSITORY / "docs/loop-ir.md").read_text("utf-8")


def first_cells(heading):
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return " ".join(line.split("|")[1] for line in section.splitlines() if line.startswith("|"))


def field_names(record):
    return [each.name for each in attrs.fields(record)]


@pytest.mark.parametrize("statement", get_args(routine.Statement))
def test_each_statement_has_a_row_with_its_fields(statement):
    assert f"`{statement.__name__}({', '.join(field_names(statement))})`" in first_cells(
        "Statements"
    )


@pytest.mark.parametrize("value", [routine.Register, routine.Variable, routine.Memory])
def test_each_kind_of_value_has_one(value):
    assert f"`{value.__name__}({', '.join(field_names(value))})`" in first_cells("Values")


@pytest.mark.parametrize(
    "record", [routine.Routine, routine.Address, Machine, GridMachine, TileMachine]
)
def test_each_field_has_a_row(record):
    cells = first_cells(record.__name__)
    assert [name for name in field_names(record) if f"`{name}`" not in cells] == []
