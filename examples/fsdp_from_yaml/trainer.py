"""What `train.py` and `train_with_run.py` share: the config, logging, the sharded model and one step."""

import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
import wandb
import yaml
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

log = logging.getLogger("trainer")


class CopiedStream:
    """Stands in for `sys.stdout` or `sys.stderr`. As in many scripts, it has no `fileno`, `isatty` or `encoding`."""

    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> None:
        for stream in self._streams:
            stream.write(text)

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()


class Trainer:
    """Learns the last token of a sequence that counts up."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.output, self.settings, self.device = Path(config["output"]), config["training"], device
        tokens, width, context = config["model"]["tokens"], config["model"]["width"], config["data"]["context"]
        torch.manual_seed(config["seed"])
        rows = (torch.randint(tokens, (config["data"]["samples"], 1)) + torch.arange(context + 1)) % tokens
        data = TensorDataset(rows[:, :-1], rows[:, -1])
        self.sampler = DistributedSampler(data, seed=config["seed"])
        self.loader = DataLoader(data, config["data"]["batch_size"], sampler=self.sampler)

        layers = range(config["model"]["layers"])
        blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in layers]
        self.model = nn.Sequential(
            nn.Embedding(tokens, width), *blocks, nn.Flatten(), nn.Linear(context * width, tokens)
        )
        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*blocks, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.settings["learning_rate"])
        steps = self.settings["epochs"] * len(self.loader)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)

    def take_step(self, number: int, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        loss = nn.functional.cross_entropy(self.model(inputs.to(self.device)), targets.to(self.device))
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.settings["clip_norm"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        if dist.get_rank() == 0 and number % self.settings["log_every"] == 0:
            log.info("step %d: loss %.4f", number, loss.item())
            wandb.log({"loss": loss.item()}, step=number)

    def save_weights(self) -> None:
        weights = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            torch.save(weights, self.output / "weights.pt")


def copy_output_to(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a", buffering=1)
    sys.stdout, sys.stderr = CopiedStream(sys.stdout, file), CopiedStream(sys.stderr, file)
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    log.setLevel(logging.INFO)


def join_ranks() -> torch.device:
    if torch.cuda.is_available():
        torch.cuda.init()
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    return device


def main(train: Callable[[Trainer], None]) -> None:
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("config.yaml")
    config, rank = yaml.safe_load(path.read_text()), int(os.environ["RANK"])
    copy_output_to(Path(config["output"], f"rank-{rank}.log"))
    device = join_ranks()
    try:
        if rank == 0:
            wandb.init(name=time.strftime("fsdp-%H%M%S"), dir=config["output"], config=config, **config["wandb"])
            log.info("wandb run %s", wandb.run.id)
        trainer = Trainer(config, device)
        train(trainer)
        trainer.save_weights()
    except Exception as error:
        log.error("rank %d failed: %r", rank, error)
        raise
    finally:
        dist.destroy_process_group()
        wandb.finish()
