"""A very small GPT, and Python's own help texts for it to learn from."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

CONTEXT, WIDTH = 32, 32
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
SPLITS = {"train": TEXT[:-50_000], "val": TEXT[-50_000:]}


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 2)
        self.to_attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        """Return the loss."""
        x = self.embedding(text) + self.positions
        x = x + functional.scaled_dot_product_attention(*self.to_attention(x).chunk(3, -1), is_causal=True)
        return functional.cross_entropy(self.head(x + self.mlp(x)).flatten(0, 1), following.flatten())
