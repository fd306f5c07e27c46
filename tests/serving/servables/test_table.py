import numpy as np
import pytest

from xlapy.serving.servables.interface import STRING
from xlapy.serving.servables.table import TableLoader
from xlapy.serving.status import ServingError


def test_quoted_fields(tmp_path):
    (tmp_path / "t.csv").write_text('\ufeff"a,b","two\nlines"\r\n\n \n,\nk,\n', "utf-8", newline="")
    loader = TableLoader(tmp_path)
    outputs = loader.load().predict("", {"keys": np.array([[b"a,b"], [b"k"], [b"?"]], STRING)})
    assert outputs["values"].tolist() == [[b"two\nlines"], [b""], [b""]]
    assert outputs["found"].tolist() == [[True], [True], [False]]
    assert loader.estimate_memory()["host"] > (tmp_path / "t.csv").stat().st_size


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("apple;1,5\npear;2\n", {"apple": "1,5", "pear": "2"}),
        ("sep=;\r\napple;1,5\r\n", {"apple": "1,5"}),
        ("sep=,\napple;1,5\n", {"apple;1": "5"}),
        ('"sep=|"\na|b,c\n', {"a": "b,c"}),
        ('apple;"1,5"\n', {"apple": "1,5"}),
        ('"a;b","c;""d"\n', {"a;b": 'c;"d'}),
        ("a;b,c\nd,e\n", {"a;b": "c", "d": "e"}),
        ("a\tb\n\t\n", {"a": "b"}),
        (";;\na;b;;\nc;;;\n", {"a": "b", "c": ""}),
        ('a, b\nc, "d,e"\n', {"a": "b", "c": "d,e"}),
        ("0, the\n1,ing\n", {"0": " the", "1": "ing"}),
        ("sep=x,y\n", {"sep=x": "y"}),
    ],
)
def test_a_spreadsheets_table(tmp_path, text, entries):
    (tmp_path / "t.csv").write_bytes(text.encode())
    found = TableLoader(tmp_path).load().entries
    assert {key.decode(): value.decode() for key, value in found.items()} == entries


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("sep=,\n", "is empty"),
        ("a,b\nsecret\n", "t.csv:2: a row needs a key and a value"),
        ("sep=;\na;b\nsecret,c\n", "t.csv:3: a row needs a key and a value, with a semicolon"),
        ("a;1,5;secret\nb;2;x\n", "t.csv:1: a row needs"),
        ("a,b\nsecret,b\nsecret,c\n", "t.csv:3: the key appears twice, first on line 2"),
        ("\nsecret;1,5\n", "t.csv:2: every row has a comma and a semicolon"),
        ("a,b\ncafé,secret\n", "t.csv:2: this is not UTF-8"),
        ('a,"secret', "t.csv:1: unexpected end"),
    ],
)
def test_a_bad_table_is_refused_with_its_line_and_none_of_its_cells(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text, "cp1252")
    with pytest.raises(ServingError, match=cause) as caught:
        TableLoader(tmp_path).load()
    assert "secret" not in str(caught.value)
