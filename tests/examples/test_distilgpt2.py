import os

import numpy as np
import pytest

import xlapy
from examples import distilgpt2

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def model():
    try:
        return distilgpt2.load(distilgpt2.MODEL)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download the weights: {error}")


def test_it_writes_the_same_32_tokens_as_jax(model, monkeypatch, capsys):
    monkeypatch.setattr(distilgpt2, "load", lambda name: model)
    assert distilgpt2.main(["--repeats", "1"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"{distilgpt2.PROMPT} researchers at the University of California")
    assert "all 32 tokens match" in printed
    assert printed.count("tokens per second") == 2


def test_the_cache_stays_on_the_device_and_holds_what_a_whole_pass_computes(model):
    config, weights, tokenizer = model
    prompt = tokenizer.encode("Paris is the capital of").ids
    first = distilgpt2.initial_state(config, prompt, 1)
    advance = distilgpt2.on_xlapy(config, weights, first, "cpu")
    state = advance(*first)
    whole = distilgpt2.initial_state(config, [*prompt, int(np.asarray(state[0])[0])], 0)
    state = advance(*state)
    assert all(isinstance(array, xlapy.DeviceArray) for array in state)
    for ours, theirs in zip(state, distilgpt2.on_jax(config, weights, whole)(*whole), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=0, atol=1e-4)


def test_the_prompt_pass_runs_whole_on_the_npu_and_picks_the_same_token(model):
    config, weights, tokenizer = model
    state = distilgpt2.initial_state(config, tokenizer.encode(distilgpt2.PROMPT).ids, 1)
    # The example compiles with `fallback=False`, so every product is on the device.
    ours, expected = (
        distilgpt2.generate(distilgpt2.on_xlapy(config, weights, state, backend), state, 1)
        for backend in ("npu", "cpu")
    )
    assert ours == expected
