"""A Hydra script that trains under `Run`, Lightning or `Trainer`, and notes where and to which weights.

The file `faults.json` maps "<seed> <step>" to code, which runs once on rank 1 after that step of that training.
"""

import hashlib
import json
import logging
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from torch.utils.data import DataLoader, TensorDataset

import ft_worker as ft

HOME, RANK, STEPS = Path.cwd(), int(os.environ["RANK"]), 8


@dataclass
class Config:
    seed: int = 0
    loop: str = "run"
    stamp: str = "${now:%H-%M-%S.%f}"
    checkpoints: str = "checkpoints"


ConfigStore.instance().store("config", Config)


def note(kind, **fields):
    with open(HOME / "notes.jsonl", "a") as file:
        file.write(json.dumps({"kind": kind, "rank": RANK, **fields}) + "\n")


def stop():
    """Wait for the test's signal, which `Run` and the adapters act on once this returns."""
    plain, came = signal.getsignal(signal.SIGTERM), []
    signal.signal(signal.SIGTERM, lambda *arguments: came.append(plain(*arguments)))
    note("paused")
    while not came:
        time.sleep(0.005)


def after_step(config, step):
    note("step", seed=config.seed, step=step)
    faults, key = HOME / "faults.json", f"{config.seed} {step}"
    if RANK == 1 and faults.exists() and key in (waiting := json.loads(faults.read_text())):
        code = waiting.pop(key)
        faults.write_text(json.dumps(waiting))
        exec(code)


def with_run(config, net, data):
    dist.init_process_group("gloo")
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
    loader = DataLoader(data, 2, sampler=ft.ResumableDistributedSampler(data))
    try:
        with ft.Run(config.checkpoints, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.epochs(1):
                for (x,) in run.batches(loader):
                    if config.seed < 0:
                        raise ValueError("the seed is negative")
                    step = run.step + 1
                    model(x).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    after_step(config, step)
    finally:
        dist.destroy_process_group()


def with_lightning(config, net, data):
    lightning = __import__("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_batch_end(self, *_):
            after_step(config, self.global_step)

    module = Module()
    module.net = net
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1, enable_progress_bar=False, enable_checkpointing=False
    )
    trainer.fit(module, DataLoader(data, 2, shuffle=True))


def with_trainer(config, net, data):
    transformers = __import__("transformers")

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            return model(inputs["input"]).square().mean()

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, _arguments, state, *_, **__):
            after_step(config, state.global_step)

    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=2, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    Trainer(net, arguments, train_dataset=[{"input": x} for (x,) in data], callbacks=[Callback()]).train()


@hydra.main(version_base=None, config_name="config")
def main(config):
    folder = HydraConfig.get().runtime.output_dir
    note("began", seed=config.seed, folder=os.path.relpath(folder, HOME), stamp=config.stamp)
    logging.info("began")
    torch.manual_seed(abs(config.seed))
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    globals()[f"with_{config.loop}"](config, net, TensorDataset(torch.arange(16.0 * STEPS).sin().view(-1, 4)))
    weights = b"".join(each.detach().numpy().tobytes() for each in net.parameters())
    note("trained", seed=config.seed, weights=hashlib.sha256(weights).hexdigest())
    logging.info("trained")


main()
