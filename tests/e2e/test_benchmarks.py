"""The benchmark of work lost, at a small size: it is a test of exact resume too."""

import pytest

from benchmarks.parts.faults import Case, run_case
from benchmarks.recorder import Recorder


@pytest.mark.job
@pytest.mark.long
def test_random_kills_and_freezes_on_three_ranks_end_bit_identical_and_redo_at_most_one_step():
    recorder = Recorder()
    run_case(Case("small", [], step_time=0.01, ranks=[3], faults=8, heartbeat_timeout=4, least_share=1), 0, recorder)
    assert recorder.failures == []
    assert len(recorder.samples["small"]["redone"]) == 8
