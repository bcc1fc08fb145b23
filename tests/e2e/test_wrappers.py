"""Optimizers that wrap others come through kills on two ranks, under Run, Lightning and Trainer."""

import json

import pytest

from support.harness import DISK_ONLY, JOBS, RESCUE_ONLY, TORCHRUN

pytestmark = pytest.mark.long
AROUND = "from wrapping import *; optimizer = {}; scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"
WRAPPERS = {
    "Lookahead": {"optimizer": AROUND.format("Lookahead(optimizer)")},
    "SAM": {
        "optimizer": AROUND.format("Sam(list(net.parameters()), torch.optim.AdamW, lr=0.01)")
        + "; optimizer.step = optimizer.second_step",
        "before_backward": "loss.backward(); optimizer.first_step(); loss = (model(x) - y).square().mean()",
    },
    "FSDP2": {
        "net": "from torch.distributed.fsdp import fully_shard; DistributedDataParallel = fully_shard",
        "optimizer": AROUND.format("Lookahead(optimizer)"),
        "end": "digest = lambda *all, old=digest: old(*(getattr(x, '_local_tensor', x) for x in all))",
    },
}


@pytest.mark.parametrize(
    ("name", "flags", "origin"),
    [
        ("Lookahead", RESCUE_ONLY, "rescued"),
        ("Lookahead", DISK_ONLY, "checkpoint"),
        ("SAM", (), "snapshot"),
        ("FSDP2", (), "snapshot"),
    ],
)
def test_a_wrapper_resumes_under_run(job, clean_outcome, name, flags, origin):
    point = "after_backward" if name == "SAM" else "before_backward"
    kills = {point: "if (rank, attempt, step) in ((1, 0, 9), (0, 1, 18)): run._session._saver.wait(); die()"}
    job.train(*flags, at=WRAPPERS[name] | kills)
    assert job.finish().outcome == clean_outcome(at=WRAPPERS[name])
    assert [each["origin"].split()[0] for each in job.events("resumed")] == [origin] * 2


@pytest.mark.parametrize(
    ("framework", "optimizer"),
    [("lightning", "local"), ("lightning", "sam"), ("lightning", "zero"), ("trainer", "lookahead")],
)
def test_an_unchanged_fit_resumes_with_a_wrapper_and_undoes_a_flipped_bit(make_job, framework, optimizer):
    def fit(name, launcher=None, **more):
        settings = json.dumps({"framework": framework, "optimizer": optimizer, **more})
        job = make_job(name).start(JOBS / "wrapped_fits.py", settings, **({"launcher": launcher} if launcher else {}))
        return job.finish(), {each["rank"]: (each["step"], each["weights"]) for each in job.notes("done")}

    flips = optimizer in ("sam", "lookahead")
    job, outcome = fit("job", faults={"1 8": "SIGKILL", "0 15": "SIGKILL"}, flip=3 if flips else None)
    assert outcome == fit("clean", TORCHRUN)[1]
    assert len(job.events("rolled_back")) <= flips
    assert job.events("resumed")[-1]["step"] >= 12
