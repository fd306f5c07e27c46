import pytest

import xlapy
from tests.support.backends import host_backend
from xlapy.ir import F32
from xlapy.passes import PassOptions


def passes_run(*disabled):
    ran = []

    def run_passes(function, options):
        for name in ("acme_tile", "fuse2"):
            function = options.run(name, lambda same, name=name: ran.append(name) or same, function)
        return function

    build = xlapy.Builder()
    module = build.module(build.negate(build.input((2,), F32)))
    xlapy.compile(module, host_backend(run_passes=run_passes), passes=PassOptions(disabled))
    return set(ran)


def test_a_backends_own_pass_can_be_switched_off():
    assert passes_run() == {"acme_tile", "fuse2"}
    assert passes_run("acme_tile") == {"fuse2"}
    assert passes_run("fuse2", "cse") == {"acme_tile"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("acme_tyle", "mean 'acme_tile'"), ("fuze", "mean 'fuse'"), ("lower", "cannot be switched")],
)
def test_any_other_name_is_refused(name, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        passes_run(name)
