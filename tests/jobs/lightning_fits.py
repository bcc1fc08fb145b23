"""Several fits that resume from Lightning's own checkpoints. It prints what the script can see after each.

Its arguments are the learning rate, and the places where it is killed, once each.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader


def reach(place):
    if place in sys.argv[2:] and not Path(place).exists():
        Path(place).touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.unsaveable = torch.nn.Linear(1, 1), itertools.count()

    def training_step(self, batch, _index):
        self.log("flat", 1.0)
        return self.net(batch).sum()

    def on_train_end(self):
        reach(f"end-{self.global_step}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), float(sys.argv[1]))


def fit(trainer):
    trainer.fit(model, DataLoader(torch.ones(2, 1)))
    print(trainer.global_step, model.net.weight.item(), trainer.callback_metrics, flush=True)
    reach(f"after-{trainer.global_step}")


torch.manual_seed(0)
model, quiet = Model(), {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
fit(first := pl.Trainer(max_epochs=1, **quiet))
first.fit_loop.max_epochs = 2
fit(first)
fit(pl.Trainer(max_epochs=9, callbacks=[pl.callbacks.EarlyStopping("flat", patience=2)], **quiet))
