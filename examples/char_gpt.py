"""A small character-level GPT that learns from Python's own help texts, on CUDA where there is a GPU.

ft_launcher --nproc-per-node 2 --ft-rank-heartbeat-timeout 30 examples/char_gpt.py --checkpoints checkpoints/gpt
"""

import argparse
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ft_worker as ft

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 96, 4, 2, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.05)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.to_heads(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 2)
        self.layers = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, characters)
        )

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embedding(text) + self.positions[: text.shape[1]])


def read_text() -> tuple[torch.Tensor, int]:
    """Return the text as rows of character numbers, and how many different characters it has."""
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    characters, numbers = text.unique(return_inverse=True)
    return numbers.unfold(0, CONTEXT + 1, CONTEXT), len(characters)


def join_ranks() -> torch.device:
    gpus = torch.cuda.device_count()
    if gpus:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)  # or not even two clean runs would be equal
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return torch.device("cuda" if gpus else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", default="checkpoints/gpt")
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()

    device = join_ranks()
    rows, characters = read_text()
    data = TensorDataset(rows[:, :-1], rows[:, 1:])
    loader = DataLoader(data, BATCH, sampler=ft.ResumableDistributedSampler(data))
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT(characters).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    torch.manual_seed(1 + dist.get_rank())

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with ft.Run(args.checkpoints, state, save_every=20) as run:
        for _ in run.epochs(args.epochs):
            for x, y in run.batches(loader):
                loss = functional.cross_entropy(model(x.to(device)).flatten(0, 1), y.to(device).flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                if dist.get_rank() == 0 and (run.step == 1 or run.step % 25 == 0):
                    sys.stdout.write(f"step {run.step}: loss {loss.item():.3f}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
