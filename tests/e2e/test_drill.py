"""Whole drills."""

import json

from support.harness import FTCTL, JOBS, TOY

BY_HAND = JOBS / "by_hand.py"


def test_a_script_that_uses_run_is_identical_and_each_fault_has_its_cost(job):
    script = job.write("toy.py", TOY.read_text().replace('"notes.jsonl"', 'settings["folder"] + ".notes"'))
    settings = json.dumps({"at": {}, "folder": "{dir}/checkpoints"})
    job.execute(*FTCTL, "drill", "--faults", 2, "--", "--nproc-per-node", 2, script, settings).finish()
    lines = job.stdout.splitlines()
    assert lines[-1].startswith("Identical: the parameters, optimizer state and sample order match")
    assert [line.split()[0] for line in lines[4:7]] == ["fault", "kill", "kill"], job.stdout
    assert "kill in a save" in job.stdout
    assert sorted(each.name for each in job.folder.iterdir()) == ["ft_drills", "stderr", "stdout", "toy.py"]


def test_an_unchanged_script_that_forgets_its_rng_is_told_so(job):
    script = job.write("train.py", BY_HAND.read_text())
    job.execute(*FTCTL, "drill", "--faults", 1, "--chdir", "--", script, "--forget", "rng").finish(1)
    assert "Different from step 9 on, after the resume from step 8" in job.stdout
    assert job.stdout.splitlines()[-1].startswith("Likely cause: RNG not restored. torch's")
    assert not (job.folder / "saved.pt").exists()
