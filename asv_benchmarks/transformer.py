"""A small transformer that predicts the next byte of a text, in PyTorch."""

import functools
import gzip
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

ROWS, LENGTH, HEAD = 32, 64, 32


def _normed(x):
    return functional.rms_norm(x, x.shape[-1:])


@functools.cache
def _turns():
    angles = torch.outer(torch.arange(LENGTH), 1e4 ** -torch.linspace(0, 1, HEAD // 2))
    return torch.polar(torch.ones_like(angles), angles)[:, None]


def _rotated(x):
    """Rotary positions, for ``(rows, positions, heads, features)``."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * _turns()).flatten(-2).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.widen = nn.Linear(width, 4 * width, bias=False)
        self.narrow = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        query, key, value = self.attend(_normed(x)).unflatten(-1, (3, -1, HEAD)).unbind(2)
        heads = (y.transpose(1, 2) for y in (_rotated(query), _rotated(key), value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.narrow(functional.gelu(self.widen(_normed(x))))


class Transformer(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.hidden = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Linear(width, 256, bias=False)

    def forward(self, rows):
        """The mean loss on each byte of the rows but the first."""
        logits = self.head(_normed(self.hidden(self.embedding(rows[:, :-1]))))
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@functools.cache
def text():
    """Rows of ``LENGTH + 1`` bytes to train on, and 512 that are held out."""
    path = Path(os.environ["PSD_DATA"], "text", "python-manual.txt.gz")
    data = torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)
    rows = data.unfold(0, LENGTH + 1, LENGTH + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].long()
    return rows[512:], rows[:512]
