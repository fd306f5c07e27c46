"""Whole models: beside ONNX Runtime and OpenVINO on one ONNX file, and distilgpt2 beside XLA."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import onnx
from attrs import evolve, frozen

import xlapy
from benchmarks import exports, vision_models
from benchmarks.contest import OURS, TOLERANCE
from benchmarks.engines import on_onnx_runtime, on_openvino, on_xlapy
from benchmarks.timing import Call
from benchmarks.workloads import aligned
from examples import distilgpt2
from xlapy.codegen import usable_cores
from xlapy.ir import Array
from xlapy.quantize import quantize

_PROMPT_TOKENS, _DECODER_TOKENS = 64, 32
#: Each engine runs its own quantizer's model, so the two differ by their quantization noise.
_INT8_TOLERANCE = 0.25
#: For 8 and 11 bits of significand, after a dozen layers.
_BF16_TOLERANCE, _F16_TOLERANCE = 0.1, 0.01


@frozen
class ModelRow:
    size: str
    entrants: Mapping[str, Callable[[], Call]]
    #: What the roofline is worked out from, if there is one file.
    source: tuple[Path, list[Array]] | None = None
    tolerance: float = TOLERANCE
    #: What errors are measured against, if not the first peer.
    reference: Callable[[], Call] | None = None


#: From the offset to its sizes, the backend, and a folder for files.
Recipe = Callable[[int, str, Path], ModelRow]


@cache
def _saved(build: Callable[[], onnx.ModelProto], folder: Path) -> Path:
    path = folder / f"{build.__name__}.onnx"
    onnx.save(build(), path)
    return path


def _beside_peers(path: Path, inputs: list[Array], backend: str) -> ModelRow:
    path.read_bytes()  # Or the first engine alone would wait for the disk.
    entrants = {
        OURS: partial(on_xlapy, path, inputs, backend),
        "ONNX Runtime": partial(on_onnx_runtime, path, inputs, usable_cores()),
        "OpenVINO": partial(on_openvino, path, inputs, usable_cores()),
    }
    return ModelRow("x".join(map(str, inputs[0].shape)), entrants, (path, inputs))


def _only_onnx_runtime(row: ModelRow, tolerance: float) -> ModelRow:
    entrants = {name: row.entrants[name] for name in (OURS, "ONNX Runtime")}
    return ModelRow(row.size, entrants, tolerance=tolerance)


def _in_bf16(recipe: Recipe, offset: int, backend: str, folder: Path) -> ModelRow:
    row = recipe(offset, backend, folder)
    entrants = {name: partial(row.entrants[name], precision="bf16") for name in (OURS, "OpenVINO")}
    return ModelRow(row.size, entrants, None, _BF16_TOLERANCE, row.entrants["ONNX Runtime"])


def _tokens(batch: int, length: int) -> Array:
    return np.random.default_rng(0).integers(1000, 30000, (batch, length))


def _minilm(
    batch: int, offset: int, backend: str, folder: Path, file: Callable[[], Path] = exports.minilm
) -> ModelRow:
    tokens = _tokens(batch + offset, 128 + offset)
    return _beside_peers(file(), [tokens, np.ones_like(tokens), 0 * tokens], backend)


def _narrow_minilm(
    file: Callable[[], Path], tolerance: float, offset: int, backend: str, folder: Path
) -> ModelRow:
    return _only_onnx_runtime(_minilm(1, offset, backend, folder, file), tolerance)


def _whisper(offset: int, backend: str, folder: Path) -> ModelRow:
    """The encoder takes 3,000 frames and no other number, so only the decoder's length is odd."""
    frames = aligned(np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32))
    inputs = [frames, _tokens(1, _DECODER_TOKENS + offset)]
    return _beside_peers(exports.exported("whisper_tiny"), inputs, backend)


def _t5(offset: int, backend: str, folder: Path) -> ModelRow:
    tokens = _tokens(1 + offset, 128 + offset)
    inputs = [tokens, np.ones_like(tokens), _tokens(len(tokens), _DECODER_TOKENS + offset)]
    return _beside_peers(exports.exported("t5_small"), inputs, backend)


def _dinov2(offset: int, backend: str, folder: Path) -> ModelRow:
    return _beside_peers(exports.exported("dinov2_small"), [images(2 + offset)], backend)


def images(batch: int) -> Array:
    return aligned(np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32))


def _vision(
    build: Callable[[], onnx.ModelProto], batch: int, offset: int, backend: str, folder: Path
) -> ModelRow:
    return _beside_peers(_saved(build, folder), [images(batch + offset)], backend)


@cache
def _quantized_resnets(folder: Path) -> tuple[xlapy.Model, Path]:
    """Ours and ONNX Runtime's, both with per-channel weights, from the same samples."""
    from onnxruntime import quantization as theirs

    source, samples = _saved(vision_models.resnet50, folder), images(2)
    folded, target = folder / "folded.onnx", folder / "int8.onnx"
    feed = iter([{"image": samples}])
    theirs.quant_pre_process(source, folded, skip_symbolic_shape=True)
    reader = SimpleNamespace(get_next=lambda: next(feed, None))
    theirs.quantize_static(
        folded, target, reader, per_channel=True, activation_type=theirs.QuantType.QUInt8
    )
    return quantize(xlapy.load(source), {"image": samples}).model, target


def _resnet_int8(batch: int, offset: int, backend: str, folder: Path) -> ModelRow:
    (ours, theirs), inputs = _quantized_resnets(folder), [images(batch + offset)]
    row = _only_onnx_runtime(_beside_peers(theirs, inputs, backend), _INT8_TOLERANCE)
    return evolve(row, entrants={**row.entrants, OURS: partial(on_xlapy, ours, inputs, backend)})


def _distilgpt2(per_token: bool, offset: int, backend: str, folder: Path) -> ModelRow:
    config, weights, _ = distilgpt2.load(distilgpt2.MODEL)
    prompt = np.random.default_rng(0).integers(0, 50000, _PROMPT_TOKENS + offset)
    first = distilgpt2.initial_state(config, prompt, 32)

    def prepare(engine: Callable[[], Callable[..., tuple[jax.Array, ...]]]) -> Call:
        advance = engine()
        state = advance(*first)
        if not per_token:
            return lambda: [np.asarray(advance(*first)[0])]
        token, position, *cache = state
        held = [np.array(token), np.array(position), *cache]

        def next_token() -> list[Array]:
            # Always the same position, with the cache handed on as generation would hand it.
            following, _, *held[2:] = advance(*held)
            return [np.asarray(following)]

        next_token()
        return next_token

    entrants = {
        OURS: partial(prepare, partial(distilgpt2.on_xlapy, config, weights, first, backend)),
        "XLA": partial(prepare, partial(distilgpt2.on_jax, config, weights, first)),
    }
    return ModelRow("1" if per_token else str(len(prompt)), entrants)


_F32: dict[str, Recipe] = {
    "minilm_1": partial(_minilm, 1),
    "minilm_16": partial(_minilm, 16),
    "resnet50_1": partial(_vision, vision_models.resnet50, 1),
    "resnet50_8": partial(_vision, vision_models.resnet50, 8),
    "mobilenet_v2": partial(_vision, vision_models.mobilenet_v2, 1),
    "whisper_tiny": _whisper,
    "t5_small": _t5,
    "dinov2_small": _dinov2,
}
#: Each group has a table and geometric means of its own.
MODEL_GROUPS: dict[str, dict[str, Recipe]] = {
    "f32": _F32,
    "bf16": {f"{name}_bf16": partial(_in_bf16, recipe) for name, recipe in _F32.items()},
    "narrow": {
        "minilm_f16": partial(
            _narrow_minilm, partial(exports.exported, "minilm_f16"), _F16_TOLERANCE
        ),
        "minilm_int8": partial(
            _narrow_minilm, partial(exports.minilm, "model_quantized.onnx"), _INT8_TOLERANCE
        ),
        "resnet50_int8_1": partial(_resnet_int8, 1),
        "resnet50_int8_8": partial(_resnet_int8, 8),
    },
    "distilgpt2": {
        "distilgpt2_prompt": partial(_distilgpt2, False),
        "distilgpt2_token": partial(_distilgpt2, True),
    },
}
MODELS = {name: recipe for group in MODEL_GROUPS.values() for name, recipe in group.items()}
