"""MiniLM, and padded sentences for it."""

import numpy as np


def minilm_path(variant="model"):
    """Only for integration tests."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{variant}.onnx")


def padded_sentences(*lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(sum(lengths)).integers(1000, 30000, mask.shape)
    return ids * mask, mask, np.zeros_like(mask)
