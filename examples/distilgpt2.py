"""distilgpt2 in plain JAX, exported as StableHLO and run by xlapy beside JAX itself.

    pip install 'xlapy[jax]' huggingface_hub safetensors tokenizers
    python examples/distilgpt2.py --prompt "The compiler turned the model into"

The weights (330 MB) come from Hugging Face on the first run, or from a folder given as --model.
"""

import argparse
import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import xlapy

MODEL = "distilbert/distilgpt2"
PROMPT = "A new kind of computer chip, built by a small team of"

# The model


def layer_norm(config, weights, name, x):
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    normal = centred * jax.lax.rsqrt(variance + config["layer_norm_epsilon"])
    return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attend(weights, name, x, position, keys, values):
    """Add the keys and values of `x` to the cache, then let each token look back over it."""
    heads, capacity, depth = keys.shape
    projected = dense(weights, f"{name}.c_attn", x).reshape(len(x), 3, heads, depth)
    queries, new_keys, new_values = projected.transpose(1, 2, 0, 3)
    keys = jax.lax.dynamic_update_slice(keys, new_keys, (0, position, 0))
    values = jax.lax.dynamic_update_slice(values, new_values, (0, position, 0))

    scores = jnp.einsum("hqd,hkd->hqk", queries, keys) / depth**0.5
    visible = jnp.arange(capacity) <= position + jnp.arange(len(x))[:, None]
    mixed = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ values
    return dense(weights, f"{name}.c_proj", mixed.transpose(1, 0, 2).reshape(x.shape)), keys, values


def step(config, weights, tokens, position, *cache):
    """Read `tokens`, the first at `position`. Give the likeliest next token and the new state."""
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][position + jnp.arange(len(tokens))]
    new_cache = []
    for index, (keys, values) in enumerate(zip(cache[::2], cache[1::2])):
        normal = layer_norm(config, weights, f"h.{index}.ln_1", x)
        mixed, keys, values = attend(weights, f"h.{index}.attn", normal, position, keys, values)
        new_cache += [keys, values]
        x += mixed
        normal = layer_norm(config, weights, f"h.{index}.ln_2", x)
        hidden = jax.nn.gelu(dense(weights, f"h.{index}.mlp.c_fc", normal))
        x += dense(weights, f"h.{index}.mlp.c_proj", hidden)
    logits = weights["wte.weight"] @ layer_norm(config, weights, "ln_f", x[-1])
    return jnp.argmax(logits, keepdims=True), position + len(tokens), *new_cache


def initial_state(config, prompt, new_tokens):
    """The arguments of the first `step` after the weights: the prompt, 0 and an empty cache."""
    heads = config["n_head"]
    shape = (heads, len(prompt) + new_tokens, config["n_embd"] // heads)
    cache = [np.zeros(shape, np.float32) for _ in range(2 * config["n_layer"])]
    return np.array(prompt, np.int32), np.array(0, np.int32), *cache


def load(model):
    """The configuration, weights and tokenizer from a local folder or from Hugging Face."""

    def fetch(name):
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    stored = load_file(fetch("model.safetensors"))
    # Checkpoints also hold the causal mask, which `attend` computes for itself.
    weights = {
        name.removeprefix("transformer."): array
        for name, array in stored.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
    }
    config = json.loads(Path(fetch("config.json")).read_text())
    tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
    # Version 1 has this step. transformers still installs an earlier one.
    return config, weights, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


# Two ways to run it. Each gives a function from one state to the next, with the weights
# uploaded once. The state that a step returns stays on the device and feeds the next step.


def on_jax(config, weights, state):
    # Donating the cache lets XLA update it in place, which is how JAX users run it.
    compiled = jax.jit(partial(step, config), donate_argnums=range(3, len(state) + 1))
    return partial(compiled, jax.device_put(weights))


def on_xlapy(config, weights, state, backend):
    tokens, *rest = state
    programs = {}
    for length in {len(tokens), 1}:  # One program reads the prompt, another each later token.
        exported = jax.export.export(jax.jit(partial(step, config)))(
            weights, tokens[:length], *rest
        )
        model = xlapy.parse(exported.mlir_module())
        # The cache comes last. Donating it has each step update it in place.
        count = len(model.signature.inputs)
        cache = range(count - 2 * config["n_layer"], count)
        programs[length] = xlapy.compile(model, backend=backend, fallback=False, donate=cache)
    resident = [xlapy.device_put(array, backend) for array in jax.tree.leaves(weights)]
    return lambda tokens, *rest: programs[tokens.shape[0]](*resident, tokens, *rest)


def generate(advance, state, count):
    """`count` greedy tokens. Each is read on the host before the next, as when streaming text."""
    tokens = []
    for _ in range(count):
        state = advance(*state)
        tokens.append(int(np.asarray(state[0])[0]))
    return tokens


def tokens_per_second(engines, state, count, repeats):
    """The median rate of each engine, reading the prompt included. The engines take turns."""
    rates = {name: [] for name in engines}
    for _ in range(repeats):
        for name, advance in engines.items():
            time.sleep(0.2)  # The other engine's threads stop spinning.
            start = time.perf_counter()
            generate(advance, state, count)
            rates[name].append(count / (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in rates.items() if samples}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on Hugging Face, or a folder")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each engine")
    options = parser.parse_args(arguments)

    config, weights, tokenizer = load(options.model)
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt or not 0 < options.tokens <= config["n_positions"] - len(prompt):
        parser.error(
            f"give a prompt and 1 or more new tokens, {config['n_positions']} at most in all"
        )

    state = initial_state(config, prompt, options.tokens)
    try:
        ours = on_xlapy(config, weights, state, options.backend)
    except xlapy.XlapyError as error:
        parser.error(str(error))
    engines = {"xlapy": ours, "JAX": on_jax(config, weights, state)}
    tokens = {name: generate(advance, state, options.tokens) for name, advance in engines.items()}
    print(tokenizer.decode(prompt + tokens["xlapy"]), end="\n\n")
    if tokens["xlapy"] != tokens["JAX"]:
        print(f"JAX wrote something else:\n{tokenizer.decode(prompt + tokens['JAX'])}")
        return 1
    print(f"all {options.tokens} tokens match JAX's")
    for name, rate in tokens_per_second(engines, state, options.tokens, options.repeats).items():
        print(f"{name}: {rate:.1f} tokens per second")
    return 0


if __name__ == "__main__":
    sys.exit(main())
