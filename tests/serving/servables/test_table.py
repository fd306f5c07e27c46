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
    ("text", "cause"),
    [
        ("", "is empty"),
        ("a,b\nc\n", "t.csv:2: a row needs a key and a value"),
        ("a,b\na,c\n", "t.csv:2: the key 'a' appears twice"),
        ("a,b\né,c\n", "t.csv:2: this is not UTF-8"),
        ('a,"b', "t.csv:1: unexpected end"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text, "cp1252")
    with pytest.raises(ServingError, match=cause):
        TableLoader(tmp_path).load()
