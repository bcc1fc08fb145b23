"""What a launcher keeps does not grow with its attempts. Objects are counted, not bytes."""

import sys

from support.harness import JOBS

CENSUS = [sys.executable, JOBS / "census.py"]
EARLY, LATE = 2, 10
# In two attempts it waits for the launcher's census. The child becomes a rank, as one of `mp.spawn` would.
CRASHING = f"""
    import os, time
    import ft_worker as ft
    from ft_worker.protocol import client

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if not (child := os.fork()):
        client.send({{"kind": "rank_started", "number": 0, "group": ""}})
        ft.RankMonitorClient().init_workload_monitoring()  # returns once the launcher has heard of both
        os._exit(0)
    os.waitpid(child, 0)
    if attempt in ({EARLY}, {LATE}):
        open(f"ready-{{attempt}}", "w").close()
        while not os.path.exists(f"counted-{{attempt}}"):
            time.sleep(0.01)
    if attempt < {LATE}:
        raise ValueError(attempt)
"""


def test_a_launcher_holds_no_more_after_more_restarts(job):
    job.start(
        "--max-restarts",
        LATE,
        "--ft-max-no-progress-cycles",
        0,
        job.write("train.py", CRASHING),
        ranks=1,
        launcher=CENSUS,
    ).finish()
    early, late = (int((job.folder / f"counted-{each}").read_text()) for each in (EARLY, LATE))
    assert late - early < LATE - EARLY  # less than one reference for each
