"""The OpInfo entries that do not agree with eager in f32, each with its verdict and the reason.

The verdicts are those of `opinfo.py`. An entry in FORWARD need not be repeated in GRADIENT.
"""

FORWARD = {
    "allclose": ("untraceable", "it gives a Python bool from data"),
    "as_strided.partial_views": ("refused", "it reads storage outside its input's elements"),
    "chalf": ("refused", "we have no complex type of two f16"),
    "corrcoef": ("untraceable", "it calls `equal`"),
    "cov": ("untraceable", "it calls `equal`"),
    "equal": ("untraceable", "it gives a Python bool from data"),
    "jiterator_2inputs_2outputs": ("no eager", "only for CUDA"),
    "jiterator_4inputs_with_extra_args": ("no eager", "only for CUDA"),
    "jiterator_binary": ("no eager", "only for CUDA"),
    "jiterator_binary_return_by_ref": ("no eager", "only for CUDA"),
    "jiterator_unary": ("no eager", "only for CUDA"),
    "sparse.mm.reduce": ("untraceable", "Dynamo takes no sparse tensor"),
    "sparse.sampled_addmm": ("untraceable", "Dynamo takes no sparse tensor"),
    "to_sparse": ("untraceable", "Dynamo takes no sparse tensor"),
    "tensor_split": ("untraceable", "a tensor may give the number of its results"),
    "linalg.eig": ("refused", "we have eigenvalues only of Hermitian matrices"),
    "linalg.eigvals": ("refused", "we have eigenvalues only of Hermitian matrices"),
    "linalg.lstsq": ("untraceable", "the shape of its residuals depends on the rank"),
    "linalg.lstsq.grad_oriented": ("untraceable", "the shape of its residuals depends on the rank"),
    "nn.functional.ctc_loss": ("untraceable", "lengths in tensors give the shape of its table"),
    "nn.functional.gaussian_nll_loss": ("untraceable", "it tests its variance in Python"),
    "nn.functional.multi_head_attention_forward": (
        "wrong",
        "rounding: 8e-5 relative, in 2 of 193 samples",
    ),
}

GRADIENT = {
    "grid_sampler_2d": ("wrong", "rounding: 6e-5 in the grid's gradient, in 1 of 18 samples"),
    "grid_sampler_3d": ("wrong", "rounding: 8e-5 in the grid's gradient, in 5 of 30 samples"),
    "nn.functional.conv_transpose3d": ("wrong", "rounding: 4e-5 in sums of 216 products"),
}
