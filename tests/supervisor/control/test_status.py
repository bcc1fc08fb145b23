"""The job's status, from made-up answers and logs."""

import json
import time
from types import SimpleNamespace

import msgspec

from ft_supervisor.control.actions import is_saved
from ft_supervisor.control.client import JobStatus, status
from ft_supervisor.control.protocol import Answer, Checkpoint, RankStatus
from support.ftctl import ftctl


def rank_status(rank, step):
    known = {"rank": rank, "node": "", "pid": 1, "state": "running", "step": step, "step_time": 1.0}
    return RankStatus(**dict.fromkeys(RankStatus.__struct_fields__) | known)


def test_a_save_is_not_answered_with_a_checkpoint_that_the_job_has_left_behind():
    def seen(saved, *steps):
        ranks = [rank_status(*each) for each in enumerate(steps)]
        return JobStatus("r", "running", 0, checkpoint=Checkpoint(saved, str(saved), None), ranks=ranks)

    assert not is_saved(seen(40, 52, 40), seen(40, 53, 40), 9)
    assert not is_saved(seen(40, 40, 40), seen(40, 40, 40), 0.1)  # both may be late
    assert not is_saved(seen(40, 52, 40), seen(50, 53, 53), 9)
    assert is_saved(seen(40, 52, 40), seen(54, 55, 55), 0.1)
    assert is_saved(seen(40, 40, 40), seen(40, 40, 40), 9)


def test_a_node_is_unheard_only_after_its_own_timeout():
    common = {"time": time.time() - 60, "state": "running", "attempt": 0, "world_size": 2, "total_steps": 0}
    common |= {"restarts": 0, "max_restarts": 1, "uses_run": True, "checkpoint": (0, None), "failed_save": (0, None)}
    nodes = {
        str(rank): common | {"node_timeout": limit, "ranks": [rank_status(rank, 1)]}
        for rank, limit in enumerate((5, 3600))
    }
    now = status(SimpleNamespace(run="r", ask=lambda _: msgspec.convert({"nodes": nodes}, Answer)))
    assert [each.state for each in now.ranks] == ["unheard", "running"]


def test_a_run_whose_launcher_is_elsewhere_or_gone_is_read_from_its_log(tmp_path):
    common = {"time": 1, "run": "r", "node": "far", "attempt": 0}
    events = [{"kind": "saved", "step": 5, "path": "p"}, {"kind": "new"}, {"kind": "listening", "host": "far"}]
    lines = [json.dumps(common | {"socket": str(tmp_path / "none")} | each) for each in events]
    (tmp_path / "events.jsonl").write_text("\n".join([*lines, '{"torn']))
    now = json.loads(ftctl("status", "--json", tmp_path).stdout)
    assert (now["state"], now["checkpoint"]["step"]) == ("elsewhere", 5)
    refusal = ftctl("stop", tmp_path, exit_code=2).stderr
    assert refusal == "ftctl: run r has no launcher on this machine. Run this on far\n"
    (tmp_path / "events.jsonl").write_text(lines[0])
    assert ftctl("status", tmp_path).stdout.startswith("run r: gone")
