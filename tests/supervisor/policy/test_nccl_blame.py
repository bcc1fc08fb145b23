"""Under NCCL the verdict names the right rank, or is unsure. The texts are NCCL's and torch's own."""

import signal
from dataclasses import replace

import pytest

from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport, NodeTimers
from ft_supervisor.policy.attribution import Evidence, RankError
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.samples import Collective, StackSample, ThreadStack
from ft_supervisor.policy.updates import CollectEvidence, CreateJob, JobTerms, KeepRunning, NodeDesc

C10D = "/site-packages/torch/distributed/distributed_c10d.py"
ABORTED = "NCCL communicator was aborted on rank 2. "
SNAPSHOTS = "a communicator has failed, and the state on the device cannot be trusted"
TIMED_OUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE"
NETWORK = "NCCL error: remote process exited or there was a network error, NCCL version 2.28.9"


def op(group, number=7, name="all_reduce", **fields):
    return Collective(f"nccl:{name}", group, number, fields.pop("shapes", ""), **fields)


def waits(*pending, groups=(), **fields):
    return StackSample(pending=pending, groups={f"nccl:{each}": 6 for each in groups}, uses_nccl=True, **fields)


def inside(*frames, **fields):
    return StackSample((ThreadStack("MainThread", (("train.py", 9, "main"), *frames)),), uses_nccl=True, **fields)


def raised(text):
    return {"status": 1, "error": RankError("DistBackendError", text, "train.py:9", "", 1.0, 1)}


def analyse(ranks, waited=5.0, passed=None, active_at=()):
    """Each rank is a node, which one certain fault takes out of the job."""
    job, reports = JobState(CreateJob(JobTerms(1, "", 1, 9), NodeDesc("0", "0", 1)), 1), {}
    for number, rank in enumerate(ranks):
        rank = Evidence(number, 10 + number, **(rank if isinstance(rank, dict) else {"stack_sample": rank}))
        own = [passed] if passed and (passed.kind == "collective" or passed.rank == number) else []
        timers = NodeTimers([], own, 0.0, active_at=dict(active_at).get(number, 0.0)) if passed else None
        state = "failed" if rank.status else "running"
        found = [replace(rank, node=str(number))]
        reports[str(number)] = NodeReport(found, state, 9000, 9003, progress_at=9000 - waited, timers=timers)
    thorough = CollectEvidence("failure", has_been_thorough=True)
    return FaultAnalysis(job, reports, thorough, AnalysisRules(node_faults=1), 9003).outcome()


def verdict(*arguments, **options):
    result = analyse(*arguments, **options)
    assert result.is_cordoned == result.fault.is_certain
    return result.fault.culprit.rank, result.fault.diagnosis, result.fault.is_certain


def deadlock(*samples):
    return verdict(samples, passed=Deadline(len(samples) - 1, "collective", 0.0, 60.0))


@pytest.mark.parametrize("text", [ABORTED, SNAPSHOTS])
def test_a_rank_whose_communicator_was_aborted_is_a_victim(text):
    assert verdict([waits(op("0")), inside(), raised(text)], waited=660) == (1, "hang", True)
    assert verdict([waits(op("0"), nccl_error="TIMEOUT"), inside(), raised(text)]) == (1, "hang", True)
    assert verdict([waits(op("0")), inside(), raised(text)]) == (1, "hang", False)
    assert verdict([waits(op("0"), nccl_error="COMM_ERROR"), inside(), raised(text)]) == (2, "exception", False)
    assert verdict([raised(text), {"status": -signal.SIGSEGV}]) == (1, "signal", True)


def test_a_rank_that_the_watchdog_aborts_has_timed_out_only_if_it_has_waited_that_long():
    def aborted(**fields):
        return {"status": -signal.SIGABRT, "stack_sample": waits(op("0", **fields))}

    assert verdict([waits(op("0")), {"status": -signal.SIGABRT}, inside()]) == (1, "signal", True)
    assert verdict([waits(op("0")), aborted(), inside()]) == (1, "signal", False)
    assert verdict([waits(op("0")), aborted(timeout=6.0), inside()]) == (2, "hang", True)
    assert verdict([{"status": -signal.SIGABRT}] * 2) == (0, "signal", False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: device-side assert triggered", (0, "cuda_error", True)),
        (TIMED_OUT, (1, "hang", True)),
        ("timeout - timeout watchdog detected operation timeout", (1, "hang", True)),
        ("NCCL GroupEnd failed timed out after 600000 ms", (1, "hang", True)),
        ("Work timed out during finalize", (1, "hang", True)),
        (NETWORK, (0, "exception", False)),
        ("error - nccl hit async error: unhandled system error (run with NCCL_DEBUG=INFO", (0, "exception", False)),
        ("NCCL error: internal error - please report this issue to the NCCL developers", (0, "exception", False)),
        ("socketProgress: Connection closed by remote peer node-b<40412>", (0, "exception", False)),
    ],
)
def test_the_watchdogs_text_tells_a_culprit_from_a_victim(text, expected):
    assert verdict([raised(text) | {"status": -signal.SIGABRT}, inside()]) == expected


def test_an_error_that_the_watchdog_has_yet_to_act_on_is_a_hang_only_if_it_is_a_timeout():
    passed = Deadline(1, "nccl_error", 0.0, 2.0)
    assert verdict([inside(), waits(op("0"), nccl_error="COMM_ERROR")], passed=passed) == (1, "nccl_error", False)
    assert verdict([inside(), waits(op("0"), nccl_error="TIMEOUT")], passed=passed) == (0, "hang", True)


def mesh(*pending):
    """Ranks 0 and 1 are the group "tp0", and ranks 0 and 2 the group "dp0"."""
    groups = [("0", f"tp{rank // 2}", f"dp{rank % 2}") for rank in range(len(pending))]
    return [waits(each, groups=own) if each else waits(groups=own) for each, own in zip(pending, groups, strict=True)]


def test_waits_are_followed_across_groups():
    assert deadlock(*mesh(op("dp0"), op("dp1"), op("tp1"), None)) == (3, "hang", True)
    assert deadlock(*mesh(op("dp0"), op("dp1"), op("tp1"), op("tp1"))) == (2, "hang", False)
    assert deadlock(*mesh(op("dp0"), op("dp1"), op("tp1"), op("tp1", name="barrier"))) == (3, "mismatch", False)
    assert deadlock(*mesh(op("tp0"), op("dp1"), op("dp0"), op("tp1"))) == (0, "mismatch", False)
    assert deadlock(*mesh(op("tp0"), op("tp0"), None, op("tp1"), None, None))[::2] == (2, False)
    assert deadlock(*mesh(op("0"), op("0"), op("0"), op("tp1"))) == (3, "mismatch", True)


def test_the_odd_one_is_found_in_its_own_group_while_more_ranks_wait_elsewhere():
    alike = [op("tp0"), op("dp1"), op("tp1"), op("dp1"), op("tp2")]
    assert deadlock(*mesh(*alike, op("dp1", shapes="[[3]]"))) == (5, "mismatch", True)
    uneven = [op("0", name="all_to_all", shapes=each) for each in ("[[1]]", "[[1]]", "[[2]]")]
    assert deadlock(*map(waits, uneven)) == (0, "hang", False)


def test_waits_are_followed_along_a_pipeline():
    def receives(peer):
        return waits(op("pp", name="recv 1<-0", peer=peer), op("pp", name="coalesced"), groups=["pp"])

    stuck = waits(op("tp"), groups=["pp", "tp"])
    assert deadlock(receives(1), receives(2), stuck, stuck) == (2, "hang", False)
    assert deadlock(waits(groups=["pp"]), receives(2), waits(groups=["pp"]))[::2] == (2, False)
    assert deadlock(receives(1), receives(2), inside()) == (2, "hang", True)


@pytest.mark.parametrize("groups", [(), ["0"]])
def test_a_rank_that_is_one_collective_ahead_is_not_blamed(groups):
    assert deadlock(*(waits(op("0", number), groups=groups) for number in (8, 7, 7, 7))) == (1, "hang", False)


def test_ranks_whose_groups_are_unknown_are_no_mismatch():
    assert deadlock(waits(op("1")), waits(op("1")), waits(op("2")))[1:] == ("hang", False)


def test_in_a_setup_the_rank_that_is_behind_is_blamed_and_never_the_one_that_is_ahead():
    connects, ahead = inside((C10D, 1, "new_group")), waits(op("0"), groups=["0"])
    held_up = inside((C10D, 1, "new_group"), ("plugin.py", 1, "connect"))
    assert deadlock(connects, held_up) == (1, "hang", True)
    assert deadlock({"status": 0}, held_up) == (1, "hang", True)
    assert deadlock(connects, connects) == (0, "hang", False)
    assert deadlock(ahead, ahead, connects) == (2, "hang", True)
    assert deadlock(ahead, connects, connects) == (1, "hang", False)


def test_a_setup_waits_for_a_rank_on_another_node_for_as_long_as_that_works():
    ranks, passed = [inside((C10D, 1, "init_process_group")), inside()], Deadline(0, "setup", 1.0, 1800.0)
    assert isinstance(analyse(ranks, passed=passed, active_at={1: 8000.0}), KeepRunning)
    assert verdict(ranks, passed=passed, active_at={1: 7000.0}) == (1, "hang", True)


def test_only_a_call_that_has_not_ended_and_is_a_wait_spins():
    reduces = inside((C10D, 1, "all_reduce"))
    assert reduces.spins_since(reduces) and not replace(reduces, calls=1).spins_since(reduces)
    pickles = inside((C10D, 1, "all_gather_object"), (C10D, 2, "_object_to_tensor"))
    receives = replace(inside((C10D, 1, "recv")), uses_nccl=False)
    assert not any(each.spins_since(each) for each in (pickles, receives, inside()))


def test_a_wait_for_the_gpu_is_one_for_other_ranks_only_where_collectives_are_hidden():
    threads = (ThreadStack("MainThread", (("train.py", 9, "main"),), (("libcuda.so.1", "cuStreamSynchronize"),)),)
    graphed = StackSample(threads, uses_nccl=True, uses_cuda_graphs=True, is_blocked=True)
    assert graphed.waits_in == "CUDA" and graphed.spins_since(graphed)
    assert not any(replace(graphed, **{each: False}).waits_in for each in ("uses_cuda_graphs", "is_blocked"))
