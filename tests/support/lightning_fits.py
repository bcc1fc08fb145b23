"""Small Lightning fits, in many set-ups, that run in the test's own process."""

import copy
import itertools
import random
import signal

import lightning as L
import numpy as np
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanMetric

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}
TRAINED = []  # since the last fit was set up. A model's own list is resumed with it


class Points(Dataset):
    def __init__(self, count=8, noise=0.1):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(4) if self.noise else 0
        return torch.arange(4.0).add(index).sin() + self.noise * noise


class Stream(IterableDataset):
    def __iter__(self):
        return map(Points(noise=0).__getitem__, range(7))


def shuffled(count=8, noise=0.1, **options):
    return DataLoader(Points(count, noise), batch_size=2, shuffle=True, **options)


class Model(L.LightningModule):
    def __init__(self, width=4, loader=shuffled, val_loader=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), nn.Dropout(0.2))
        self.head, self.mean = nn.Linear(width, 4), MeanMetric()
        self.train_dataloader = loader
        self.val_dataloader = val_loader or (lambda: DataLoader(Points(2), batch_size=2))
        self.trained = []
        TRAINED.clear()

    def loss(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.head(self.body(batch)) - batch).square().mean()

    def training_step(self, batch, index):
        self.trained.append((self.current_epoch, index))
        TRAINED.append(self.trained[-1])
        self.mean.update(loss := self.loss(batch))
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("most", loss, on_step=False, on_epoch=True, reduce_fx=max)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.05)
        schedule = torch.optim.lr_scheduler
        plateau = schedule.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=10)
        return [optimizer], [
            {"scheduler": schedule.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": schedule.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Unscheduled(Model):
    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05, momentum=0.9)


class Manual(Model):
    """Its second optimizer steps on the gradients of two batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), lr=0.05) for each in (self.body, self.head)]


class Hooked(Model):
    """Its hooks draw random numbers, change weights, and keep a number of their own in checkpoints."""

    drift = 0.0

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 8
        return super().configure_optimizers()

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.head.bias += torch.rand(4)
        self.drift += 1

    def on_train_batch_end(self, *_):
        self.drift += random.random()

    def on_train_end(self):
        with torch.no_grad():
            self.head.bias += self.drift

    def on_save_checkpoint(self, checkpoint):
        checkpoint["drift"] = self.drift

    def on_load_checkpoint(self, checkpoint):
        self.drift = checkpoint["drift"]


class Remembers(Unscheduled):
    """It keeps in plain attributes what its loss and its next loader depend on."""

    def __init__(self):
        super().__init__()
        del self.train_dataloader
        self.loads, self.outputs, self.best = 0, [], 9.0

    def train_dataloader(self):
        self.loads += 1
        return shuffled(2 + 2 * self.loads)

    def on_train_start(self):
        self.teachers = [copy.deepcopy(self.head)]

    def on_train_epoch_start(self):
        self.scale = lambda loss: loss * self.best

    def training_step(self, batch, index):
        self.body[2].p *= 0.9
        distance = (self.teachers[0].bias.detach() - self.head.bias).square().sum()
        return self.scale(super().training_step(batch, index)) + distance

    def validation_step(self, batch):
        self.outputs.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.best = min(self.best, torch.stack(self.outputs).mean().item()) * 0.9


class Compiles(Unscheduled):
    """One layer is compiled as each attempt begins, and one in a step that no later attempt takes."""

    def on_train_start(self):
        self.body = torch.compile(self.body, backend="eager")

    def on_train_batch_start(self, *_):
        if self.global_step == 1:
            self.head = torch.compile(self.head, backend="eager")

    def on_train_end(self):
        self.body = self.body._orig_mod


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


class Growing(Model):
    """It adds a group at the start of an epoch and another amid one, and extends its scheduler to them."""

    def configure_optimizers(self):
        self.body.requires_grad_(False)
        optimizer = torch.optim.Adam(self.head.parameters(), 0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, decay), "interval": "step"}]

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.add(self.body[0])

    def on_train_batch_end(self, *_):
        if self.global_step == 6:
            self.add(self.body[1])

    def add(self, layer):
        self.optimizers().add_param_group({"params": layer.requires_grad_().parameters(), "lr": 0.01})
        self.lr_schedulers().base_lrs.append(0.01)
        self.lr_schedulers().lr_lambdas.append(decay)


def decay(step):
    return 0.9**step


class Stop(L.Callback):
    """Asks for a stop at the first boundary, or at that of `step`."""

    def __init__(self, step=None):
        self.step = step

    def on_train_start(self, *_):
        if self.step is None:
            signal.raise_signal(signal.SIGTERM)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            signal.raise_signal(signal.SIGTERM)


def make_trainer(folder, extra=(), **options):
    options = {"max_epochs": 2, "enable_checkpointing": False, **QUIET, **options}
    return L.Trainer(default_root_dir=folder, callbacks=[*options.pop("callbacks", ()), *extra], **options)


def outcome(trainer):
    """Return all that the script could go on to use."""
    return {
        "weights": {name: each.tolist() for name, each in trainer.lightning_module.state_dict().items()},
        "rates": [group["lr"] for each in trainer.optimizers for group in each.param_groups],
        "metrics": {name: each.item() for name, each in trainer.callback_metrics.items()},
        "counters": trainer.fit_loop.state_dict() | {"state_dict": None},
        "trained": trainer.lightning_module.trained,
        "random": [random.random(), np.random.rand(), torch.rand(1).item()],
    }


class Jittered(Points):
    def __init__(self, count):
        super().__init__(count, noise=0)
        self.transforms = [{"rng": np.random.default_rng(1)}]

    def __getitem__(self, index):
        return super().__getitem__(index) + self.transforms[0]["rng"].random()


class SemiSupervised(Unscheduled):
    """It takes batches from second loaders, which it makes at three different times."""

    def __init__(self, **options):
        super().__init__(loader=lambda: DataLoader(Jittered(6), 2, shuffle=True, **options))
        self.pool, self.unlabelled, self.of_epoch = DataLoader(Jittered(4), 2, shuffle=True, **options), None, None
        self.cycle = itertools.cycle(shuffled(4, noise=0))

    def endless(self):
        while True:
            yield from self.pool

    def on_train_start(self):
        self.noisy = shuffled(8)
        self.batches = iter(self.noisy)

    def on_train_epoch_start(self):
        self.of_epoch = iter(shuffled(10))

    def training_step(self, batch, index):
        self.unlabelled = self.unlabelled or self.endless()
        try:
            more = next(self.batches)
        except StopIteration:
            self.batches = iter(self.noisy)
            more = next(self.batches)
        return super().training_step([batch, more, *map(next, (self.unlabelled, self.cycle, self.of_epoch))], index)
