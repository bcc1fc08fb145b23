"""Real jobs write their frozen weights once, through restarts and the launcher's last save, and lose no change."""

import pytest
import torch

import ft_worker as ft
from ft_worker.checkpoint.reader import CheckpointReader
from support.disks import bytes_added
from support.harness import JOBS, RESCUE_ONLY

LAYER = 768 * 768 * 4  # bytes


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_the_base_is_written_again_only_when_it_has_changed(job, kind):
    script = JOBS / "frozen.py", kind
    job.run_unsupervised(*script, "clean", "{}")
    job.start("--max-restarts", 1, "--ft-snapshot-budget", 100, *script, "checkpoints", '{"0": 4, "1": 10}').finish(1)
    assert [(each["step"], each["origin"]) for each in job.events("resumed")] == [(4, "snapshot")]
    assert "saved step 10" in job.stderr
    for path in job.checkpoints.glob("step-00000010/frozen-*"):
        if CheckpointReader(path.parent, 2).pieces_in(path.name)[0][0] == "model.0.0.weight":  # the script has it too
            with open(path, "r+b") as file:
                file.write(b"rot")
    assert job.start(*script, "checkpoints", "{}").finish().stderr.count("has been repaired") == 2
    added = bytes_added(job.checkpoints)
    assert {step: size // LAYER for step, size in added.items() if size > LAYER / 8} == {2: 2, 8: 2}
    assert list(added) == [2, 4, 6, 8, 10, 12]
    found, clean = (ft.load_checkpoint(job.folder / each) for each in ("checkpoints", "clean"))
    torch.testing.assert_close(found["model"], clean["model"], rtol=0, atol=0)


def test_the_launchers_save_of_a_rescued_state_shares_the_base_too(job):
    script = JOBS / "frozen.py", "ddp"
    job.start("--max-restarts", 0, *RESCUE_ONLY, *script, "checkpoints", '{"rank 1": 5}').finish(1)
    assert {step: size // LAYER for step, size in bytes_added(job.checkpoints).items()} == {2: 2, 4: 0, 5: 0}
    job.start(*script, "checkpoints", "{}").finish().run_unsupervised(*script, "clean", "{}")
    found, clean = (ft.load_checkpoint(job.folder / each) for each in ("checkpoints", "clean"))
    torch.testing.assert_close(found["model"], clean["model"], rtol=0, atol=0)
