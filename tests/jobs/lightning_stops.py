"""Stops a fit that resumes from Lightning's own checkpoints after each of its steps, all in one process.

It prints, for several set-ups, what the hooks and schedulers have done with a stop, where that differs from no stop.
"""

import importlib
import itertools
import json
import logging
import os
import signal
import sys
import tempfile
import warnings

import torch
from torch.utils.data import DataLoader

from ft_worker.adapters import places
from ft_worker.adapters.lightning import fit_patch
from ft_worker.protocol import env_vars

pl = importlib.import_module(sys.argv[1])
OWN = {"max_epochs": 2}  # the fit fails just after the script has saved
SET_UPS = {
    "epochs": {"max_epochs": 2},
    "accumulation": {"max_epochs": 2, "accumulate_grad_batches": 3},
    "steps": {"max_steps": 6, "val_check_interval": 2},
    "the script's": OWN,
}
happened = []


class Model(pl.LightningModule):
    def __init__(self, stop):
        super().__init__()
        self.net, self.stops, self.unsaveable = torch.nn.Linear(1, 1), [stop], itertools.count()

    def training_step(self, batch, index):
        if [self.global_step - 1] == self.stops and self.trainer.checkpoint_callback:
            raise SystemExit
        happened.append(f"batch {self.current_epoch}.{index} of step {self.global_step} at {self.rates()}")
        if [self.global_step] == self.stops and not self.trainer.checkpoint_callback:
            signal.raise_signal(signal.SIGTERM)
        return self.net(batch).sum()

    def validation_step(self, _batch, _index):
        happened.append(f"validation at step {self.global_step}")
        self.log("loss", 1.0)

    def on_train_epoch_end(self):
        happened.append(f"end of epoch {self.current_epoch}")

    def rates(self):
        return [round(each["lr"], 9) for each in self.trainer.optimizers[0].param_groups]

    def lr_scheduler_step(self, scheduler, *arguments):
        """Lightning 1.6 does not know torch 2's schedulers."""
        scheduler.step(*[each for each in arguments[-1:] if each is not None])

    def configure_optimizers(self):
        optimizer, kinds = torch.optim.SGD(self.parameters(), 1.0), torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": kinds.ExponentialLR(optimizer, 0.5), "interval": "epoch"},
            {"scheduler": kinds.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": kinds.ReduceLROnPlateau(optimizer, factor=0.3, patience=0), "monitor": "loss"},
        ]


def attempt(stop, options):
    places._process += "+"
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    own = [pl.callbacks.ModelCheckpoint(os.environ[env_vars.RUN_FOLDER], every_n_train_steps=1)] * (options is OWN)
    trainer = pl.Trainer(accelerator="cpu", enable_checkpointing=bool(own), callbacks=own, **quiet, **options)
    try:
        trainer.fit(model := Model(stop), DataLoader(torch.ones(4, 1)), DataLoader(torch.ones(1, 1)))
    except SystemExit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return attempt(None, options)
    return [*happened, f"end at step {trainer.global_step} and {model.rates()}"]


def history(stop, options):
    happened.clear()
    with tempfile.TemporaryDirectory() as os.environ[env_vars.RUN_FOLDER]:
        return attempt(stop, options)


torch.set_num_threads(1)
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
os.environ[env_vars.GOES_ON] = "1"
fit_patch.adapt(pl)
differences = {}
for name, options in SET_UPS.items():
    clean = history(None, options)
    for step in range(int(clean[-1].split()[3])):
        if options is OWN and step == 3:
            continue  # the epoch's end would come between the save and the failure
        if (found := history(step, options)) != clean:
            differences[f"{name} {step}"] = next(
                each for each in itertools.zip_longest(found, clean) if len({*each}) > 1
            )
print(json.dumps(differences, indent=0))
