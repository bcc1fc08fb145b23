"""The examples run as their docstrings say. `make demo` runs the GPT."""

import pytest

from harness import ROOT

DIES_AT_STEP_200 = """
    import builtins, os
    def print_or_die(*words, plain=print, **options):
        if str(words).startswith("('step 200:") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
        plain(*words, **options)
    builtins.print = print_or_die
"""


@pytest.mark.parametrize("name", ["level1_unchanged", "level2_heartbeats", "level3_run"])
def test_an_example_recovers_from_a_kill_and_learns(job, name):
    job.install("sitecustomize", DIES_AT_STEP_200)
    job.start("--ft-rank-heartbeat-timeout", "1m", "--ft-safety-factor", 1000, ROOT / "examples" / f"{name}.py")
    lines = job.finish().stdout.splitlines()
    assert len(job.events("fault")) == 1
    assert sum(line.startswith("step 100:") for line in lines) == 1
    assert float(lines[-1].removeprefix("step 1000: loss ")) < 0.01
