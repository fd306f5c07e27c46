import os
import shutil

import pytest

# No test may read what another run compiled, or write in the user's cache folder.
os.environ["XLAPY_CACHE"] = "off"
os.environ["PYOPENCL_NO_CACHE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _files_go_to_test_folders(tmp_path_factory):
    os.environ["XLAPY_REPRODUCERS"] = str(tmp_path_factory.mktemp("reproducers"))
    os.environ["POCL_CACHE_DIR"] = str(tmp_path_factory.mktemp("pocl"))


def pytest_ignore_collect(collection_path, config):
    """The quick suite does not import a module of integration tests, as it lacks their packages."""
    if config.option.markexpr == "not integration" and collection_path.match("test_*.py"):
        lines = collection_path.read_text("utf-8").splitlines()
        # False would overrule `--ignore`.
        return "pytestmark = pytest.mark.integration" in lines or None
    return None


def pytest_runtest_setup(item):
    """In CI a missing program is a failure."""
    programs = [each for mark in item.iter_markers("integration") for each in mark.args]
    missing = [each for each in programs if not shutil.which(each)]
    if missing and not os.environ.get("CI"):
        pytest.skip(f"it needs {', '.join(missing)}")
