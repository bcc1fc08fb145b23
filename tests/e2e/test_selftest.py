"""Whole self-tests on gloo: they pass, and they fail when something outside breaks a recovery."""

import os
import re
import secrets
import signal
from pathlib import Path

import pytest

from ft_supervisor.selftest import leftovers
from support import slurm_cluster
from support.ftctl import ftctl
from support.harness import FTCTL, LAUNCHER, with_tmpfs_at
from support.selftests import table_in

FAULTS = ["kill", "freeze", "exception", "stop", "hang in set-up"]
QUICK = ("--ft-freeze-timeout", 1)
# The restart after the freeze restores a wrong weight. The exception comes on another rank than the one that the log
# names. The ranks that are killed first leave a file in /dev/shm.
BREAKS_THREE_RECOVERIES = """
    import os, sys, time

    def break_resume(restore):
        plain = restore.restore
        def wrong(source, rank, size, state, check):
            progress = plain(source, rank, size, state, check)
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "2":
                state.parameters[0].data.mul_(1.001)
            return progress
        restore.restore = wrong

    def break_faults(actions):
        plain = actions.perform
        def perform(fault):
            if fault.kind == "exception":
                os.kill(int(open("pid-0").read()), 9)
                time.sleep(900)
            plain(fault)
        actions.perform = perform

    def leak(run):
        plain = run.Run.__enter__
        def enter(self):
            with open(f"pid-{os.environ['RANK']}", "w") as file:
                file.write(str(os.getpid()))
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and "with-faults" in os.environ["FT_DRILL_FOLDER"]:
                os.write(os.open(os.environ["LEAK"], os.O_WRONLY | os.O_CREAT), bytes(2**20))
            return plain(self)
        run.Run.__enter__ = enter

    if "FT_SUPERVISOR_SOCKET" in os.environ:
        from ft_worker.startup.import_callbacks import when_imported
        when_imported("ft_worker.state.restore", break_resume)
        when_imported("ft_worker.faults.actions", break_faults)
        when_imported("ft_worker.training.run", leak)
"""


@pytest.fixture(autouse=True)
def no_gpu(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job.env["CUDA_VISIBLE_DEVICES"] = ""


def folders_in(parent):
    return list(parent.glob("ft_selftest-*"))


def assert_has_passed(output, layouts):
    rows = table_in(output)
    assert list(rows) == [(layout, fault) for layout in layouts for fault in ["no fault", *FAULTS]]
    for (_, fault), row in rows.items():
        marks = row["recovered"], row["right culprit"], row["same bits"]
        assert (marks, row["/dev/shm left"]) == (("-" if fault == "no fault" else "yes",) * 3, "0 MB")
    assert re.fullmatch(r"Passed on gloo, in .*\. No GPU was tested\.", output.splitlines()[-1])


def test_it_passes_on_gloo_says_so_and_leaves_nothing(job, forked_launches):
    output = ftctl("selftest", "--only", "fsdp2", "--nproc-per-node", 2, *QUICK).stdout
    assert_has_passed(output, ["FSDP2"])
    assert "An exception stands in for the device-side assert" in output
    assert [row["resumed from"].split()[-1] for row in table_in(output).values()][1:] == [
        *["snapshot"] * 3,
        *["checkpoint"] * 2,
    ]
    assert (folders_in(job.folder), job.processes()) == ([], [])


@pytest.mark.long
def test_a_wrong_state_a_wrong_culprit_and_a_leak_each_fail_their_own_row(job, forked_launches):
    job.env["LEAK"] = leak = f"/dev/shm/ft-test-{secrets.token_hex(8)}"
    job.customize_ranks(BREAKS_THREE_RECOVERIES)
    output = ftctl("selftest", "--only", "ddp", "--folder", "a b/c", "--nproc-per-node", 2, *QUICK, exit_code=1).stdout
    rows = [table_in(output)["DDP", fault] for fault in FAULTS]
    assert [row["recovered"] for row in rows] == ["yes"] * 5
    assert [row["same bits"] for row in rows] == ["yes", "NO", "-", "-", "-"]
    assert [row["right culprit"] for row in rows] == ["yes", "yes", "NO", "yes", "yes"]
    assert [row["/dev/shm left"] for row in rows] == ["1.0 MB in 1 file", *["0 MB"] * 4]
    assert "DDP, exception: the culprit was rank 1, and the launcher named rank 0." in output
    assert f"DDP, kill: it left {leak}." in output
    assert not os.path.exists(leak)
    (kept,) = folders_in(job.folder / "a b" / "c")
    assert output.endswith(f"The logs are in {kept}\n")
    assert "signal" in ftctl("report", kept / "ddp/with-faults/launch-1/node-0/logs", "--json").stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "recovered", "why"),
    [
        (
            ("--max-restarts", 0),
            ["NO", "NO", "NO", "yes", "NO"],
            "kill: the job did not train on, and the launcher exited",
        ),
        (
            ("--ft-snapshot-budget", 0, "--ft-rescue", "off"),
            ["NO"] * 3 + ["yes"] * 2,
            "kill: the job went back to step 0",
        ),
        (
            ("--ft-freeze-timeout", "none", "--timeout", 45),
            ["yes", "NO", "yes", "yes", "yes"],
            "freeze: the job did not train on, and the launch ran out of time",
        ),
    ],
    ids=["no restart", "no state", "no detection"],
)
def test_a_recovery_that_does_not_come_fails_and_the_other_faults_still_run(
    job, forked_launches, flags, recovered, why
):
    output = ftctl("selftest", "--only", "ddp", *QUICK, *flags, exit_code=1).stdout
    assert [table_in(output)["DDP", fault]["recovered"] for fault in FAULTS] == recovered
    assert f"DDP, {why}" in output
    assert job.processes() == []


@pytest.mark.long
def test_the_rescue_can_be_tried(forked_launches):
    output = ftctl("selftest", "--only", "ddp", "--ft-rescue", "on", "--ft-snapshot-budget", 0, *QUICK).stdout
    assert [table_in(output)["DDP", fault]["resumed from"].split()[-1] for fault in FAULTS[:3]] == ["rescued"] * 3


@pytest.mark.long
def test_the_whole_command_passes_beside_a_neighbour_and_a_module_named_as_a_library(job):
    job.write("numpy.py", "raise SystemExit('this file must not be imported')")
    job.execute(Path(FTCTL[0]).with_name("ftctl"), "selftest").wait_for(lambda: "--ft-inject" in job.stdout)
    neighbours = Path(leftovers.SHARED_MEMORY, f"nccl-{secrets.token_hex(3)}")
    neighbours.write_bytes(b"another job's")
    try:
        assert_has_passed(job.finish().stdout, ["DDP", "FSDP2"])
    finally:
        neighbours.unlink()


@pytest.mark.long
def test_a_job_that_fails_with_no_fault_is_shown_with_its_last_lines(job):
    job.execute(*FTCTL, "selftest", "--only", "ddp", "--ft-health-command", "echo no fan; false").finish(1)
    assert re.search(r"DDP, the job fails with no fault: the launcher exited with 93.*no fan", job.stdout, re.DOTALL)


def test_ctrl_c_leaves_no_process_and_no_folder(job):
    job.execute(*FTCTL, "selftest").wait_for(lambda: list(job.folder.glob("ft_selftest-*/ddp/clean/*/*/logs/events*")))
    job.process.send_signal(signal.SIGINT)
    job.finish(130)
    assert (folders_in(job.folder), job.processes(), job.leftover_files(), job.stderr) == ([], [], [], "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.py"], "To test a script, use ftctl drill"),
        (["--ft-rescu", "on"], "did you mean --ft-rescue?"),
        (["--", "--nproc-per-node", 1], "at least two ranks"),
        (["--timeout", "soon"], "--timeout: "),
        (["--folder", "/proc/x"], "cannot make a folder in /proc/x"),
        (["--nnodes", 2, "--rdzv-backend", "etcd"], "not through etcd"),
    ],
)
def test_bad_input_is_refused_in_one_line_and_leaves_nothing(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (line,) = ftctl("selftest", *arguments, exit_code=2).stderr.splitlines()
    assert words in line
    assert folders_in(tmp_path) == []


@pytest.mark.long
@pytest.mark.skipif(bool(slurm_cluster.why_unavailable()), reason=str(slurm_cluster.why_unavailable()))
@pytest.mark.parametrize(("flags", "code"), [((), 0), (("--ft-snapshot-budget", 0), 1)], ids=["passes", "fails"])
def test_under_srun_two_nodes_give_one_table_and_exit_alike(job, flags, code):
    cluster = slurm_cluster.Cluster()
    try:
        cluster.start()
        job.env |= cluster.variables
        task = ["sh", "-c", '"$@"; echo $? >"code-$SLURM_PROCID"', "sh", *FTCTL, "selftest", "--only", "fsdp2", *flags]
        job.execute("srun", "--nodes", 2, "--ntasks-per-node", 1, *task).finish()
    finally:
        cluster.stop()
    assert [(job.folder / f"code-{task}").read_text() for task in (0, 1)] == [f"{code}\n"] * 2, job.explain()
    assert job.stdout.count("Self-test of 4 ranks on 2 nodes") == job.stdout.count("right culprit") == 1
    assert len(folders_in(job.folder)) == code
    if not code:
        assert_has_passed(job.stdout, ["FSDP2"])


@pytest.mark.long
def test_nodes_that_do_not_share_the_folder_are_refused_alike(nodes):
    flags = "selftest", "--nnodes", 2, "--master-addr", nodes.address, "--folder", nodes.shared
    first = nodes.new("first").execute(*FTCTL, *flags, "--node-rank", 0)
    hidden = with_tmpfs_at(nodes.shared)[: -len(LAUNCHER)]
    nodes.new("second").execute(*hidden, *FTCTL, *flags, "--node-rank", 1).finish(2)
    assert re.search(r"ftctl: node 1 \(.*\): it does not see .* --folder\n", first.finish(2).stderr)
    assert folders_in(nodes.shared) == []
