"""Models whose lengths vary, beside ONNX Runtime: `python -m benchmarks.lengths [ROW ...]`."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import attrs
import click
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import exports
from benchmarks.contest import TOLERANCE, relative_error
from benchmarks.jobs import Engine, Inputs, Outcome, call_each, generate, in_new_process
from xlapy.codegen import usable_cores

_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_PROMPT = "The history of the compiler begins in the early 1950s, when"
#: Sentences are drawn from these, so no phonemizer is needed.
_WORDS = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks ˌoʊvɚ lˈeɪzi dˈɑːɡ ænd wˈɔːtɚ mˈɔːɹnɪŋ ɪz ʌv kəmpˈaɪlɚ "  # noqa: RUF001
    "ɹˈʌnz ˈɛvɹi lˈɛŋθ tə spˈiːk wɪð nˈʌmbɚz"  # noqa: RUF001
)
#: A waveform passes through dozens of convolutions, and its peak is far under their totals.
_SPEECH_TOLERANCE = 1e-3
_REPEATED_SENTENCES = 3


@attrs.frozen
class Setup:
    ours: Engine
    theirs: Engine
    lengths: int
    tokens: int
    warm_up: int
    sentences: int

    def run_both(self, job: Callable[..., Outcome], *arguments: Any) -> list[Outcome]:
        return [in_new_process(job, engine, *arguments) for engine in (self.ours, self.theirs)]


def _compare(
    title: str, both: Sequence[Outcome], measure: Callable[[Outcome], float], unit: str = "s"
) -> None:
    ours, theirs = map(measure, both)
    click.echo(f"  {title}: {ours / theirs:.2f} times ({ours:.4g} {unit} against {theirs:.4g})")


def _minilm(setup: Setup) -> bool:
    lengths = np.linspace(6, 128, setup.lengths).round().astype(int)
    random = np.random.default_rng(0)
    random.shuffle(lengths)
    cycling = [(1 + turn % 4, length) for turn, length in enumerate(lengths)]
    every = [(batch, length) for length in lengths for batch in (1, 2, 3, 4)]
    agreed = [
        _minilm_twice(setup, title, [random.integers(1000, 30000, shape) for shape in shapes])
        for title, shapes in (("the batch size cycling", cycling), ("at every batch size", every))
    ]
    return all(agreed)


def _minilm_twice(setup: Setup, title: str, sentences: list[np.ndarray]) -> bool:
    calls, count = [[ids, np.ones_like(ids), 0 * ids] for ids in sentences], len(sentences)
    click.echo(f"MiniLM on {setup.lengths} lengths, {title}: {count} calls")
    both = ours, theirs = setup.run_both(call_each, exports.minilm(), calls * 2)
    error = relative_error(ours.results, theirs.results)
    click.echo(f"  compiles: {ours.compilations[-1]}, error: {error:.0e}")
    _compare(
        "file to last result", both, lambda each: each.load_seconds + sum(each.seconds[:count])
    )
    _compare("second pass", both, lambda each: sum(each.seconds[count:]))
    return error <= TOLERANCE


def _smollm2(setup: Setup) -> bool:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(exports.SMOLLM2)
    config = _read_json(exports.SMOLLM2, "config.json")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    shape = (1, config["num_key_value_heads"], 0, head_size)
    cache = [np.zeros(shape, np.float32) for _ in range(2 * config["num_hidden_layers"])]
    path, prompt = exports.exported("smollm2"), tokenizer.encode(_PROMPT)
    click.echo(f"SmolLM2-135M: {setup.tokens} greedy tokens after a prompt of {len(prompt)}")
    both = ours, theirs = setup.run_both(generate, path, prompt, cache, setup.tokens)
    same = sum(a == b for a, b in zip(ours.results, theirs.results))
    click.echo(f"  compiles: {ours.compilations[-1]}, the same tokens: {same} of {setup.tokens}")
    _compare("median token", both, lambda each: 1e3 * statistics.median(each.seconds), "ms")
    _compare("file to last token", both, lambda each: each.load_seconds + sum(each.seconds))
    _compare("peak memory", both, lambda each: each.peak_bytes / 1e6, "MB")
    return same == setup.tokens


def _read_json(repository: str, file: str) -> Any:
    return json.loads(Path(hf_hub_download(repository, file)).read_bytes())


def _sentences(setup: Setup) -> list[str]:
    random = np.random.default_rng(0)
    sizes = random.integers(3, 11, setup.warm_up + setup.sentences)
    return [" ".join(random.choice(_WORDS.split(), size)) + "." for size in sizes]


def _piper(setup: Setup) -> bool:
    table = _read_json(_PIPER[0], f"{_PIPER[1]}.json")["phoneme_id_map"]
    no_noise, calls = np.array([0, 1, 0], np.float32), []
    for sentence in _sentences(setup):
        # Piper's own layout: a start, an end, and a pad between any two.
        ids = np.array([[table[each][0] for each in "_".join(f"^{sentence}$")]], np.int64)
        calls.append([ids, np.array([ids.size], np.int64), no_noise])
    return _speak(setup, "Piper, with its noise scales at zero", hf_hub_download(*_PIPER), calls)


def _kokoro(setup: Setup) -> bool:
    table = _read_json(_KOKORO, "tokenizer.json")["model"]["vocab"]
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    calls = [
        [np.array([[table[each] for each in f"${text}$"]], np.int64), style, np.ones(1, np.float32)]
        for text in _sentences(setup)
    ]
    path = hf_hub_download(_KOKORO, "onnx/model.onnx")
    return _speak(setup, "Kokoro, with a seeded style vector for a voice", path, calls)


def _speak(setup: Setup, title: str, path: str, calls: list[Inputs]) -> bool:
    first = setup.warm_up
    click.echo(f"{title}: {first} sentences of random words to warm up, then {setup.sentences}")
    both = ours, theirs = setup.run_both(call_each, Path(path), calls)
    error = relative_error(ours.results, theirs.results)
    total, late = ours.compilations[-1], ours.compilations[-1] - ours.compilations[first - 1]
    click.echo(f"  compiles: {total}, of which {late} after the warm-up; error: {error:.0e}")
    _compare("new sentences", both, lambda each: sum(each.seconds[first:]))
    _compare(
        "file to the end of the warm-up", both, lambda x: x.load_seconds + sum(x.seconds[:first])
    )
    if error <= _SPEECH_TOLERANCE:
        return True
    # Kokoro takes the phase of values that are only rounding noise, so no two builds agree.
    plain = attrs.evolve(setup.theirs, optimizes=False)
    again = in_new_process(call_each, plain, path, calls[:_REPEATED_SENTENCES])
    error, own = (spectral_error(each.results, theirs.results) for each in (ours, again))
    click.echo(f"  error in the spectrogram: {error:.1e}")
    click.echo(f"  that of ONNX Runtime against itself, with its rewrites off: {own:.1e}")
    return error <= 1.5 * own < np.inf


def spectral_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The mean, over the waveforms, of the relative error in their spectrograms' magnitudes."""

    def magnitudes(wave: np.ndarray) -> np.ndarray:
        frames = np.lib.stride_tricks.sliding_window_view(wave.ravel(), 1024)[::256]
        return np.abs(np.fft.rfft(frames * np.hanning(1024)))

    if any(a.shape != e.shape for a, e in zip(actual, expected)):
        return np.inf
    pairs = zip(map(magnitudes, actual), map(magnitudes, expected))
    return float(np.mean([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def _detector(setup: Setup) -> bool:
    random = np.random.default_rng(0)
    calls = [[random.standard_normal((1, 3, 640, 640), np.float32)] for _ in range(6)]
    both = ours, theirs = setup.run_both(call_each, exports.exported("detector"), calls)
    error, counts = relative_error(ours.results, theirs.results), list(map(len, theirs.results))
    click.echo(f"A detector that ends in NonMaxSuppression, which keeps {counts} boxes")
    click.echo(f"  compiles: {ours.compilations[-1]}, error: {error:.0e}")
    _compare("median image", both, lambda each: 1e3 * statistics.median(each.seconds), "ms")
    return error <= TOLERANCE


ROWS = {
    "minilm": _minilm,
    "smollm2": _smollm2,
    "piper": _piper,
    "kokoro": _kokoro,
    "detector": _detector,
}
_COUNT = {"type": click.IntRange(min=1), "show_default": True}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--threads", default=usable_cores(), **_COUNT)
@click.option("--cpu-time", is_flag=True, help="Count CPU time. For one thread on a busy host.")
@click.option("--lengths", default=30, help="For minilm.", **_COUNT)
@click.option("--tokens", default=200, help="For smollm2.", **_COUNT)
@click.option("--warm-up", default=10, help="Sentences before the timed ones.", **_COUNT)
@click.option("--sentences", default=10, help="Timed sentences.", **_COUNT)
def main(names: Sequence[str], threads: int, cpu_time: bool, **counts: int) -> None:
    """Run minilm, smollm2, piper, kokoro or detector, or all. It exits with 1 if results differ.

    Each engine has a new process, and the disk cache is off. A figure is xlapy's over ONNX
    Runtime's. The clock starts once the engine's package is imported.
    """
    ours = Engine("xlapy", threads, cpu_time, f"cpu:threads={threads}")
    setup = Setup(ours, Engine("onnxruntime", threads, cpu_time), **counts)
    failed = []
    for name in names or ROWS:
        try:
            if not ROWS[name](setup):
                failed.append(f"{name} is too far from ONNX Runtime's results")
        except CalledProcessError:
            failed.append(f"{name} did not run")
    if failed:
        raise click.ClickException("; ".join(failed))


if __name__ == "__main__":
    main()
