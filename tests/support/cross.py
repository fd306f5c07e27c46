"""Cross targets, and the tools that their tests need."""

import os
import random
import shutil

import pytest

from xlapy.backend import AotCompilationOptions

FULL = os.environ.get("XLAPY_FULL") == "1"

TARGETS = {
    "x86_64": AotCompilationOptions("x86_64-unknown-linux-gnu"),
    "aarch64": AotCompilationOptions("aarch64-unknown-linux-gnu"),
    "armv7": AotCompilationOptions("armv7-unknown-linux-gnueabihf"),
    "cortex_m4": AotCompilationOptions("thumbv7em-none-eabihf", "cortex-m4"),
    "riscv64": AotCompilationOptions("riscv64-unknown-linux-gnu"),
    "riscv64_v": AotCompilationOptions("riscv64-unknown-linux-gnu", features="+v"),
}
LINKER = shutil.which("ld.lld-19") or "ld.lld"

#: A test that runs these programs is an integration test.
needs = pytest.mark.integration
needs_qemu = needs("qemu-aarch64", LINKER)
DSP_MODES = ["dsp:mode=functional", pytest.param("dsp:mode=qemu", marks=needs_qemu)]


def backend_for(name):
    options = TARGETS[name]
    return f"cpu:target={options.triple},cpu={options.cpu},features={options.features}"


def sample(items, count, seed=0):
    """All of them with XLAPY_FULL=1."""
    items = list(items)
    return items if FULL else random.Random(seed).sample(items, count)
