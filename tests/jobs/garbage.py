"""A regression on 200 batches a rank, of which some are garbage, in each of the ways to train.

Its argument is JSON. "garbage" has the first and the last such batch, counted from 1, and is only on the last rank.
"faults" has a signal's name by rank and step.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from unchanged_notes import note_end, note_step

import ft_worker as ft

SETTINGS = json.loads(sys.argv[1])
WAY, STEPS, BATCH, RANKS = SETTINGS.get("way", "ddp"), SETTINGS.get("steps", 60), 32, int(os.environ["WORLD_SIZE"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.05), nn.Linear(16, 2))

    def forward(self, x, y, boost):
        loss = (self.layers(x).float() - y).square().mean()
        return {"loss": loss + (loss - loss.detach()) * boost.max()}  # which raises the gradients, and not the loss


def make_rows():
    """`Trainer` deals out whole batches, and the others single rows."""
    first, last = SETTINGS.get("garbage", (0, 0))
    teacher, rows = torch.randn(8, 2), []
    for at, x in enumerate(torch.randn(200 * BATCH * RANKS, 8)):
        is_last = (at // BATCH if WAY == "trainer" else at) % RANKS == RANKS - 1
        is_garbage = is_last and first <= at // (BATCH * RANKS) + 1 <= last
        boost = SETTINGS.get("boost", 0) * is_garbage
        rows.append({"x": x, "y": x @ teacher + 30 * (is_garbage and not boost), "boost": torch.tensor(float(boost))})
    return rows


def with_run():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(net) if WAY == "fsdp" else nn.parallel.DistributedDataParallel(net)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.02), torch.amp.GradScaler("cpu", enabled=WAY == "fp16")
    scaler.set_growth_interval(3)
    loader = DataLoader(rows, BATCH, sampler=ft.ResumableDistributedSampler(rows, shuffle=False))
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    with ft.Run("checkpoints", state, save_every=SETTINGS.get("save_every"), keep=1) as run:
        for batch in run.batches(loader):
            note_step(run.step + 1, SETTINGS)
            with torch.autocast("cpu", torch.float16, enabled=WAY == "fp16"):
                loss = model(**batch)["loss"]
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if run.step == SETTINGS.get("save_at"):
                run.save(wait=True)
            if run.step == STEPS:
                break
    if WAY == "fsdp":
        whole = Net()
        whole.load_state_dict({key: each.full_tensor() for key, each in net.state_dict().items()})
        return whole, run.step
    return net, run.step


def with_lightning():
    import pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            note_step(self.global_step + 1, SETTINGS)
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=STEPS, gradient_clip_val=1.0, use_distributed_sampler=False, devices=RANKS, **quiet)
    sampler = torch.utils.data.DistributedSampler(rows, RANKS, int(os.environ["RANK"]), shuffle=False)
    trainer.fit(Model(), DataLoader(rows, BATCH, sampler=sampler))
    return net, trainer.global_step


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Notes(TrainerCallback):
        def on_step_begin(self, _args, state, *_, **__):
            note_step(state.global_step + 1, SETTINGS)

    usual = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    usual |= {"learning_rate": 0.02, "lr_scheduler_type": "constant", "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments("out", disable_tqdm=True, report_to="none", **usual)
    return net, Trainer(net, args=arguments, train_dataset=rows, callbacks=[Notes()]).train().global_step


torch.manual_seed(0)
net, rows = Net(), make_rows()
trained, step = {"lightning": with_lightning, "trainer": with_trainer}.get(WAY, with_run)()
note_end(trained, step, loss=trained.eval()(**torch.utils.data.default_collate(rows[-256:]))["loss"].item())
