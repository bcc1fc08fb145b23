"""A Lightning script with no line for fault tolerance. It resumes exactly, although each start names a new folder.

ft_launcher --nproc-per-node 2 examples/lightning_timed_checkpoints.py
ft_launcher --nproc-per-node 1 examples/lightning_timed_checkpoints.py --devices 2    # Lightning starts the ranks
"""

import argparse
import hashlib
import os
import uuid
from datetime import timedelta

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Denoiser(L.LightningModule):
    def __init__(self, width: int = 32, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 16))

    def loss(self, clean):
        return nn.functional.mse_loss(self.net(clean + 0.3 * torch.randn_like(clean)).float(), clean)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=os.environ.get("LOCAL_WORLD_SIZE", "1"))
    parser.add_argument("--strategy", default="auto")
    options = parser.parse_args()
    L.seed_everything(0)
    waves = torch.sin(torch.arange(16) * torch.rand(768, 1) + 6 * torch.rand(768, 1))
    train, held_out = TensorDataset(waves[:640]), TensorDataset(waves[640:])
    on_gpu = torch.cuda.device_count() >= options.devices
    folder = f"outputs/{uuid.uuid4().hex[:8]}"
    best = ModelCheckpoint(f"{folder}/best", monitor="val_loss")
    trainer = L.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=options.devices,
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        strategy=options.strategy,
        precision="16-mixed" if on_gpu else "bf16-mixed",
        gradient_clip_val=0.5,
        max_epochs=3,
        val_check_interval=8,
        log_every_n_steps=1,
        logger=CSVLogger(folder, name="log"),
        callbacks=[best, ModelCheckpoint(f"{folder}/timed", train_time_interval=timedelta(seconds=0.2))],
    )
    model = Denoiser()
    trainer.fit(model, DataLoader(train, batch_size=16, shuffle=True), DataLoader(held_out, batch_size=32))
    weights = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()
    if trainer.is_global_zero:
        print(f"\nvalidation loss {trainer.callback_metrics['val_loss']:.4f}, weights {weights[:16]}")


if __name__ == "__main__":
    main()
