import importlib.util
import io

import jax
import numpy as np
import pytest
from jax import export

from tests.support.texts import main_of, sample, specialize_for
from xlapy import XlapyError
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import load, parse
from xlapy.ir import evaluate

X = np.float32([1, 2, 3])


@pytest.fixture(scope="module")
def artifact():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("n"), np.float32)
    return export.export(jax.jit(lambda x: x * x.shape[0]))(spec).mlir_module_serialized


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_loads_whatever_its_name_and_line_ends(tmp_path, encoding):
    path = tmp_path / "my model é.txt"
    path.write_text("// é\n" + sample("static"), encoding, newline="\r\n")
    assert load(path).specialize().main == main_of(sample("static"))


def test_text_in_another_encoding_is_refused_with_its_line():
    with pytest.raises(XlapyError, match=r"^m\.mlir:2: this is not UTF-8"):
        parse(b"\xef\xbb\xbf//\r\n\xe9" + sample("static").encode(), "m.mlir")
    with pytest.raises(XlapyError, match=r"^m\.mlir:1:1: this is neither UTF-8"):
        parse(sample("static").encode("utf-16"), "m.mlir")


def test_a_portable_artifact(tmp_path, artifact):
    (tmp_path / "m.mlirbc").write_bytes(artifact)
    model = load(tmp_path / "m.mlirbc")
    assert model.signature.inputs[0].name == "x"
    assert evaluate(specialize_for(model, X), [X])[0].tolist() == [3, 6, 9]


def test_plain_bytecode():
    lowered, data = jax.jit(jax.lax.erf).lower(X), io.BytesIO()
    lowered.compiler_ir().operation.write_bytecode(data)
    assert parse(data.getvalue()).specialize().main == main_of(lowered.as_text())


def test_corrupt_bytecode_is_an_error(artifact):
    for damaged in (artifact[:4], artifact[:-40], artifact[:40] + b"\xff" * 60 + artifact[100:]):
        with pytest.raises(XlapyError, match=r"^m\.mlirbc: the bytecode is corrupt"):
            parse(damaged, "m.mlirbc")


def test_bytecode_without_jax_gives_the_install_command(artifact, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"pip install 'xlapy\[jax\]'"):
        parse(artifact)


def test_unreadable_files_are_named(tmp_path):
    with pytest.raises(XlapyError, match=r"cannot read .*absent\.mlir: No such file"):
        load(tmp_path / "absent.mlir")
    with pytest.raises(UnsupportedError, match="is a folder"):
        load(tmp_path)
    (tmp_path / "noise.mlir").write_bytes(b"ab\nc\x89PNG\0")
    with pytest.raises(XlapyError, match=r"noise\.mlir:1:1: this is neither UTF-8 text nor"):
        load(tmp_path / "noise.mlir")
