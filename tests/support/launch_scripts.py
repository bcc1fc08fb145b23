"""Source for scripts and cells that hand a training to `ft_supervisor.launch` or to submitit."""

import json

from support.harness import TOY

# The toy job leaves by `os._exit` only on the CPU.
_RETURNS = {"end": "device = torch.device('meta')"}
TOY_FUNCTION = f"""
import os, runpy, sys
import ft_supervisor

def toy(settings):
    import torch, ft_worker
    from ft_worker import Run
    sys.argv[1:] = [settings]
    return runpy.run_path({str(TOY)!r})["run"].step
"""
LIGHTNING_FUNCTION = """
import dataclasses, hashlib, json, os, signal, sys, time
import lightning, torch
import ft_supervisor

@dataclasses.dataclass
class Config:
    weight: float = 1.0

class Model(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def training_step(self, batch, _):
        step, rank = self.global_step + 1, self.global_rank
        with open("notes.jsonl", "a") as notes:
            print(json.dumps({"kind": "step", "rank": rank, "step": step}), file=notes)
        if step == 5 and rank == 1 and os.path.exists("kill"):
            os.remove("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        while step == 12 and os.path.exists("pause"):
            time.sleep(0.01)
        return self.net(batch[0]).square().mean() * self.hparams.config.weight

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def fit(config):
    torch.set_num_threads(1)
    lightning.seed_everything(0)
    model, data = Model(config), torch.utils.data.TensorDataset(torch.randn(64, 4))
    devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, num_nodes=nodes, strategy="ddp", max_epochs=3, enable_progress_bar=False
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, 4, shuffle=True))
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()
"""


def toy_settings(at, **settings):
    return json.dumps({"at": _RETURNS | at, **settings})
