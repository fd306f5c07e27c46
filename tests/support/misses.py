"""Lists of the cases of a public suite that are known to miss."""

from pathlib import Path


def read_misses(test_file, name):
    """From the file beside a test, which has a name on each line, and comments after `#`."""
    lines = Path(test_file).with_name(name).read_text("utf-8").splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def assert_only_known_misses(misses, known):
    """`misses` gives a reason for each name. The run must include every case in `known`."""
    new = {name: why for name, why in misses.items() if name not in known}
    assert not new, f"new misses: {new}"
    mended = sorted(known - misses.keys())
    assert not mended, f"these no longer miss, so take them off the list: {mended}"
