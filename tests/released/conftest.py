import pytest

from tests.support.released import PLUGINS


@pytest.fixture(autouse=True)
def _old_plugins_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
