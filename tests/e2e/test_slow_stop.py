"""A stop on a disk that is slow or hung: it loses no step if there is time, and the fewest if there is not."""

import os
import signal

import pytest

from support import harness
from support.disks import Disk
from support.slow_saves import HEAVY, SCALED_LAUNCHER, SHORT_GRACE, SIZE

ENDLESS = {"epochs": 10**6, "save_every": None}
SLOWLY = {"after_step": "time.sleep(0.05)"}
LONG_SAVE = 2 * SHORT_GRACE
# Its own checkpoint at step 3 takes longer than a silent save is waited for.
LIGHTNING = """
    import lightning as L, time, torch
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.ballast = torch.nn.ParameterList(torch.nn.Parameter(torch.rand(1 << 17), False) for _ in range(24))
        def training_step(self, batch):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    class InPlace(L.pytorch.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            with open(path, "wb") as file:
                torch.save(checkpoint, file)
    own = L.pytorch.callbacks.ModelCheckpoint("checkpoints", "own", every_n_train_steps=3)
    trainer = L.Trainer(max_steps=99, callbacks=own, plugins=InPlace(), logger=False, accelerator="cpu")
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(99, 1)))
"""
TRAINER = """
    import torch, transformers
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.ballast = torch.nn.ParameterList(torch.nn.Parameter(torch.rand(1 << 17), False) for _ in range(24))
        def forward(self, x):
            return {"loss": self.layer(x).sum()}
    arguments = transformers.TrainingArguments("checkpoints", max_steps=99, save_steps=3, use_cpu=True, report_to=[])
    transformers.Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(1)}] * 800).train()
"""


@pytest.fixture
def scaled(monkeypatch):
    monkeypatch.setattr(harness, "LAUNCHER", SCALED_LAUNCHER)  # so that it is forked too
    return {"launcher": SCALED_LAUNCHER}


@pytest.fixture
def disk(job):
    with Disk(job.checkpoints) as disk:
        yield disk
        disk.throttle(None)


@pytest.fixture
def shared_disk(nodes):
    with Disk(nodes.checkpoints) as disk:
        yield disk
        disk.throttle(None)


def last_step(job):
    return job.notes("step")[-1]["step"]


def saves(job):
    return [(each["step"], each.get("is_from_launcher", False)) for each in job.events("saved")]


def test_a_stop_drops_an_earlier_save_that_has_just_begun_and_waits_for_its_own(job, disk, scaled):
    disk.throttle(SIZE / LONG_SAVE)
    job.train(at=HEAVY, save_every=2, **scaled).wait_for_note("step", 2, step=4)  # which waits for the save of step 2
    job.process.terminate()
    assert "To resume from step 4," in job.finish(75).last_line
    assert (saves(job), last_step(job), job.events("save_failed")) == ([(4, False)], 4, [])
    assert disk.written < 1.6 * SIZE
    assert job.stderr.count("the stop waits for a save") == 1
    assert sorted(os.listdir(job.checkpoints)) == [".ft-lock", "step-00000004"]


def test_a_stop_on_a_hung_disk_ends_and_keeps_the_last_checkpoint(job, disk, scaled):
    job.train(at={"after_step": "step == 7 and pause()"}, ranks=1, **scaled).wait_for_event("saved")
    job.wait_for_pause()
    disk.throttle(0)
    job.process.terminate()
    job.wait_for_event("stop_requested")
    job.wait_for(lambda: job.go_on().has_ended())
    assert "To resume from step 5," in job.finish(75).last_line
    assert "killed rank 0: the save makes no progress" in job.stderr
    assert len(job.events("save_failed")) == 1


def test_with_too_short_a_timeout_the_job_says_so_once_and_finishes_the_save_that_is_under_way(job, disk):
    disk.throttle(SIZE / 6)
    at = {"before_backward": "if step == 4: run._session._saver.wait(); pause()"}
    job.train("--shutdown-timeout", 5, at=HEAVY | at, save_every=3, ranks=1).wait_for_pause()
    before = disk.written
    job.go_on().wait_for(lambda: disk.written > before + 0.6 * SIZE)
    job.process.terminate()
    assert "To resume from step 6," in job.finish(75).last_line
    assert job.stderr.count("and --shutdown-timeout gives a stop 5 s") == 1
    assert job.events("warning")[0]["time"] < job.events("stop_requested")[0]["time"]
    disk.throttle(None)
    job.train("--shutdown-timeout", 5, at=HEAVY, ranks=1).finish()
    assert "gives a stop 5 s" in job.stderr, "the next launch does not know how long a save took"


def test_the_launcher_goes_on_from_what_killed_ranks_have_written(job, disk, scaled, clean_outcome):
    disk.throttle(SIZE / LONG_SAVE)
    job.train(at=HEAVY | {"after_step": "step == 3 and die(signal.SIGTERM)"}, save_every=None, **scaled)
    job.wait_for(lambda: disk.written > 0.4 * SIZE)
    job.signal_rank(1)
    assert saves(job.finish(75)) == [(last_step(job), True)]
    assert disk.written < 1.2 * SIZE
    disk.throttle(None)
    assert job.train(at=HEAVY).finish().outcome == clean_outcome(at=HEAVY)


@pytest.mark.long
def test_the_launchers_of_two_nodes_go_on_from_what_their_ranks_have_written(nodes, shared_disk, scaled, clean_outcome):
    shared_disk.throttle(SIZE / (2 * LONG_SAVE))
    nodes.will_train("--nnodes=2", at=HEAVY | {"after_step": "step == 3 and die(signal.SIGTERM)"}, save_every=None)
    first, second = (nodes.start(nodes.new(name), **scaled) for name in ("first", "second"))
    first.wait_for(lambda: shared_disk.written > 0.4 * SIZE)
    for each in (first, second):
        each.signal_rank(0)
    assert saves(first.finish(75)) == saves(second.finish(75)) == [(last_step(first), True)]
    assert shared_disk.written < 1.2 * SIZE
    shared_disk.throttle(None)
    nodes.will_train("--nnodes=2", at=HEAVY)
    for each in [nodes.launch(each) for each in (first, second)]:
        assert each.finish().outcome == clean_outcome(at=HEAVY)


@pytest.mark.long
def test_a_node_that_is_done_and_a_spare_wait_for_the_slowest_node(nodes, shared_disk, scaled):
    shared_disk.throttle(SIZE / (3 * LONG_SAVE))
    only_on_rank_1 = {
        "run": f"state['own'] = nn.ParameterList(torch.rand(1 << 17 if rank else 1) for _ in range({SIZE >> 19}))"
    }
    nodes.will_train("--nnodes=2", at=only_on_rank_1 | SLOWLY, **ENDLESS)
    first, *others = [nodes.start(nodes.new(name), **scaled) for name in ("first", "second", "spare")]
    first.wait_for_note("step", step=3)
    first.process.send_signal(signal.SIGUSR1)
    for each in (first, *others):
        each.finish(75)
        assert f"To resume from step {last_step(first)}," in each.last_line
    assert saves(first) == [(last_step(first), False)]


@pytest.mark.long
def test_in_a_long_step_the_launchers_own_save_gets_the_time_that_it_needs(job, disk, scaled):
    disk.throttle(SIZE / LONG_SAVE)
    at = HEAVY | {"before_backward": "step == 2 and pause()"}
    job.train(at=at, save_every=None, **scaled).wait_for_pause(2)
    job.process.send_signal(signal.SIGINT)
    assert saves(job.finish(130)) == [(1, True)]


@pytest.mark.long
@pytest.mark.parametrize("script", [LIGHTNING, TRAINER], ids=["Lightning", "Trainer"])
def test_a_stop_waits_for_a_frameworks_own_checkpoint(job, disk, scaled, script):
    disk.throttle(SIZE / (2 * LONG_SAVE))
    job.start(job.write("train.py", script), ranks=1, **scaled).wait_for(lambda: disk.written > 0.05 * SIZE)
    job.process.terminate()
    assert saves(job.finish(75)) == [(3, False)]


@pytest.mark.long
def test_with_default_settings_sigterm_waits_for_a_save_of_a_minute(job, disk):
    disk.throttle(SIZE / 60)
    job.train(at=HEAVY | SLOWLY, **ENDLESS).wait_for_note("step", step=3)
    job.process.terminate()
    assert saves(job.finish(75)) == [(last_step(job), False)]


def test_a_script_without_run_is_killed_when_the_default_grace_period_is_over(job, scaled):
    script = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nprint('ready')\n"
    script += "while True: open('own', 'wb').write(bytes(1 << 20)); time.sleep(0.2)"
    job.start(job.write("own.py", script), ranks=1, **scaled).wait_for(lambda: job.stdout)
    job.process.terminate()
    assert f"the grace period of {SHORT_GRACE:g} s is over" in job.finish(75).stderr
