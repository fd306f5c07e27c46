"""Train a small GPT or a small ResNet with PyTorch and AdamW, on any backend.

    python examples/train_torch.py gpt --backend cpu --mode compile
    python examples/train_torch.py resnet --backend npu --mode device

The GPT learns the letters of the Zen of Python. The ResNet learns scikit-learn's copy of "Optical
Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998, CC BY 4.0).
"""

import argparse
import codecs
import contextlib
import io

import torch
from torch import nn
from torch.nn import functional

import xlapy_torch

BATCH, CONTEXT, WIDTH, HEADS = 8, 16, 32, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.attend(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(128, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, ids):
        return self.layers(self.letters(ids) + self.positions).flatten(0, 1)


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.path = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return functional.relu(self.path(x) + self.shortcut(x))


def resnet():
    stages = convolution(1, 8, 3), nn.ReLU(), Residual(8, 8, 1), Residual(8, 16, 2)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def text_batches():
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    windows = torch.tensor(list(codecs.decode(this.s, "rot13").encode())).unfold(0, CONTEXT + 1, 1)
    while True:
        chosen = windows[torch.randint(len(windows), (BATCH,))]
        yield chosen[:, :-1], chosen[:, 1:].flatten()


def digit_batches():
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    while True:
        chosen = torch.randint(len(images), (4 * BATCH,))
        yield images[chosen], labels[chosen]


MODELS = {"gpt": (Gpt, text_batches), "resnet": (resnet, digit_batches)}


def train(name, mode, backend, steps):
    """Gives the loss of each step, as it is taken."""
    torch.manual_seed(0)
    make_model, batches = MODELS[name]
    model, device = make_model(), "cpu"
    if mode == "compile":
        model = torch.compile(model, backend="xlapy", options={"backend": backend})
    elif mode == "device":
        xlapy_torch.use(backend)
        model, device = model.to("xlapy"), "xlapy"
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _, (inputs, labels) in zip(range(steps), batches()):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--mode", choices=["compile", "device", "eager"], default="compile")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--steps", type=int, default=50)
    given = parser.parse_args()
    for step, loss in enumerate(train(given.model, given.mode, given.backend, given.steps), 1):
        print(f"step {step}: loss {loss:.6f}, {xlapy_torch.compilations()} programs compiled")


if __name__ == "__main__":
    main()
