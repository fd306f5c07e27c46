"""Models that are published for PyTorch alone, as ONNX files: `python -m benchmarks.exports NAME`.

Each is exported once, by a process of its own, into the user's cache folder.
"""

from __future__ import annotations

import io
import itertools
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

from xlapy.files import write_atomically

FOLDER = user_cache_path("xlapy-benchmarks")
MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: The names of a tensor's open dimensions, by axis.
Axes = Mapping[int, str]
_TOKENS = {0: "batch_size", 1: "sequence_length"}
_DECODER_TOKENS = {0: "batch_size", 1: "decoder_sequence_length"}


def minilm(file: str = "model.onnx") -> Path:
    return Path(hf_hub_download(MINILM, f"onnx/{file}"))


def exported(name: str) -> Path:
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.exports", name], check=True)
    return path


def _pretrained(kind: str, name: str) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype="float32").eval()


def _trace(
    model: Any,
    forward: Callable[..., Any],
    inputs: Mapping[str, tuple[Any, Axes]],
    outputs: Mapping[str, Axes],
) -> bytes:
    """`inputs` holds an example of each. TorchScript's exporter is much the quicker one."""
    import torch

    wrapper, file = torch.nn.Module(), io.BytesIO()
    wrapper.model, wrapper.forward = model, forward
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            wrapper.eval(),
            tuple(example for example, _ in inputs.values()),
            file,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | dict(outputs),
            opset_version=18,
            dynamo=False,
        )
    return file.getvalue()


def _smollm2() -> bytes:
    """With its key-value cache, and the names that Optimum gives."""
    import torch
    from transformers import DynamicCache

    model = _pretrained("AutoModelForCausalLM", SMOLLM2)
    config, batch, past, new = model.config, 2, 5, 4

    def forward(ids: Any, mask: Any, positions: Any, *state: Any) -> tuple[Any, ...]:
        cache = DynamicCache(config=config)
        for layer, keys, values in zip(cache.layers, state[::2], state[1::2]):
            # `update` would put a concatenation with an empty tensor in the graph.
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = model(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    ones = torch.ones(batch, past + new, dtype=torch.int64)
    inputs = {
        "input_ids": (ones[:, past:], _TOKENS),
        "attention_mask": (ones, {0: "batch_size", 1: "total_sequence_length"}),
        "position_ids": (ones.cumsum(1)[:, past:] - 1, _TOKENS),
    }
    outputs = {"logits": _TOKENS}
    for layer in range(config.num_hidden_layers):
        for part in (f"{layer}.key", f"{layer}.value"):
            held = torch.zeros(batch, config.num_key_value_heads, past, config.head_dim)
            inputs[f"past_key_values.{part}"] = held, {0: "batch_size", 2: "past_sequence_length"}
            outputs[f"present.{part}"] = {0: "batch_size", 2: "total_sequence_length"}
    return _trace(model, forward, inputs, outputs)


def _encoder_and_decoder(model: Any, encoder_inputs: Mapping[str, tuple[Any, Axes]]) -> bytes:
    import torch

    inputs = {
        **encoder_inputs,
        "decoder_input_ids": (torch.ones(2, 4, dtype=torch.int64), _DECODER_TOKENS),
    }

    def forward(*arrays: Any) -> Any:
        # Given no mask, Whisper looks for packed sequences, with an op that has no export.
        others = {"decoder_attention_mask": torch.ones_like(arrays[-1]), "use_cache": False}
        return model(**dict(zip(inputs, arrays)), **others).logits

    return _trace(model, forward, inputs, {"logits": _DECODER_TOKENS})


def _whisper_tiny() -> bytes:
    """Its encoder takes 3,000 frames and no other number."""
    import torch

    model = _pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")
    frames = torch.zeros(2, 80, 3000), {0: "batch_size"}
    return _encoder_and_decoder(model, {"input_features": frames})


def _t5_small() -> bytes:
    import torch

    model = _pretrained("T5ForConditionalGeneration", "google-t5/t5-small")
    names = "input_ids", "attention_mask"
    inputs = {name: (torch.ones(2, 7, dtype=torch.int64), _TOKENS) for name in names}
    return _encoder_and_decoder(model, inputs)


def _dinov2_small() -> bytes:
    import torch

    model = _pretrained("AutoModel", "facebook/dinov2-small")
    pixels = torch.zeros(2, 3, 224, 224), {0: "batch_size", 2: "height", 3: "width"}
    return _trace(
        model,
        lambda pixel_values: model(pixel_values).last_hidden_state,
        {"pixel_values": pixels},
        {"last_hidden_state": _TOKENS},
    )


def _minilm_f16() -> bytes:
    """Its inputs and results keep their types, as in the f16 files that are published."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(minilm()), keep_io_types=True))
    model.topological_sort()  # The converter leaves its casts at the end.
    return model.model.SerializeToString()


def _detector() -> bytes:
    """Shaped like a small YOLO, with random weights: 8,400 boxes of 80 classes, and NMS."""
    import numpy as np
    import onnx

    random, weights, lines = np.random.default_rng(0), {}, []
    for at, (taken, made) in enumerate(itertools.pairwise((3, 16, 32, 64, 128, 256))):
        weights[f"w{at}"] = random.normal(0, (2 / 9 / taken) ** 0.5, (made, taken, 3, 3))
        lines.append(f"c{at} = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x{at}, w{at})")
        lines.append(f"x{at + 1} = Relu(c{at})")
        if at >= 2:
            weights[f"v{at}"] = random.normal(0, made**-0.5, (84, made, 1, 1))
            lines.append(f"h{at} = Conv(x{at + 1}, v{at}) f{at} = Reshape(h{at}, flat)")
    text = f"""<ir_version: 10, opset_import: ["": 21]>
    detector (float[1, 3, 640, 640] x0) => (float[N, 4] found)
    <int64[3] flat = {{1, 84, -1}}, int64[2] parts = {{4, 80}}, int64 most = {{100}},
     int64 last = {{2}}, float overlap = {{0.45}}, float least = {{0.97}}> {{
        {" ".join(lines)}
        heads = Concat<axis=2>(f2, f3, f4) unit = Sigmoid(heads)
        edges, scores = Split<axis=1>(unit, parts) boxes = Transpose<perm=[0, 2, 1]>(edges)
        kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
        which = Gather<axis=1>(kept, last) rows = Squeeze(boxes) found = Gather(rows, which)
    }}"""
    model = onnx.parser.parse_model(text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    return model.SerializeToString()


EXPORTS: dict[str, Callable[[], bytes]] = {
    "smollm2": _smollm2,
    "whisper_tiny": _whisper_tiny,
    "t5_small": _t5_small,
    "dinov2_small": _dinov2_small,
    "minilm_f16": _minilm_f16,
    "detector": _detector,
}

if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for each in sys.argv[1:] or EXPORTS:
        write_atomically(FOLDER / f"{each}.onnx", EXPORTS[each]())
        print(FOLDER / f"{each}.onnx", flush=True)
