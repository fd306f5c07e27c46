"""Each name and flag that release 0.1 offered is still there, unless the changelog names it."""

import json
import re
from operator import attrgetter

import pytest

import xlapy
from tests.support.cli import REPOSITORY
from tests.support.names import command_flags, look_up, parameters, takes_old_calls
from tests.support.released import FILES, RELEASE, ROWS
from xlapy.quantize import quantize
from xlapy.runtime.diff import diff

RELEASED = json.loads((RELEASE / "names.json").read_text())
CHANGELOG = "".join(page.read_text("utf-8") for page in REPOSITORY.glob("CHANGELOG.md"))
#: These import TensorFlow or Ray.
HEAVY_MODULES = ("xlapy.importers.tensorflow:", "xlapy.serving.cluster:")

#: What the manual shows of objects that users are handed, and whose classes it does not name.
ATTRIBUTES = {
    "stages": "graph optimized lowered plan partitions missing_ops",
    "partition": "graph function program executable",
    "report": "placements fallbacks host_steps transfers transfer_bytes compile_seconds "
    "peak_device_bytes counters loaded_from rejections to_json",
    "placement": "backend ops nodes",
    "found": "verdict node reproducer culprit",
    "run": "model signature.inputs signature.output_names buckets device.close",
    "result": "model profile report.outputs",
}


def in_changelog(name):
    spans = re.findall(r"`([^`]+)`", CHANGELOG)
    return any(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", span) for span in spans)


def breakages(names):
    """A member of something that has gone is not listed again."""
    gone = ()
    for path, old in names.items():
        if path.startswith(gone):
            continue
        try:
            value = look_up(path)
        except (ImportError, AttributeError):
            gone += (f"{path}.",)
            yield path, "is gone"
            continue
        if old is not None and not takes_old_calls(old, new := parameters(value)):
            yield path, f"took {old}, and takes {new}"


@pytest.mark.parametrize("heavy", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_python_names_and_their_parameters(heavy):
    names = RELEASED["names"].items()
    broken = dict(breakages({x: old for x, old in names if x.startswith(HEAVY_MODULES) == heavy}))
    unannounced = {
        path: how for path, how in broken.items() if not in_changelog(path.partition(":")[2])
    }
    assert unannounced == {}


def test_commands_and_flags():
    today = command_flags()
    assert RELEASED["flags"].keys() <= today.keys()
    gone = [
        (name, x) for name, old in RELEASED["flags"].items() for x in old if x not in today[name]
    ]
    assert [(name, flag) for name, flag in gone if not in_changelog(flag)] == []


def test_attributes_of_results():

    model = xlapy.load(FILES / "dense.mlir")
    run = xlapy.compile(model)
    objects = {
        "stages": run.stages(),
        "partition": run.stages().partitions[0],
        "report": run.report,
        "placement": run.report.placements[0],
        "found": diff(model, "reference", [ROWS[:3]]),
        "run": run,
        "result": quantize(model, {"x": ROWS}),
    }
    for owner, names in ATTRIBUTES.items():
        for name in names.split():
            if not in_changelog(f"{owner}.{name}"):
                attrgetter(name)(objects[owner])


@pytest.mark.parametrize(
    ("old", "new", "is_fine"),
    [
        ("a b=", "a= b= c= *d=", True),
        ("a *b=", "a b=", True),
        ("a b", "b a", False),
        ("a b=", "a b", False),
        ("a b=", "a *b=", False),
        ("a", "a *b", False),
        ("a *b=", "a", False),
    ],
)
def test_the_check_of_parameters(old, new, is_fine):
    assert takes_old_calls(old.split(), new.split()) == is_fine


def test_the_check_sees_each_kind_of_breakage():
    names = {"xlapy:Gone": None, "xlapy:Gone.x": None, "xlapy:Builder.y": None, "xlapy:parse": []}
    names |= {"xlapy.gone:z": None, "xlapy:Builder.location": None, "xlapy:load": ["file"]}
    assert [path for path, _ in breakages(names)] == [
        "xlapy:Gone",
        "xlapy:Builder.y",
        "xlapy:parse",
        "xlapy.gone:z",
        "xlapy:load",
    ]
