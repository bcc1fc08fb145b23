"""A resume takes little more memory than the state that it loads, wherever that comes from."""

import pytest

from support.harness import JOBS, RESCUE_ONLY

REPLICATED = "ddp", "lightning", "trainer"
COMMON = "--ft-run-id", "large", "--shutdown-timeout", 300
FULL_SIZE = [*REPLICATED, "zero", "fsdp2", "fsdp1", "fsdp1-orig", "fsdp1-whole"]


def resume_from_each_source(job, kind, megabytes, ranks, other_ranks=None):
    """Yield each source's name, with the ranks' notes of the resume from it and of the training."""
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    launches = [
        (ranks, ("--ft-snapshot-budget", 100, "--ft-rescue", "off"), 2, 2),
        (ranks, RESCUE_ONLY, *((4, 4) if kind in REPLICATED else (3, 0))),
        *[(other_ranks, RESCUE_ONLY, 5, 0)] * bool(other_ranks),
    ]
    for count, flags, steps, killed_in in launches:
        before = len(job.notes("resumed"))
        job.start(*COMMON, *flags, JOBS / "large.py", kind, megabytes, steps, killed_in, ranks=count).finish(75)
        for event in job.events("resumed"):
            resumed = [each for each in job.notes("resumed")[before:] if each["step"] == event["step"]]
            assert len(resumed) == count
            yield event["origin"].split()[0], resumed, job.notes("stepped", ranks=count)


@pytest.mark.parametrize(
    ("kind", "megabytes", "ranks", "other_ranks"),
    [
        ("ddp", 96, 2, None),
        ("fsdp1", 96, 2, None),
        *(pytest.param(each, 96, 2, None, marks=pytest.mark.long) for each in ("lightning", "trainer")),
        *(
            pytest.param(
                each, 2048, 4, None if each == "zero" else 3, marks=[pytest.mark.long, pytest.mark.timeout(900)]
            )
            for each in FULL_SIZE
        ),
    ],
)
def test_a_resume_takes_at_most_a_quarter_more_memory_than_training(job, kind, megabytes, ranks, other_ranks):
    origins = []
    for origin, resumed, stepped in resume_from_each_source(job, kind, megabytes, ranks, other_ranks):
        origins.append(origin)
        peak, training = (max(each["peak"] for each in some) for some in (resumed, stepped))
        passing = max(each["peak"] - each["now"] for each in resumed)
        print(f"{kind}, {len(resumed)} ranks, {origin}: {peak} MB, of which {passing} pass. Training takes {training}")
        assert peak <= 1.25 * training
        # With the model on a GPU, this is the most that the host would need. What passes on the device is left out:
        # FSDP1 gathers weights, and with over two ranks DDP makes gradients to get its buckets back in order.
        if not (kind.startswith("fsdp1") or (kind in REPLICATED and len(resumed) > 2)):
            assert passing <= 0.1 * megabytes
    assert origins == [
        "snapshot",
        "checkpoint",
        *["rescued"] * (kind in REPLICATED),
        *["checkpoint"] * bool(other_ranks),
    ]


def test_under_fsdp1_a_node_resumes_from_its_own_snapshots_and_fetches_none(nodes, clean_outcome):
    fsdp1 = {
        "net": "from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp\n"
        "DistributedDataParallel = lambda net: Fsdp(net, device_id=torch.device('cpu'))",
        "end": "net = nn.ParameterList(net.parameters())",
    }
    at = {
        "entered": "note('mapped', has_fetched='ft-fetched' in open('/proc/self/maps').read())",
        "after_backward": "if (rank, attempt, step) == (1, 0, 4): die()",
    }
    nodes.will_train("--nnodes=2", "--ft-snapshot-budget=100", at=fsdp1 | at, epochs=1, batches=6, save_every=None)
    first, second = nodes.begin("first", "second")
    assert second.finish().outcome == clean_outcome(at=fsdp1, epochs=1, batches=6)
    assert [each["origin"] for each in first.finish().events("resumed")] == ["snapshot"]
    assert [each["has_fetched"] for each in first.notes("mapped")] == [False] * 4
