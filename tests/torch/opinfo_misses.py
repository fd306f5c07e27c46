"""The OpInfo entries that do not agree with eager in f32, each with its verdict and the reason.

The verdicts are those of `opinfo.py`. An entry in FORWARD need not be repeated in GRADIENT.
"""

FORWARD = {
    "allclose": ("untraceable", "it gives a Python bool from data"),
    "equal": ("untraceable", "it gives a Python bool from data"),
    "jiterator_2inputs_2outputs": ("no eager", "only for CUDA"),
    "jiterator_4inputs_with_extra_args": ("no eager", "only for CUDA"),
    "jiterator_binary": ("no eager", "only for CUDA"),
    "jiterator_binary_return_by_ref": ("no eager", "only for CUDA"),
    "jiterator_unary": ("no eager", "only for CUDA"),
}

GRADIENT = {}
