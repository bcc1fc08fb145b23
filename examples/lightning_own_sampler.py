"""A Lightning script with no line for fault tolerance. It resumes exactly, although it deals out its data itself.

ft_launcher --nproc-per-node 2 examples/lightning_own_sampler.py
ft_launcher --nproc-per-node 1 examples/lightning_own_sampler.py --devices 2    # Lightning starts the ranks
"""

import argparse
import hashlib
import os

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


class BalancedSampler(Sampler):
    """Draws each class equally often, and gives each rank its share."""

    def __init__(self, labels, rank, ranks):
        self.weights, self.rank, self.ranks, self.epoch = 1 / labels.bincount()[labels], rank, ranks, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.weights) // self.ranks

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.epoch)
        drawn = torch.multinomial(self.weights, len(self) * self.ranks, replacement=True, generator=generator)
        return iter(drawn[self.rank :: self.ranks].tolist())


class Blobs(pl.LightningDataModule):
    def setup(self, stage):
        self.labels = torch.multinomial(torch.tensor([8.0, 4, 2, 1]), 768, replacement=True)
        self.points = torch.randn(4, 12)[self.labels] + torch.randn(768, 12)

    def train_dataloader(self):
        sampler = BalancedSampler(self.labels[:640], self.trainer.global_rank, self.trainer.world_size)
        return DataLoader(TensorDataset(self.points[:640], self.labels[:640]), batch_size=16, sampler=sampler)

    def val_dataloader(self):
        mine = slice(640 + self.trainer.global_rank, None, self.trainer.world_size)
        return DataLoader(TensorDataset(self.points[mine], self.labels[mine]), batch_size=32)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
        self.accuracy = MulticlassAccuracy(4)

    def training_step(self, batch):
        points, labels = batch
        scores = self.net(points)
        loss = nn.functional.cross_entropy(scores, labels)
        self.accuracy.update(scores, labels)
        self.log("train_loss", loss)
        self.log("train_accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        points, labels = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(points), labels), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=os.environ.get("LOCAL_WORLD_SIZE", "1"))
    parser.add_argument("--strategy", default="auto")
    options = parser.parse_args()
    pl.seed_everything(0)
    best = ModelCheckpoint(monitor="val_loss", save_top_k=2, filename="{epoch}-{val_loss:.3f}")
    trainer = pl.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= options.devices else "cpu",
        devices=options.devices,
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        strategy=options.strategy,
        use_distributed_sampler=False,
        max_epochs=3,
        log_every_n_steps=1,
        logger=TensorBoardLogger("outputs", name="blobs"),
        callbacks=[best, LearningRateMonitor("step")],
    )
    model = Classifier()
    trainer.fit(model, Blobs())
    weights = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()
    if trainer.is_global_zero:
        print(f"\nvalidation loss {trainer.callback_metrics['val_loss']:.4f}, weights {weights[:16]}")


if __name__ == "__main__":
    main()
