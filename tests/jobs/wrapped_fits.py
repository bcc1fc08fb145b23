"""Unchanged Lightning and Trainer scripts on two ranks, with optimizers that wrap others.

Its argument is JSON: "framework", "optimizer", "faults" as `note_step` takes them, and the step of a "flip" on rank 1.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from unchanged_notes import note_end, note_step
from wrapping import Lookahead, Sam

SETTINGS = json.loads(sys.argv[1])


class Averaged(PostLocalSGDOptimizer):
    defaults = {}  # noqa: RUF012

    def step(self, closure=None):
        loss = closure() if closure else None
        super().step()
        return loss


def make_optimizer(parameters):
    adam, parameters = torch.optim.Adam, list(parameters)
    return {
        "lookahead": lambda: Lookahead(adam(parameters, 0.01)),
        "sam": lambda: Sam(parameters, adam, lr=0.01),
        "zero": lambda: Lookahead(ZeroRedundancyOptimizer(parameters, adam, lr=0.01)),
        "local": lambda: Averaged(adam(parameters, 0.01), PeriodicModelAverager(period=4, warmup_steps=5)),
    }[SETTINGS["optimizer"]]()


def before_step(net, step):
    note_step(step, SETTINGS)
    if (step, dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT")) == (SETTINGS.get("flip"), 1, "0"):
        net[0].weight.data.view(torch.int32)[-1, -1] ^= 1 << 12


torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
data = [{"x": torch.randn(8), "y": torch.randn(1)} for _ in range(64)]

if SETTINGS["framework"] == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def on_train_start(self):
            if SETTINGS["optimizer"] == "local":
                self.trainer.strategy.model.register_comm_hook(
                    PostLocalSGDState(None, None, 5, False), post_localSGD_hook
                )

        def on_train_batch_start(self, *_):
            before_step(net, self.global_step + 1)

        def training_step(self, batch, _):
            return (self.net(batch["x"]) - batch["y"]).square().mean()

        def configure_optimizers(self):
            optimizer = make_optimizer(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, 4, shuffle=True))
    note_end(net, trainer.global_step, rank=dist.get_rank())
else:
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, y):
            return {"loss": (self.net(x) - y).square().mean()}

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, _arguments, state, *_, **__):
            before_step(net, state.global_step + 1)

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=3, **quiet)
    optimizers = make_optimizer(net.parameters()), None
    trainer = transformers.Trainer(Model(), arguments, train_dataset=data, optimizers=optimizers, callbacks=[Faults()])
    trainer.train()
    note_end(net, trainer.state.global_step, rank=dist.get_rank())
