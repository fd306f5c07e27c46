"""How often a quantized language model picks the token that the float model picks.

    python -m benchmarks.agreement [t5_small] [smollm2]

The float model continues each prompt greedily. Every model is then given those tokens, and is asked
for the next one at each place. No quantizer sees the prompts. The peer is ONNX Runtime's dynamic
quantizer. Each of xlapy's models is saved and loaded again first.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import transformers
from onnxruntime.quantization import quantize_dynamic

import xlapy
from benchmarks.exports import SMOLLM2, exported
from xlapy.ir import Array
from xlapy.quantize import quantize

SENTENCES = (
    "The ferry leaves at seven, so we should buy our tickets tonight and pack before dinner.",
    "My neighbour repairs old radios in a shed that smells of solder and damp wood.",
    "After three dry summers, the farmers asked the council to build a second reservoir.",
    "She read the contract twice, but could not find the clause about late payments.",
    "If the bridge stays closed, the children will have to take a longer road to school.",
    "The museum lent four of its paintings to a small gallery in the north of the country.",
    "Nobody expected the youngest player on the team to score in the last minute.",
    "Doctors say that a short walk after each meal helps to lower the level of blood sugar.",
    "He forgot his umbrella on the train, and arrived at the interview wet and late.",
    "The new law requires every shop to accept cash, even for very small purchases.",
    "We heard the storm long before we saw the first clouds over the mountains.",
    "A baker in our street gives away whatever bread is left at the end of the day.",
    "The engineers found that a loose cable had caused the failure of both pumps.",
    "Although the book is long, most readers finish it within a week.",
    "Prices rose faster than wages last year, and many families had to use their savings.",
    "Please switch off the lights and lock the back door when you leave the office.",
)
CHOICES: Mapping[str, Mapping[str, Any]] = {
    "--dynamic": {"dynamic": True},
    "--weights int8": {"weights": "int8"},
    "--weights int4": {"weights": "int4"},
    "--weights int4 --dynamic": {"weights": "int4", "dynamic": True},
}
_NEW_TOKENS = 32

#: A model's inputs by name, and the places of its scores that count.
Task = tuple[dict[str, Array], Array]


def t5_small() -> Task:
    name, languages = "google-t5/t5-small", ("German", "French")
    prompts = [f"translate English to {languages[at % 2]}: {x}" for at, x in enumerate(SENTENCES)]
    given = transformers.AutoTokenizer.from_pretrained(name)(
        prompts, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    ids = model.generate(**given, max_new_tokens=_NEW_TOKENS, do_sample=False).numpy()
    inputs = {name: given[name].numpy() for name in ("input_ids", "attention_mask")}
    return inputs | {"decoder_input_ids": ids[:, :-1]}, ids[:, 1:] != model.config.pad_token_id


def smollm2() -> Task:
    tokenizer, length = transformers.AutoTokenizer.from_pretrained(SMOLLM2), 8
    prompts = tokenizer(SENTENCES[:12], max_length=length, truncation=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    whole = model.generate(**prompts, max_new_tokens=_NEW_TOKENS, do_sample=False).numpy()
    ids, config = whole[:, :-1], model.config
    positions = np.ones_like(ids).cumsum(1) - 1
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
    empty = np.zeros((len(ids), config.num_key_value_heads, 0, config.head_dim), np.float32)
    for layer in range(config.num_hidden_layers):
        inputs |= {f"past_key_values.{layer}.{part}": empty for part in ("key", "value")}
    return inputs, (positions >= length - 1) & (ids != config.eos_token_id)


TASKS: Mapping[str, Callable[[], Task]] = {"t5_small": t5_small, "smollm2": smollm2}


def by_onnx_runtime(path: Path, inputs: Mapping[str, Array]) -> Array:
    return onnxruntime.InferenceSession(path).run(["logits"], inputs)[0].argmax(-1)


def picks(
    source: Path, inputs: Mapping[str, Array], folder: Path, only: list[str] | None
) -> Iterator[tuple[str, Path, float, Array]]:
    """Each quantizer's name, its file, the seconds that it took, and its model's tokens."""
    for name, options in CHOICES.items():
        if only is None or name in only:
            path, start = folder / "model.xgraph", time.process_time()
            quantize(xlapy.load(source), **options).save(path)
            seconds, run = time.process_time() - start, xlapy.compile(xlapy.load(path))
            yield name, path, seconds, np.asarray(run(**inputs)[0]).argmax(-1)
    if only is None or "peer" in only:
        path, start = folder / "model.onnx", time.process_time()
        quantize_dynamic(source, path)
        yield "ONNX Runtime", path, time.process_time() - start, by_onnx_runtime(path, inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--only", action="append", choices=[*CHOICES, "peer"], help="May repeat.")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Model | Quantizer | Size | CPU seconds | Top-1 agreement |\n|---|---|--:|--:|--:|")
    for model in arguments.models:
        source, (inputs, counted) = exported(model), TASKS[model]()
        expected = by_onnx_runtime(source, inputs)[counted]
        with tempfile.TemporaryDirectory() as folder:
            for name, path, seconds, tokens in picks(source, inputs, Path(folder), arguments.only):
                size = path.stat().st_size / source.stat().st_size
                share = f"{np.mean(tokens[counted] == expected):.1%} of {expected.size}"
                print(f"| {model} | {name} | {size:.1%} | {seconds:.0f} | {share} |", flush=True)


if __name__ == "__main__":
    main()
