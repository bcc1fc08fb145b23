"""An unchanged Lightning or Trainer script that writes checkpoints of its own, and resumes from its newest."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch

STEPS, EVERY = 12, 2


def at_step(step):
    """The test holds the job before each of the steps that it has made a file for."""
    while Path(f"hold-{step}").exists():
        Path(f"held-{step}").touch()
        time.sleep(0.005)
    if step == 4:  # so that there is a state to go back to
        from ft_worker import active_session

        active_session.session.ask_to_save()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

        def training_step(self, batch):
            at_step(self.global_step + 1)
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    lightning.seed_everything(0)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        "own", "{step}", every_n_train_steps=EVERY, save_top_k=-1, save_last=True
    )
    logger = lightning.pytorch.loggers.CSVLogger("csv", flush_logs_every_n_steps=1)
    options = {"accelerator": "cpu", "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(max_steps=STEPS, callbacks=[saver], logger=logger, **options)
    loader = torch.utils.data.DataLoader(torch.randn(20, 4), 4, shuffle=True)
    trainer.fit(model := Module(), loader, ckpt_path=os.environ.get("CKPT_PATH", "last"))
    return model


def with_trainer():
    from transformers.trainer_utils import get_last_checkpoint

    from support.hf_trainings import make_trainer

    last = get_last_checkpoint("own") if os.path.isdir("own") else None
    options = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": EVERY, "save_total_limit": 2}
    trainer = make_trainer("own", lambda event, step: event == "step" and at_step(step), **options)
    trainer.train(resume_from_checkpoint=last)
    return trainer.model


model = {"lightning": with_lightning, "trainer": with_trainer}[sys.argv[1]]()
weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
Path("weights.json").write_text(json.dumps(hashlib.sha256(weights).hexdigest()))
