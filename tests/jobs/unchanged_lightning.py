"""A Lightning script that runs on 1.6 and later, and knows nothing of the launcher.

Its argument is JSON: "faults" has a signal's name by rank and step, and "arguments" are for the `Trainer`.
A "bad_sample" holds NaN, and with "saves" Lightning saves in each step.
"""

import importlib
import itertools
import json
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset
from unchanged_notes import note_end, note_step

SETTINGS = json.loads(sys.argv[1])
pl = importlib.import_module(SETTINGS.get("package", "pytorch_lightning"))


class Sizes:
    """Only pickle can load it."""

    hidden = 8


class Model(pl.LightningModule):
    def __init__(self, sizes):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, sizes.hidden), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.extra = itertools.cycle(range(3)) if SETTINGS.get("has_iterator") else None  # it cannot be saved

    def training_step(self, batch, index):
        if index % 2:
            note_step(self.global_step + 1, SETTINGS)
        return (self.net(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, _index):
        self.log("loss", (self.net(batch[0]) - batch[1]).square().mean(), sync_dist=True)

    def lr_scheduler_step(self, scheduler, *arguments):
        """Lightning 1.6 does not know torch 2's schedulers."""
        scheduler.step(*[each for each in arguments[-1:] if each is not None])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


if __name__ == "__main__":
    pl.seed_everything(1)
    model, data = Model(Sizes()), TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
    data.tensors[0][SETTINGS.get("bad_sample", [])] = torch.nan
    usual = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_progress_bar": False, "limit_val_batches": 2}
    usual |= {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    if SETTINGS.get("saves"):
        usual["callbacks"] = [pl.callbacks.ModelCheckpoint(every_n_train_steps=1)]
    trainer = pl.Trainer(**usual | SETTINGS.get("arguments", {}), logger=pl.loggers.CSVLogger("out"))
    trainer.fit(model, DataLoader(data, 2, shuffle=True), DataLoader(data, 2))
    note_end(model, trainer.global_step, rates=[each.param_groups[0]["lr"] for each in trainer.optimizers])
