import pytest

from tests.support.cli import REPOSITORY
from xlapy.importers.aten.support import support_page

pytestmark = pytest.mark.integration


def test_the_manual_lists_todays_ops():
    assert (REPOSITORY / "docs/pytorch-ops.md").read_text("utf-8") == support_page() + "\n"
