"""Layers that a job unfreezes as it goes, and the groups that it adds for them, come through kills on several ranks."""

import json

import pytest

from support.harness import FTCTL, TOY

FREEZE = "net[0].requires_grad_(False)"
HEAD = "optimizer = torch.optim.AdamW(net[1:].parameters(), 0.01); "
HEAD += "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"
ADD = "if step == 4: optimizer.add_param_group({'params': net[0].requires_grad_().parameters(), 'lr': 0.02})"
SHARD = "from torch.distributed.fsdp import fully_shard; DistributedDataParallel = fully_shard"
WHOLE = "digest = lambda *all, old=digest: old(*(getattr(x, '_local_tensor', x) for x in all))"
SETUPS = {
    "frozen before DDP": {"at": {"net": FREEZE, "optimizer": HEAD}},
    "frozen after DDP": {"at": {"optimizer": f"{FREEZE}; {HEAD}"}, "ddp": {"find_unused_parameters": True}},
    "FSDP2": {"at": {"net": f"{FREEZE}; {SHARD}", "optimizer": HEAD, "end": WHOLE}},
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.long] * (each != "frozen before DDP")) for each in SETUPS]
)
def test_a_layer_that_is_unfrozen_resumes_from_memory_to_the_same_bits(make_job, name):
    options = SETUPS[name] | {"at": SETUPS[name]["at"] | {"after_step": ADD}, "save_every": None, "batches": 6}
    clean = make_job("clean").train(**options).finish()
    job = make_job("job").train("--ft-inject", "kill:rank=1:step=5,kill:rank=0:step=9", **options).finish()
    assert [each["step"] > 0 for each in job.events("resumed")] == [True, True]
    assert job.outcome == clean.outcome
    assert ("DDP does not all-reduce" in job.stderr) == (name == "frozen before DDP")


@pytest.mark.long
@pytest.mark.parametrize("name", ["frozen before DDP", "frozen after DDP"])
def test_it_is_rescued_on_three_ranks_too(make_job, name):
    options = SETUPS[name] | {"at": SETUPS[name]["at"] | {"after_step": ADD}, "save_every": None, "batches": 6}
    clean = make_job("clean").train(ranks=3, **options).finish()
    flags = "--ft-snapshot-budget", 0, "--ft-inject", "kill:rank=1:step=5,kill:rank=0:step=9"
    job = make_job("job").train(*flags, ranks=3, **options).finish()
    assert ["rescued" in each["origin"] for each in job.events("resumed")] == [True, True]
    assert job.outcome == clean.outcome


@pytest.mark.long
def test_a_drill_knows_an_optimizer_that_has_gained_a_group(job):
    script = job.write("toy.py", TOY.read_text().replace('"notes.jsonl"', 'settings["folder"] + ".notes"'))
    at = SETUPS["frozen before DDP"]["at"] | {"after_step": ADD.replace("4", "1")}
    settings = json.dumps({"at": at, "folder": "{dir}/checkpoints"})
    job.execute(*FTCTL, "drill", "--faults", 2, "--", "--nproc-per-node", 2, script, settings).finish()
    assert job.stdout.splitlines()[-1].startswith("Identical")
