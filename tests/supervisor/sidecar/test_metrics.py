"""The metrics, and the alerts in deploy/monitoring, with no job."""

import shutil
import subprocess

import pytest
import yaml

from ft_supervisor.sidecar.metrics import Metrics
from support.harness import ROOT

DEPLOY = ROOT / "deploy" / "monitoring"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")
def test_each_alert_fires_for_a_sick_run_and_none_for_a_healthy_one(tmp_path):
    values = {  # by the minute: healthy, sick
        "ft_start_timestamp_seconds": ("0x300", "0x300"),
        "ft_step_timestamp_seconds": ("0+60x300", "0x300"),
        "ft_checkpoint_timestamp_seconds": ("0+60x300", "0x300"),
        "ft_restarts": ("1x300", "0x280 9x20"),
        "ft_max_restarts": ("10x300", "10x300"),
        "ft_faults_total": ("1x300", "0x280 9x20"),
        "ft_straggler": ("1x3", "1x300"),
        "ft_goodput_ratio": ("0.1x10 0.95x290", "0.5x300"),
    }
    series = [
        {"series": f'{name}{{run="{run}",node="{node}"}}', "values": each}
        for name, both in values.items()
        for run, each in zip(("healthy", "sick"), both, strict=True)
        for node in "abc"
    ]
    rules = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
    expected = [{"labels": '{run="sick"}', "value": len(rules)}]
    check = {"expr": 'count by (run) (ALERTS{alertstate="firing"})', "eval_time": "299m", "exp_samples": expected}
    test = {
        "rule_files": [str(DEPLOY / "alerts.yml")],
        "tests": [{"input_series": series, "promql_expr_test": [check]}],
    }
    test["tests"][0]["interval"] = "1m"
    (tmp_path / "test.yml").write_text(yaml.safe_dump(test))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_a_node_that_has_become_a_spare_shows_nothing_of_the_job():
    metrics = Metrics()

    def after(time, kind, attempt=0, **fields):
        metrics.handle({"time": time, "run": "r", "node": "b", "attempt": attempt, "kind": kind, **fields})
        return {sample.name: sample.value for family in metrics.collect() for sample in family.samples}

    idle = after(0, "job_started")
    assert idle == {"ft_start_timestamp_seconds": 0, "ft_ranks": 0, "ft_stalls_total": 0}
    after(1, "membership", members=["a", "b"], ranks=2)
    after(1, "attempt_started", pids=[7], first_rank=1, restart=0, max_restarts=1)
    after(2, "step_sample", step=1, step_time=1.0, at=2, busy={1: 0.5})
    member = after(3, "straggler", rank=1, culprit_node="b", busy=0.5, others_busy=0.1)
    assert [member[name] for name in ("ft_straggler", "ft_ranks", "ft_step")] == [1, 1, 1]
    assert after(4, "membership", 1, members=["a", "c"], ranks=2) == idle
