import json

import pytest

from xlapy import XlapyError
from xlapy_conformance.reproducers import read_known_failures

ENTRY = {"key": "k", "reason": "r", "check": "c"}


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ([ENTRY, ENTRY | {"reasons": ""}], "entry 2 has the unknown key 'reasons'.*'reason'"),
        ([{"reason": "r"}], "entry 1 needs a string for 'key'"),
        ([ENTRY | {"reproducer": "one line"}], "entry 1 needs a list of lines"),
        (["k"], "entry 1 must be an object"),
        (None, 'needs a list named "failures"'),
    ],
)
def test_a_mistake_is_named_with_its_entry(failures, message, tmp_path):
    (path := tmp_path / "known.json").write_text(json.dumps({"version": 1, "failures": failures}))
    with pytest.raises(XlapyError, match=message):
        read_known_failures(path)
