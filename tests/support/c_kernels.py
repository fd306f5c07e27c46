"""Runs rendered C on this machine, with every warning an error and undefined behaviour reported."""

import pytest
from attrs import evolve

import xlapy
from examples import c_backend
from tests.support.cross import FULL
from xlapy.backend import DeviceCode, DriverExecutor, KernelLaunch
from xlapy.codegen import Dialect, SourceCompiler, render_c

STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror"
#: Some warnings come only from the optimiser. The sanitizer prints what it finds.
CHECKED = f"{STRICT} -O{2 if FULL else 1} -pthread -fsanitize=undefined,float-cast-overflow"

_TEAM = """
#include <pthread.h>
struct job { void *const *operands; int64_t task; int thread; pthread_barrier_t *barrier; };
static inline void team(void *(*work)(void *), void *const *operands, int64_t task, int threads) {
  pthread_t ids[256];
  struct job jobs[256];
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, NULL, threads);
  for (int n = 0; n < threads; ++n) {
    jobs[n] = (struct job){operands, task, n, &barrier};
    pthread_create(&ids[n], NULL, work, &jobs[n]);
  }
  for (int n = 0; n < threads; ++n) pthread_join(ids[n], NULL);
  pthread_barrier_destroy(&barrier);
}
"""
#: A block of a grid is a team of POSIX threads.
THREADS = Dialect(
    prelude=f"#define _POSIX_C_SOURCE 200112L\n{Dialect().prelude}{_TEAM}",
    kernel="""\
static void *{name}_thread(void *given) {
  struct job *job = given;
  (void)job;
{body}
  return NULL;
}
void {name}(void *const *operands, int64_t task) { team({name}_thread, operands, task, {threads}); }
""",
    operand="job->operands[{number}]",
    task="job->task",
    thread="job->thread",
    barrier="pthread_barrier_wait(job->barrier)",
    local="static {type} {name}[{size}]",
)


@pytest.fixture
def no_undefined_behaviour(capfd):
    yield
    assert "runtime error" not in (printed := capfd.readouterr().err), printed


def backend_for(machine, dialect, options=CHECKED):
    return xlapy.Backend(
        name="c",
        api_version=1,
        make_compiler=lambda: SourceCompiler(machine, dialect, options),
        make_executor=lambda: DriverExecutor(c_backend.HostDriver()),
    )


def run_routine(routine, arrays, dialect, options=CHECKED):
    """As `interpret_routine` does."""
    driver, source = c_backend.HostDriver(), render_c({"kernel": routine}, dialect)
    module = driver.load(DeviceCode(source.encode(), ["kernel"], options))
    launch = KernelLaunch("kernel", "", routine.tasks, routine.threads, ())
    driver.launch(None, module, launch, [(arrays[n], 0) for n in routine.used_operands()])


def with_team_unit(dialect, unit):
    """A dialect on `THREADS` that simulates a matrix unit, by passing fragments through memory."""
    lhs, rhs, total = (dialect.types[x] for x in (unit.lhs, unit.rhs, unit.total))
    layouts = {"lhs": unit.lhs_layout, "rhs": unit.rhs_layout, "sum": unit.total_layout}
    lanes, braces = [x.lane_count for x in layouts.values()], str.maketrans("[]", "{}")
    tables = "".join(
        f"static const int {name}_at[2][{unit.threads}][{layout.lane_count}] = "
        f"{str(layout.places.tolist()).translate(braces)};\n"
        for name, layout in layouts.items()
    )
    function = f"""
static inline void mma(struct job *job, {total} *out, {lhs} *lhs, {rhs} *rhs, {total} *sum) {{
  static {total} a[256][{unit.rows}][{unit.depth}], b[256][{unit.columns}][{unit.depth}];
  int group = job->thread / {unit.threads}, t = job->thread % {unit.threads};
  for (int n = 0; n < {lanes[0]}; ++n) a[group][lhs_at[0][t][n]][lhs_at[1][t][n]] = lhs[n];
  for (int n = 0; n < {lanes[1]}; ++n) b[group][rhs_at[0][t][n]][rhs_at[1][t][n]] = rhs[n];
  pthread_barrier_wait(job->barrier);
  for (int n = 0; n < {lanes[2]}; ++n) {{
    out[n] = sum[n];
    for (int k = 0; k < {unit.depth}; ++k)
      out[n] += a[group][sum_at[0][t][n]][k] * b[group][sum_at[1][t][n]][k];
  }}
  pthread_barrier_wait(job->barrier);
}}
"""
    spelling = {unit: "mma(job, {result}, {0}, {1}, {2})"}
    return evolve(dialect, prelude=dialect.prelude + tables + function, matrix_units=spelling)
