"""Unseeded generators begin alike in each restart of a job whose state we resume, and otherwise as under torchrun."""

import random
import sys

DRAWS = """
    import json, os, random, sys, time
    import numpy.random
    from ft_worker.protocol import client as link, env_vars as variables
    ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    def draw(who, *more):
        drawn = [random.random(), numpy.random.rand(), *more]
        note = dict(kind="drew", who=f"{os.environ['RANK']} {who}", attempt=ATTEMPT, seed=variables.seed(), drawn=drawn)
        with open("notes.jsonl", "a") as file:
            file.write(json.dumps(note) + "\\n")
    def begin():
        link.send({"kind": "began", "folder": "checkpoints"})
    def pause_in(*attempts):
        while ATTEMPT in attempts:
            time.sleep(900)
"""


def draws(job, attempt):
    return {each["who"]: each["drawn"] for each in job.notes("drew", attempt=attempt)}


def all_differ(*sets):
    numbers = [number for each in sets for drawn in each.values() for number in drawn]
    return len(set(numbers)) == len(numbers) > 0


def forget(job):
    (job.folder / "notes.jsonl").unlink()


def test_a_restart_and_a_launch_that_goes_on_draw_as_the_attempt_that_began_the_state(job):
    job.write("draws.py", DRAWS)
    script = """
        import torch, ft_worker as ft, library
        from draws import *
        draw("rank", torch.rand(1).item())
        torch.distributed.init_process_group("gloo")
        with ft.Run("checkpoints", {"model": torch.nn.Linear(1, 1)}):
            pause_in(*map(int, sys.argv[1:]))
    """
    job.install("library", "import random, numpy.random\nrandom.randbytes(9000), numpy.random.rand(7)")
    job.start("--ft-run-id", "one", job.write("train.py", script), 0).wait_for_event("began")
    job.signal_rank(0)
    first = draws(job.finish(), 0)
    assert (len(first), all_differ(first), draws(job, 1)) == (2, True, first)
    (seed,) = {each["seed"] for each in job.notes("drew")}
    forget(job)
    job.start("--ft-run-id", "one", "--ft-warm-start=off", "train.py").finish()
    assert (draws(job, 0), job.notes("drew")[0]["seed"]) == (first, seed)


def test_launches_differ_and_so_do_the_restarts_of_a_script_that_resumes_itself_unless_the_seed_is_given(job):
    job.write("draws.py", DRAWS)
    job.write(
        "train.py", "from draws import *\ndraw('rank')\nrandom.seed(1)\nprint(random.random())\nexit(not ATTEMPT)"
    )
    job.start("--max-restarts", 1, "train.py", ranks=1).finish()
    first, second, seed = draws(job, 0), draws(job, 1), job.notes("drew")[0]["seed"]
    assert set(job.stdout.split()) == {str(random.Random(1).random())}
    forget(job)
    assert all_differ(first, second, draws(job.start("train.py", ranks=1).finish(1), 0))
    forget(job)
    assert draws(job.start("--ft-seed", seed, "train.py", ranks=1).finish(1), 0) == first


def test_the_processes_of_a_wrapper_and_those_that_a_script_spawns_differ_and_draw_the_same_again(job):
    job.write("draws.py", DRAWS)
    script = """
        import multiprocessing
        from draws import *
        at_top = random.random()
        def child(who):
            draw(who, at_top)
        if __name__ == "__main__":
            draw(sys.argv[1], at_top)
            for number, method in enumerate(["spawn", "spawn", "fork"]):
                process = multiprocessing.get_context(method).Process(target=child, args=[f"{sys.argv[1]} {number}"])
                process.start()
                process.join()
            begin()
    """
    job.write("train.py", script)
    wrapper = f'{sys.executable} train.py a; {sys.executable} train.py b; [ "$TORCHELASTIC_RESTART_COUNT" = 1 ]'
    job.start("--max-restarts", 1, "--no-python", "sh", "-c", wrapper, ranks=1).finish()
    first = draws(job, 0)
    assert (len(first), draws(job, 1)) == (8, first)
    assert all_differ({who: drawn[:1] if who.endswith("2") else drawn for who, drawn in first.items()})


def test_a_spare_that_takes_a_rank_over_draws_as_that_rank_did(nodes):
    nodes.will_run("--nnodes=2", "--max-restarts=1", "train.py")
    for node in map(nodes.new, "abc"):
        node.write("draws.py", DRAWS)
        node.write("train.py", "from draws import *\ndraw('rank')\nbegin()\npause_in(0)")
    a, b, c = nodes.all
    nodes.start(a), nodes.start(b)
    a.wait_for(lambda: a.events("began") and len(draws(a, 0)) == 2)
    nodes.start(c)
    b.process.terminate()
    a.finish(), c.finish()
    assert all_differ(draws(a, 0)) and draws(a, 1) == draws(a, 0)
    assert len({each["seed"] for each in a.notes("drew")}) == 1
