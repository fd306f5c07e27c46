"""Published models, with their own weights, match eager through `torch.compile`."""

import os

import pytest
import torch
import transformers
from skimage import data

from tests.support.released import PLUGINS, old_backend

pytestmark = pytest.mark.integration

FULL = os.environ.get("XLAPY_FULL") == "1"


def compiled(function, backend="cpu"):
    options = {"backend": backend, "fallback": False}
    return torch.compile(function, fullgraph=True, backend="xlapy", options=options)


def assert_close(actual, expected):
    scale = expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * scale)


def bert(backend="cpu"):
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    texts = ["The capital of France is [MASK].", "Cats [MASK]."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    logits = compiled(model, backend)(**inputs).logits
    assert_close(logits, model(**inputs).logits)
    assert tokenizer.decode(logits[0, 6].argmax()) == "paris"


def vit():
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    pixels = torch.tensor(data.chelsea()).permute(2, 0, 1)[None] / 127.5 - 1
    pixels = torch.nn.functional.interpolate(pixels, (224, 224), mode="bilinear")
    logits = compiled(model)(pixels).logits
    assert_close(logits, model(pixels).logits)
    assert "cat" in model.config.id2label[logits.argmax().item()]


def whisper():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    seconds = torch.arange(32000) / 16000
    chirp = torch.sin(2000 * seconds**2).numpy()
    features = extract(chirp, sampling_rate=16000, return_tensors="pt").input_features
    inputs = {"decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]]), "use_cache": False}
    actual, expected = compiled(model)(features, **inputs), model(features, **inputs)
    assert_close(actual.encoder_last_hidden_state, expected.encoder_last_hidden_state)
    assert_close(actual.logits, expected.logits)


def smollm2(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    model.forward = compiled(model.forward)
    actual = model.generate(**inputs, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert "Paris" in tokenizer.decode(actual.sequences[0])


CHECKS = {
    "whisper": whisper,
    "vit": vit,
    "bert": bert,
    "bert on npu": lambda: bert("npu"),
    "bert on the released python scaffold": lambda: bert(old_backend("old_python")),
    "smollm2 with a growing cache": lambda: smollm2("dynamic"),
    "smollm2 with a static cache": lambda: smollm2("static"),
}


@pytest.mark.parametrize("name", CHECKS if FULL else ["whisper"])
def test_a_published_model_matches_eager(name, monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
    torch.compiler.reset()
    with torch.no_grad():
        CHECKS[name]()
