"""Launch lists as C, on the example's driver table, whose device is the host."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve

from tests.support.bundles import STRICT, Bundle, BundleError, Held, write_files
from tests.support.cli import REPOSITORY, shell
from tests.support.cross import needs, sample
from tests.support.device_bundles import STEPPER_BUCKETS, check_stepper, stepper
from tests.support.programs import tangled_arguments, tangled_function
from xlapy.backend import AotCompilationOptions, Backend, BackendError, HostMemoryExecutor
from xlapy.codegen import DriverTable, SourceCompiler
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import F32, Builder, Location, evaluate
from xlapy.kernels import Machine
from xlapy.runtime import compile_ahead_of_time

pytestmark = pytest.mark.integration("cc")

TABLE = DriverTable(
    REPOSITORY / "xlapy/cli/templates/host_driver.c", "host_driver", libraries=["dl"]
)


class HostCompiler(SourceCompiler):
    """Its kernels are under the sanitizer too, which so checks the size of every block."""

    def render(self, routines):
        code = super().render(routines)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.c").write_bytes(code.image)
            shell("cc", "-shared", "-fPIC", "-fsanitize=address", "k.c", "-lm", cwd=folder)
            return evolve(code, image=Path(folder, "a.out").read_bytes())


def host(table=TABLE, **members):
    compiler = type("Compiler", (HostCompiler,), {"driver_table": table, **members})
    return Backend(
        name="host",
        api_version=1,
        make_compiler=lambda: compiler(Machine(vector_bytes=0, threads=1)),
        make_executor=HostMemoryExecutor,
    )


def negation(location=None):
    build = Builder("main", location)
    return build.module(build.negate(build.input([3], F32)))


def with_table(bundle, body):
    """Runs a main in which `table` is a copy of the example's, and `show()` tries the bundle."""
    (bundle.folder / "own.c").write_text(f"""
        #include <stdio.h>
        #include <string.h>
        #include "net.h"
        extern const xlapy_driver host_driver;
        static xlapy_driver table;
        static xlapy_device device = {{&table, NULL}};
        static char weights[NET_CONSTANT_MEM_SIZE];
        static void show(void) {{
          net_bundle bundle;
          net_bundle_config config = {{.weights = weights, .weights_size = sizeof weights}};
          float x[3] = {{1, 2, 3}};
          net_bundle_tensor tensor = {{x, sizeof x, 1, {{3}}}}, out = tensor;
          config.device = &device;
          int code = net_bundle_init(&bundle, &config);
          if (!code) code = net_bundle_run(&bundle, &tensor, &out);
          printf("%d %g %s\\n", code, x[2], code ? net_bundle_message(&bundle, code) : "");
          net_bundle_free(&bundle);
        }}
        {body}
    """)
    bundle.build("own.c", "own", *([] if bundle.manifest["driver"]["table"] else [TABLE.source]))
    return shell("./own", cwd=bundle.folder).out


@pytest.fixture(scope="module")
def stepping(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stepper")
    return Bundle(folder, stepper(), backend=host(), buckets=STEPPER_BUCKETS)


def test_a_model_with_state_and_control_flow(stepping):
    check_stepper(stepping)


@needs("clang", "c++")
def test_it_is_clean_when_optimised_and_its_header_suits_cpp(stepping):
    for compiler in ("cc", "clang"):
        shell(compiler, "-std=c99", "-O2", *STRICT, "-c", "net.c", cwd=stepping.folder)
    shell("c++", *STRICT, "-fsyntax-only", "-x", "c++", "net.h", cwd=stepping.folder)


@pytest.mark.parametrize("seed", sample(range(40), 2))
def test_nested_loops_and_branches(seed, tmp_path):
    function, arguments = tangled_function(seed), tangled_arguments(seed)
    with Bundle(tmp_path, function, backend=host()).open() as run:
        np.testing.assert_array_equal(run(*arguments), evaluate(function, arguments))


def test_capacities_share_the_weights_on_the_device():
    build, weights = Builder(), np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
    model = build.module(build.matmul(build.input(["n", 128], F32), build.constant(weights)))
    files = compile_ahead_of_time(model, backend=host(), buckets={"n": [2, 4, 8]})
    manifest = json.loads(files["net.manifest.json"])
    assert len(manifest["capacities"]) >= 3
    assert weights.nbytes < manifest["device_bytes"] < 1.5 * weights.nbytes


def test_donated_state_starts_as_zeros_past_the_first_megabyte(tmp_path):
    build, size = Builder(), 300_000
    model = build.module(build.add(build.input([size], F32), 1))
    with Bundle(tmp_path, model, backend=host(), donate=[0]).open() as run:
        run(Held((size,)), keep=[0])
        assert (run(Held((size,)))[0] == 2).all()


def test_a_model_with_no_kernel(tmp_path):
    build = Builder()
    with Bundle(tmp_path, build.module(build.input([0, 3], F32)), backend=host()).open() as run:
        assert run(np.zeros((0, 3), np.float32))[0].shape == (0, 3)


def test_with_no_table_the_caller_gives_one_that_is_checked(tmp_path):
    with pytest.warns(UserWarning, match="no table of driver functions.*driver_table"):
        bundle = Bundle(tmp_path, negation(), backend=host(None))
    with pytest.raises(BundleError, match=r"^DRIVER: .*the backend has none"), bundle.open():
        pass
    main = """int main(void) {
      table = host_driver, show();
      table.version = 2, show();
      table = host_driver, table.wait = NULL, show();
      table = host_driver, table.begin_recording = table.wait, show();
      table = host_driver, device.name = "other", show();
    }"""
    errors = bundle.manifest["errors"]
    assert with_table(bundle, main).splitlines() == [
        "0 -3 ",
        f"{errors['DRIVER']} 3 the driver table: this bundle needs version 1",
        *[f"{errors['DRIVER']} 3 the driver table: it lacks a function"] * 2,
        f"{errors['DEVICE']} 3 opening the device: there is only the default device",
    ]


def test_a_location_stays_text_in_the_error_of_its_kernel(tmp_path):
    name = 'a"*/\n#error injected\n/*??/\\\u00e9$name%s%n'
    bundle = Bundle(tmp_path, negation(Location(name + "\u4e16" * 5000)), backend=host())
    main = """
      static int refuse(void *message, void *module, const xlapy_launch *launch) {
        (void)module, (void)launch, strcpy(message, "refused");
        return XLAPY_DRIVER_FAILED;
      }
      int main(void) { table = host_driver, table.launch = refuse, show(); }
    """
    printed = with_table(bundle, main)
    assert re.search(rf"(?s)kernel k0_\w+ \(from .*{re.escape(name)}.*: refused", printed)


def test_an_image_arrives_whole_and_keeps_within_the_limits_of_c99(tmp_path):
    awkward = b'??/"\\\n\n\0001\r*/$x' + bytes(range(256)) + b"\xff" * 5000
    image = awkward + np.random.default_rng(0).bytes(400_000 - len(awkward))

    def render(self, routines):
        return evolve(SourceCompiler.render(self, routines), image=image, options='-D"x"??!')

    bundle = Bundle(tmp_path, negation(), backend=host(render=render))
    assert max(map(len, bundle.files["net.c"].splitlines())) < 4095
    main = """
      static int dump(void *message, const xlapy_code *code, void **module) {
        FILE *file = fopen("image", "wb");
        (void)module, fwrite(code->image, 1, code->size + 1, file), fclose(file);
        strcpy(message, code->options);
        return XLAPY_DRIVER_FAILED;
      }
      int main(void) { table = host_driver, table.load = dump, show(); }
    """
    code = bundle.manifest["errors"]["BUILD"]
    assert with_table(bundle, main) == f'{code} 3 building the kernels: -D"x"??!\n'
    assert (tmp_path / "image").read_bytes() == image + b"\0"


def test_two_bundles_share_a_program_and_a_table(tmp_path):
    for name in ("net", "xlapy"):
        options = AotCompilationOptions(entry_point=name, embed_weights=True)
        write_files(tmp_path, compile_ahead_of_time(negation(), options, host()))
    sources = "main.c", "net.c", "xlapy.c", "host_driver.c"
    shell("cc", "-std=c99", *STRICT, "-include", "net.h", "-fsyntax-only", "main.c", cwd=tmp_path)
    shell("cc", *sources, "-ldl", "-fsanitize=address", cwd=tmp_path)
    assert shell("./a.out", cwd=tmp_path).out == "XLAPY_OUTPUT_0: -0 -0 -0\n"


@pytest.mark.parametrize(
    ("options", "table", "error", "text"),
    [
        ({"triple": "aarch64-linux-gnu"}, TABLE, UnsupportedError, "only for a CPU's bundle"),
        ({"threads": 2}, TABLE, UnsupportedError, "only for a CPU's bundle"),
        ({"entry_point": "host_driver"}, TABLE, XlapyError, "taken by its file host_driver.c"),
        ({"entry_point": "XLAPY_DRIVER"}, TABLE, XlapyError, "taken by its file xlapy_driver.h"),
        ({"entry_point": "a b"}, TABLE, XlapyError, "not a C identifier"),
        ({}, DriverTable("absent.c", "absent"), BackendError, "cannot read the driver table"),
    ],
)
def test_what_cannot_be_made_is_refused(options, table, error, text):
    with pytest.raises(error, match=text):
        compile_ahead_of_time(negation(), AotCompilationOptions(**options), host(table))
