"""The steps that the event log shows."""

from types import SimpleNamespace

from ft_supervisor.events.log import EventLog
from ft_supervisor.monitor.progress import StepLog
from ft_worker.protocol.slot import Slot
from support.harness import read_lines


def test_a_step_that_only_the_culprits_peer_has_finished_is_logged(tmp_path):
    timings = [Slot().timings for _ in range(2)]
    for step in range(1, 5):
        for each in timings if step < 4 else timings[1:]:
            each.add(step)
    ranks = [SimpleNamespace(run_step_timings=lambda each=each: each) for each in timings]
    StepLog(EventLog(str(tmp_path), "r")).flush(ranks)
    assert [(each["step"], each["count"]) for each in read_lines(tmp_path / "events.jsonl")] == [(1, 1), (4, 3)]
