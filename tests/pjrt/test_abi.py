"""Checks the structs against PJRT's header, of which TensorFlow's wheel has a copy."""

import ctypes
import importlib.util
import re
from pathlib import Path

import pytest

from xlapy.pjrt import abi

pytestmark = pytest.mark.integration

OTHERS = (abi.Version, abi.Program, abi.NamedValue, abi.ExecuteOptions, abi.TiledLayout)
STRUCTS = [*abi.ARGS.values(), *OTHERS]
SIZES = {"bool": 1, "int": 4, "int32_t": 4}


@pytest.fixture(scope="module")
def header():
    package = Path(importlib.util.find_spec("tensorflow").origin).parent
    path = next((package / "include").glob("**/xla/pjrt/c/pjrt_c_api.h"))
    text = path.read_text()
    if int(re.search(r"#define PJRT_API_MINOR (\d+)", text)[1]) < abi.VERSION[1]:
        pytest.skip("this TensorFlow's header is older than the version that xlapy speaks")
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)


def enumerators(header, name):
    body = re.search(rf"typedef enum \{{([^}}]*)\}} {name};", header)[1]
    return re.findall(r"PJRT_\w+", body)


def declared_fields(header, name):
    """(name, size) of each. The one union here is as large as its int64 member."""
    body = re.search(rf"struct {name} \{{(.*?)\n\}}", header, re.DOTALL)[1]
    body = re.sub(r"union \{.*?\}", "int64_t int64_value", body, flags=re.DOTALL)
    body = re.sub(r"\(\*(\w+)\)\([^)]*\)", r"* \1", body)
    enums = dict.fromkeys(re.findall(r"typedef enum \{[^}]*\} (\w+);", header), 4)
    fields = [re.fullmatch(r"(?s)\s*(.*?)\s*(\w+)", each) for each in body.split(";")[:-1]]
    return [(field[2], (SIZES | enums).get(field[1], 8)) for field in fields]


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_a_struct_matches(header, struct):
    ours = [(name, ctypes.sizeof(kind)) for name, kind in struct._fields_]
    assert declared_fields(header, struct.__name__)[: len(ours)] == ours


def test_the_table_and_the_enums_match(header):
    slots = re.findall(r"_PJRT_API_STRUCT_FIELD\(\s*PJRT_(\w+)\);", header)
    assert slots[: len(abi.SLOTS)] == list(abi.SLOTS)
    codes = enumerators(header, "PJRT_Error_Code")
    assert all(codes[code] == f"PJRT_Error_Code_{code.name}" for code in abi.Code)
    types = enumerators(header, "PJRT_Buffer_Type")
    for number, element in abi.ELEMENTS.items():
        name = re.sub(r"^I", "S", element.name.upper().replace("UI", "U"))
        name = "PRED" if element.is_bool else f"C{element.bits}" if element.is_complex else name
        assert types[number] == f"PJRT_Buffer_Type_{name}"
