"""A restart runs the source as it was at launch, or else the job exits with 93 and names the file."""

import shutil
import sys

import pytest

from support.warm_jobs import warmth

PAUSE = """
import os, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and not os.path.exists("go"):
    print('{"kind": "paused"}', file=open("notes.jsonl", "a"), flush=True)
    time.sleep(900)
"""
SCRIPT = f"""
import importlib.util, inspect, multiprocessing, pathlib, runpy, subprocess, sys
import early
from ft_worker.startup import source
def show(name, value):
    print(name, value, flush=True)
def child():
    show("child", "old" + early.VALUE)
def main():
    print(sorted(source.digests().items()), file=open("digests", "a"), flush=True)
    exec({PAUSE!r})
    import late, gone, replaced, folder.inner
    show("script", "old")
    for module in (early, late, gone, replaced, folder.inner):
        show(module.__name__, module.VALUE)
    exec(open("config.py").read(), globals())
    show("open", VALUE)
    show("read_text", pathlib.Path("config.py").read_text().split("'")[1])
    show("run_path", runpy.run_path("config.py")["VALUE"])
    spec = importlib.util.spec_from_file_location("by_path", "config.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    show("by_path", module.VALUE)
    show("inspect", inspect.getsource(late).split("'")[1])
    subprocess.run([sys.executable, "tool.py"])
    (process := multiprocessing.get_context("spawn").Process(target=child)).start()
    process.join()
    with __import__("tarfile").open("code.tar", "w") as archive:
        archive.add("late.py")
    pathlib.Path("generated.py").write_text("VALUE = 'just written'")
    import generated
    assert generated.VALUE == "just written"
    gone.fail()
if __name__ == "__main__":
    main()
"""
MODULE = "VALUE = 'old'\ndef fail():\n    raise ValueError(VALUE)  # as at launch\n"


def restart_after(job, change):
    job.wait_for_pause()
    change()
    job.signal_rank(0)
    return job


def edit(job, *names):
    for name in names:
        job.write(
            name, "# moved down\n" + (job.folder / name).read_text().replace("'old'", "'new'").replace('"old"', '"new"')
        )


@pytest.mark.parametrize(
    "program",
    [["train.py"], ["--ft-warm-start=off", "train.py"], pytest.param(["-m", "train"], marks=pytest.mark.long)],
)
def test_a_restart_runs_the_source_as_it_was_at_launch_however_it_comes_by_it(job, program):
    job.write("train.py", SCRIPT)
    job.write("tool.py", "print('tool', 'old')")
    for name in ("early", "late", "gone", "replaced", "folder/inner", "config", "generated"):
        job.write(f"{name}.py", MODULE)

    def change():
        edit(job, "train.py", "early.py", "late.py", "config.py", "tool.py")
        job.write("replaced/__init__.py", "VALUE = 'new'")
        shutil.rmtree(job.folder / "folder")
        for name in ("gone.py", "replaced.py"):
            (job.folder / name).unlink()

    restart_after(job.start("--max-restarts", 1, *program, ranks=1), change).finish(1)
    shown = dict(line.split() for line in job.stdout.splitlines())
    assert (shown.pop("child"), len(shown), set(shown.values())) == ("oldold", 12, {"old"}), job.explain()
    assert "    gone.fail()\n" in job.stderr and "raise ValueError(VALUE)  # as at launch" in job.stderr
    assert warmth(job) == ["--ft-warm-start=off" not in program] * 2
    first, second = (job.folder / "digests").read_text().splitlines()
    assert first == second and "'__main__'" in first and "'early'" in first


def test_a_wrappers_script_is_the_old_one_in_a_restart_and_the_new_one_in_a_new_launch(job):
    job.write("train.py", f"{PAUSE}print('old')")
    job.write("run.sh", f"{sys.executable} train.py; true")
    job.start("--max-restarts", 1, "--no-python", "sh", "run.sh", ranks=1)
    assert restart_after(job, lambda: edit(job, "train.py")).finish().stdout == "old\n"
    assert job.go_on().start("train.py", ranks=1).finish().stdout == "new\n"


@pytest.mark.parametrize(("python", "edited"), [("", "run.sh"), ("-E", "train.py")])
def test_a_change_that_a_restart_would_have_to_take_ends_the_job_and_names_the_file(job, python, edited):
    job.write("train.py", f"{PAUSE}print('old')")
    job.write("run.sh", f"{sys.executable} {python} train.py; true")
    job.start("--max-restarts", 5, "--no-python", "sh", "run.sh", ranks=1)
    assert restart_after(job, lambda: edit(job, edited)).finish(93).stdout == ""
    assert f"{job.folder / edited} has changed since the job was launched" in job.last_line


def test_the_state_is_saved_when_a_restart_imports_a_changed_file_that_was_not_kept(job, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (late := tmp_path / "elsewhere" / "late.py").write_text(MODULE)
    script = f"""
        import os, sys, torch, ft_worker as ft
        sys.path.append({str(late.parent)!r})
        model = torch.nn.Linear(1, 1)
        with ft.Run("checkpoints", {{"model": model}}) as run:
            for step in run.steps(10):
                if step == 5:
                    exec({PAUSE!r})
                    import late
    """
    job.start(job.write("train.py", script), ranks=1)
    restart_after(job, lambda: late.write_text("VALUE = 'new'")).finish(93)
    assert f"{late} has changed" in job.last_line
    assert job.events("saved")[-1]["step"] >= 4


def test_a_node_that_joins_with_other_source_ends_the_job_and_names_the_file(nodes):
    nodes.will_run("--nnodes=1:2", "--rdzv-conf=last_call_timeout=0.1", "train.py")
    a, b = map(nodes.new, "ab")
    for node in (a, b):
        node.write("train.py", "import time, mine\nprint(mine.VALUE, flush=True)\ntime.sleep(900)")
        node.write("mine.py", MODULE)
    edit(b, "mine.py")
    nodes.start(a).wait_for(lambda: a.stdout)
    nodes.start(b).finish(93)
    assert "mine.py has changed since the job was launched" in a.finish(93).last_line
    assert b.stdout == ""
