"""Whole jobs that go back and skip batches: their bits, their drill, their report and their frameworks' logs."""

import csv
import json
import shutil

import pytest

from support.charts import chart_in
from support.harness import DISK_ONLY, FTCTL, TOY
from support.wandb_server import WandbServer

pytestmark = pytest.mark.long

GO_BACK = """
from ft_worker import active_session
from ft_worker.checkpoint.rollbacks import Rollback
def go_back_at(step, from_step, to_step, skip):
    if step == from_step and not active_session.session.rollbacks:
        active_session.session.ask_to_roll_back(Rollback("spike", step, to_step, skip))
"""
# It skips the last batch of the first epoch, and three of the second.
SKIPPING = {"start": GO_BACK, "after_step": "go_back_at(step, 14, 11, 4)"}


def final_states(job):
    states = {each["rank"]: each["state"] for each in job.notes("done")}
    (job.folder / "notes.jsonl").unlink()
    return states


def test_a_skip_gives_the_same_bits_after_kills_and_from_a_copy_of_an_earlier_checkpoint(job):
    job.train(at=SKIPPING, save_every=1, keep=30).finish()
    before = {(each["rank"], each["step"]): each["ids"] for each in job.notes("step", attempt=0)}
    after = {(each["rank"], each["step"]): each["ids"] for each in job.notes("step", attempt=1)}
    assert sorted(step for rank, step in after if rank == 0) == list(range(12, 21))
    assert [each["samples"][:4] for each in job.events("skipped", rank=1)] == [before[1, 12], before[1, 13]]
    assert "ft: skipped batches 0 to 2 of epoch 1, after step 11.\n" in job.stderr
    whole = final_states(job)
    report = json.loads(job.execute(*FTCTL, "report", "logs", "--json").finish().stdout)
    assert [each["count"] for each in report["skips"]] == [1, 3] and report["rollbacks"][0]["cost"] > 0
    assert [each["step"] for each in report["losses"]] == list(range(1, 21))

    kills = SKIPPING | {"before_backward": "if (rank, attempt, step) in [(0, 1, 12), (1, 2, 13)]: die()"}
    assert final_states(job.train(at=kills, folder="killed").finish()) == whole
    assert len(job.events("fault")) == 2

    job.train(*DISK_ONLY, at=SKIPPING | {"entered": "attempt and die(signal.SIGTERM)"}, folder="stopped").finish(75)
    (checkpoint,) = job.folder.glob("stopped/step-*11")
    shutil.copytree(checkpoint, job.folder / "copy" / checkpoint.name)
    assert final_states(job.train(at=SKIPPING, folder="copy").finish()) == whole
    assert not job.events("rolled_back")


def test_a_drill_finds_a_job_that_goes_back_and_skips_identical(job):
    script = job.write("toy.py", TOY.read_text().replace('"notes.jsonl"', 'settings["folder"] + ".notes"'))
    settings = json.dumps({"at": SKIPPING, "folder": "{dir}/checkpoints"})
    job.execute(*FTCTL, "drill", "--faults", 4, "--", "--nproc-per-node", 2, script, settings).finish()
    assert job.stdout.splitlines()[-1].endswith("match the clean run's in all 20 steps.")


# The loss of each batch is its number.
FIT = f"""{GO_BACK}
import os, sys, torch, wandb
def after_step(step, writer):
    writer.flush()
    step == 8 and active_session.session.ask_to_save()
    go_back_at(step, 12, int(sys.argv[1]), 3)
from ft_worker.training import exits
# So that the server has all rows:
exits.after_rollback = lambda *each, go=exits.after_rollback: (wandb.finish(exit_code=1), go(*each))
class Net(torch.nn.Linear):
    def forward(self, x):
        return {{"loss": 0 * super().forward(x).sum() + x.sum()}}
data = [{{"x": torch.tensor([float(each)])}} for each in range(1, 21)]
"""
LIGHTNING = f"""{FIT}
import lightning
from lightning.pytorch import loggers
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(1, 1)
    def training_step(self, batch):
        self.log("train/loss", loss := self.net(**batch)["loss"])
        return loss
    def on_train_batch_end(self, *_):
        after_step(self.global_step, self.loggers[0].experiment)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
logs = [loggers.TensorBoardLogger("out", "runs"), loggers.CSVLogger("out", "csv"), loggers.WandbLogger()]
trainer = lightning.Trainer(
    logger=logs, max_epochs=1, log_every_n_steps=1, enable_progress_bar=False, enable_checkpointing=False
)
trainer.fit(Model(), torch.utils.data.DataLoader(data))
"""
TRAINER = f"""{FIT}
import transformers
class Ask(transformers.TrainerCallback):
    def on_step_end(self, _args, state, *_, **__):
        after_step(state.global_step, sys.stdout)
options = dict(logging_steps=1, num_train_epochs=1, per_device_train_batch_size=1, use_cpu=True, save_strategy="no")
options.update(report_to=["tensorboard", "wandb"], train_sampling_strategy="sequential")
arguments = transformers.TrainingArguments("out", **options)
transformers.Trainer(Net(1, 1), arguments, train_dataset=data, callbacks=[Ask()]).train()
"""


@pytest.mark.parametrize("to_step", [8, 0])
@pytest.mark.parametrize("script", [LIGHTNING, TRAINER], ids=["lightning", "trainer"])
def test_a_frameworks_logs_have_the_repaired_steps_in_place_of_the_abandoned_ones(job, script, to_step):
    with WandbServer() as server:
        job.env |= server.variables
        job.start(job.write("train.py", script), to_step, ranks=1).finish()
    expected = [each for each in range(1, 21) if not to_step < each <= to_step + 3]
    (board,) = job.folder.glob("out/runs/*")
    assert [value for tag, _, value in chart_in(board) if tag == "train/loss"] == expected
    assert server.only_run.values("train/loss")[to_step == 0 :] == expected  # wandb cannot rewind to before its row 0
    if script == LIGHTNING:
        (path,) = job.folder.glob("out/csv/*/metrics.csv")
        assert [float(row["train/loss"]) for row in csv.DictReader(path.read_text().splitlines())] == expected
