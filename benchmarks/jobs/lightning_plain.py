"""An ordinary Lightning script with a slow set-up. It knows no launcher, and resumes from its last checkpoint.

Lightning by itself resumes exactly only at the end of an epoch, and with no random draws. So it saves after each of
its short epochs, does not shuffle, and has no dropout.
"""

import argparse
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from marks import digest_if_wanted, stage_done, step_done
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, BATCH, DEPTH, EPOCHS, STEPS_IN_AN_EPOCH = 2, 2, 8, 25, 4

parser = argparse.ArgumentParser()
parser.add_argument("--megabytes", type=int, required=True, help="of the weights and AdamW's two moments")
parser.add_argument("--setup-seconds", type=float, default=0)
parser.add_argument("--step-seconds", type=float, default=0)
options = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(DEPTH)))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        time.sleep(options.step_seconds)
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Marks(lightning.Callback):
    def setup(self, *_: object, **__: object) -> None:
        stage_done("group")

    def on_fit_start(self, *_: object) -> None:
        stage_done("wrap")

    def on_train_batch_start(self, *_: object) -> None:
        stage_done("load")

    def on_train_batch_end(self, trainer: lightning.Trainer, model: Model, *_: object) -> None:
        step_done(trainer.global_rank, RANKS, trainer.global_step)
        digest_if_wanted(trainer.global_rank, trainer.global_step, model)


stage_done("script")
time.sleep(options.setup_seconds)
torch.manual_seed(0)
width = round((options.megabytes * 10**6 / (3 * 4 * DEPTH)) ** 0.5)
data = TensorDataset(*torch.randn(2, STEPS_IN_AN_EPOCH * RANKS * BATCH, width))
stage_done("setup")
model = Model(width)
stage_done("model")
trainer = lightning.Trainer(
    devices=RANKS,
    strategy="ddp",
    max_epochs=EPOCHS,  # with `max_steps`, it would end the first epoch of a resume after one batch
    callbacks=[Marks(), ModelCheckpoint("saved", "last", enable_version_counter=False)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, ckpt_path="last")
