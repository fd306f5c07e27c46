"""`torch.compile` with xlapy beside Inductor: inference, a training step, and compiling.

python -m benchmarks.pytorch [--models NAME ...] [--jobs inference training] [--freezing]

The models are those of `transformers`, with random weights. Both compilers' disk caches are off.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch._inductor.utils import fresh_cache

from benchmarks.reporting import describe_machine
from benchmarks.timing import Effort, time_interleaved, timed

JOBS = ("inference", "training")
#: The batch of a training step is so many times that of inference.
_TRAINING_BATCH = 4
_ENCODER = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_WHISPER = {"max_source_positions": 250, "use_cache": False, "vocab_size": 51865}


def _ids(batch: int, length: int = 128) -> torch.Tensor:
    return torch.randint(1000, (batch, length))


def _text(batch: int) -> dict[str, Any]:
    return {"input_ids": _ids(batch)}


def _images(batch: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _speech(batch: int) -> dict[str, Any]:
    return {"input_features": torch.randn(batch, 80, 500), "decoder_input_ids": _ids(batch, 32)}


#: For each: its family, its configuration, and its inputs for a batch size.
MODELS: dict[str, tuple[str, dict[str, Any], Callable[[int], dict[str, Any]]]] = {
    "MiniLM": ("bert", _ENCODER, _text),
    "GPT-2": ("gpt2", {"n_embd": 384, "n_layer": 6, "n_head": 6, "use_cache": False}, _text),
    "Llama": (
        "llama",
        {**_ENCODER, "num_attention_heads": 6, "num_key_value_heads": 2, "use_cache": False},
        _text,
    ),
    "ViT": ("vit", {**_ENCODER, "num_attention_heads": 6}, _images),
    "Whisper": ("whisper", _WHISPER, _speech),
    "ResNet-18": (
        "resnet",
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        _images,
    ),
    "MobileNetV2": ("mobilenet_v2", {}, _images),
}


def _job(model: Any, inputs: dict[str, Any], job: str, **compiler: Any) -> Callable[[], Any]:
    """A step is forward, backward and AdamW. Its result is the model's first output."""
    run = torch.compile(model, fullgraph=True, **compiler)
    if job == "inference":
        return torch.no_grad()(lambda: run(**inputs)[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        output = run(**inputs)[0]
        output.square().mean().backward()
        optimizer.step()
        return output

    return step


def measure(
    model: Any, inputs: dict[str, Any], job: str, effort: Effort, peer: dict[str, Any]
) -> list[tuple[float, float]]:
    """For xlapy and then the peer: the seconds of the first call, and of a later one."""
    torch.compiler.reset()
    model.train(job == "training")
    ours = {"backend": "xlapy", "options": {"fallback": False}}
    calls = [_job(copy.deepcopy(model), inputs, job, **each) for each in (ours, peer)]
    results, firsts = zip(*map(timed, calls))
    if job == "inference":
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    return [(first, x.median) for first, x in zip(firsts, time_interleaved(calls, effort))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--freezing", action="store_true", help="let Inductor pack its weights")
    given = parser.parse_args(arguments)
    torch._inductor.config.freezing = given.freezing
    peer, effort = {"backend": "inductor"}, Effort(given.rounds, 0.3)
    print(describe_machine())
    # What either compiler does only once in a process is left out.
    warm_up = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
    measure(warm_up, {"input": torch.randn(4, 8)}, "training", Effort(1, 0), peer)
    print("| Model | Job | xlapy | Inductor | Ratio | First call | Inductor's | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for job in given.jobs:
        ratios = []
        for name in given.models:
            family, settings, inputs = MODELS[name]
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(family, **settings)
            batch = inputs(_TRAINING_BATCH if job == "training" else 1)
            model = transformers.AutoModel.from_config(config)
            (first, later), (peer_first, peer_later) = measure(model, batch, job, effort, peer)
            ratios.append((later / peer_later, first / peer_first))
            run = f"{later * 1e3:.1f} ms | {peer_later * 1e3:.1f} ms | {ratios[-1][0]:.2f}"
            compiling = f"{first:.1f} s | {peer_first:.1f} s | {ratios[-1][1]:.2f}"
            print(f"| {name} | {job} | {run} | {compiling} |", flush=True)
        means = [statistics.geometric_mean(each) for each in zip(*ratios)]
        print(f"| Geometric mean | {job} | | | {means[0]:.2f} | | | {means[1]:.2f} |")


if __name__ == "__main__":
    with fresh_cache():
        main()
