"""No process, socket or shared memory outlives its attempt."""

import ctypes
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.harness import FRESH_LAUNCHER, LAUNCHER
from support.runner import ask_each, wait_until

PTRACE_SEIZE = 0x4206

HELPERS = """
import subprocess
from multiprocessing import shared_memory
memory = shared_memory.SharedMemory(create=True, size=8)
daemon = 'import os, time; os.setsid(); print(pid := os.fork() or "", end="", flush=True); '
daemon += 'os.close(1); pid or time.sleep(900)'
helper = int(subprocess.run([sys.executable, "-c", daemon], stdout=subprocess.PIPE).stdout)
import psutil
note("family", pids=[helper, *(child.pid for child in psutil.Process().children())], memory=memory.name)
pause()
"""


def start_with_helpers(job):
    job.train(workers=2, at={"after_step": f"if step == 2 and attempt == 0: exec({HELPERS!r})\nif attempt: pause()"})
    job.wait_for_pause(2)
    pids = [pid for note in job.notes("family") for pid in (note["pid"], *note["pids"])]
    assert len(pids) == 2 * 5  # the rank, a detached helper, two workers and multiprocessing's tracker
    return [psutil.Process(pid) for pid in pids], [f"/dev/shm/{note['memory']}" for note in job.notes("family")]


def test_a_restart_begins_with_all_of_the_old_attempt_gone(job):
    family, segments = start_with_helpers(job)
    job.signal_rank(1)
    job.wait_for_event("attempt_started", attempt=1)
    assert [process for process in family if process.is_running()] == []
    assert list(filter(os.path.exists, segments)) == []
    job.go_on().finish()
    assert (job.processes(), job.leftover_files()) == ([], [])


@pytest.mark.parametrize(
    "victim", ["the process that was started", pytest.param("its group", marks=pytest.mark.long), "its child"]
)
def test_nothing_outlives_a_launcher_that_is_killed(job, victim):
    _, segments = start_with_helpers(job)
    if victim == "its child":
        psutil.Process(job.process.pid).children()[0].kill()
    else:
        (os.killpg if victim == "its group" else os.kill)(job.process.pid, signal.SIGKILL)
    job.finish(128 + signal.SIGKILL if victim == "its child" else -signal.SIGKILL)
    wait_until(lambda: not job.processes(), job.explain)
    assert (job.leftover_files(), list(filter(os.path.exists, segments))) == ([], [])


@pytest.mark.parametrize("warm", ["on", pytest.param("off", marks=pytest.mark.long)])
def test_ranks_die_even_when_both_of_the_launchers_processes_are_killed_at_once(job, warm):
    job.start("--ft-warm-start", warm, job.write("sleeps.py", "import time; time.sleep(900)")).pid_of(0)
    both = [psutil.Process(job.process.pid), *psutil.Process(job.process.pid).children()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in reversed(both):
            process.send_signal(number)
    assert wait_until(lambda: not job.processes(), job.explain)


@pytest.mark.long
def test_killing_by_the_launchers_name_leaves_one_process_to_end_the_job(job):
    script = "import subprocess; print(subprocess.Popen(['sleep', '900']).pid); subprocess.os.wait()"
    job.start(job.write("spawns.py", script), ranks=1, launcher=[Path(sys.executable).with_name("ft_launcher")])
    job.wait_for(lambda: job.stdout)
    names = ask_each(job.processes(), psutil.Process.name)
    assert [process.pid for process, name in names.items() if "ft_launcher" in name] == [job.process.pid]
    job.process.kill()
    wait_until(lambda: not job.processes(), job.explain)


@pytest.mark.parametrize("warm", ["on", pytest.param("off", marks=pytest.mark.long)])
def test_a_signal_to_all_that_name_the_script_reaches_its_handler_once(job, warm):
    script = """
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready")
        while signal.sigwait([signal.SIGTERM]):
            print("signalled")
    """
    arguments = "--ft-warm-start", warm, "--shutdown-timeout", 1, job.write("train.py", script), "--lr=1"
    job.start(*arguments, ranks=1, launcher=FRESH_LAUNCHER)
    job.wait_for(lambda: job.stdout)
    commands = ask_each(reversed(job.processes()), psutil.Process.cmdline)
    ask_each([each for each in commands if "train.py --lr=1" in " ".join(commands[each])], psutil.Process.terminate)
    assert job.finish(75).stdout.split() == ["ready", "signalled"]


@pytest.mark.parametrize("warm", ["on", pytest.param("off", marks=pytest.mark.long)])
def test_the_socket_of_a_worker_that_died_by_itself_goes_with_the_job_and_a_strangers_stays(job, warm):
    script = """
        import os
        from multiprocessing.connection import Listener
        if os.fork() == 0:
            listener = Listener()
            print(os.path.exists(listener.address))
            os._exit(0)
        os.wait()
    """
    (job.temporary / "pymp-stranger").mkdir()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(str(job.temporary / "pymp-stranger" / "listener-stranger"))
    assert job.start("--ft-warm-start", warm, job.write("listens.py", script), ranks=1).finish().stdout == "True\n"
    assert [path.name for path in job.temporary.rglob("*")] == ["pymp-stranger", "listener-stranger"]


@pytest.mark.parametrize("is_the_scripts_choice", [True, False])
def test_a_worker_can_listen_in_the_scripts_tmpdir_and_in_one_that_leaves_no_room_to_spare(job, is_the_scripts_choice):
    folder = job.temporary / "long".ljust(69 - len(str(job.temporary)), "g")
    folder.mkdir()
    if not is_the_scripts_choice:
        job.env["TMPDIR"] = str(folder)
    script = (
        f"import os, multiprocessing.connection as c; os.environ['TMPDIR'] = '{folder}'; print(c.Listener().address)"
    )
    assert Path(job.start(job.write("listens.py", script), ranks=1).finish().stdout).parent.parent == folder


def test_joblibs_resource_tracker_is_given_time_to_clean_up(job):
    tracker = "import os, sys\ndef main():\n    print(flush=True)\n    sys.stdin.read()\n    os.unlink('segment')"
    job.install("joblib/externals/loky/backend/resource_tracker", tracker)
    script = """
        import os, subprocess, sys, time
        open("segment", "w").close()
        command = "from joblib.externals.loky.backend.resource_tracker import main; main()"
        tracker = subprocess.Popen([sys.executable, "-c", command], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        tracker.stdout.readline()
        if os.fork() == 0:  # a worker, which holds the tracker's pipe until it is killed
            time.sleep(900)
        os._exit(0)
    """
    job.start(job.write("parallel.py", script), ranks=1).finish()
    assert not (job.folder / "segment").exists()


def test_a_rank_that_finishes_takes_its_children_with_it(job):
    script = """
        import os, subprocess, time
        if os.environ["RANK"] == "0":
            print(subprocess.Popen(["sleep", "900"]).pid)
        else:
            while not os.path.exists("go"):
                time.sleep(0.01)
    """
    job.start(job.write("leaves.py", script))
    child = int(job.wait_for(lambda: job.stdout.endswith("\n") and job.stdout))
    job.wait_for(lambda: not psutil.pid_exists(child))
    assert job.go_on().finish().events("fault") == []


def test_a_process_that_was_started_before_the_launcher_is_left_alone(job):
    command = 'sleep 900 & echo $!; exec "$@"'
    job.start(job.write("empty.py", ""), launcher=["sh", "-c", command, "sh", *LAUNCHER])
    job.finish()
    assert [process.pid for process in job.processes()] == [int(job.stdout)]


def test_a_rank_that_ignores_sigterm_is_killed_after_the_last_fault(job):
    script = """
        import os, signal, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: print("ignored"))
            open("ready", "w").close()
            time.sleep(900)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        raise RuntimeError("crash")
    """
    job.start("--max-restarts", 0, "--shutdown-timeout", 2, job.write("deaf.py", script)).finish(1)
    assert (job.stdout, job.processes()) == ("ignored\n", [])
    assert "rank 1" in job.last_line


def test_a_rank_that_cannot_be_killed_is_named_and_not_restarted_over(job):
    job.start("--max-restarts", 10, "--shutdown-timeout", 1, job.write("sleeps.py", "import time; time.sleep(900)"))
    stuck = job.pid_of(0)
    # A traced process stays until its tracer lets it go, as one that is stuck in a driver stays until that returns.
    if ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (PTRACE_SEIZE, stuck, 0, 0))) != 0:
        pytest.skip("this machine does not allow ptrace")
    try:
        job.signal_rank(1)
        job.finish(93)
    finally:
        os.kill(stuck, signal.SIGKILL)
        os.waitpid(stuck, 0)
    assert f"rank 0 (pid {stuck})" in job.last_line
    assert len(job.events("attempt_started")) == 1


def test_the_survivors_are_ended_while_a_killed_rank_is_still_on_its_way_out(job):
    script = "import os, time; os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and time.sleep(900)"
    job.start("--max-restarts", 1, "--shutdown-timeout", 600, job.write("sleeps.py", script))
    survivor, slow = job.pid_of(0), job.pid_of(1)
    # The launcher gets no SIGCHLD for it until its tracer has waited for it.
    if ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (PTRACE_SEIZE, slow, 0, 0))) != 0:
        pytest.skip("this machine does not allow ptrace")
    try:
        os.kill(slow, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(survivor), job.explain)
        assert len(job.events("attempt_started")) == 1
    finally:
        os.waitpid(slow, 0)
    assert "was ended by SIGKILL" in job.finish().stderr
    assert len(job.events("attempt_started")) == 2


def test_another_termination_signal_lets_the_survivors_clean_up(job):
    script = """
        import os, signal, sys, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("cleaned up")))
            os.write(1, b"ready\\n")
            time.sleep(900)
    """
    job.start("--max-restarts", 10, "--ft-rank-termination-signal", "SIGTERM", job.write("tidy.py", script))
    job.wait_for(lambda: job.stdout.count("ready") == 2)
    job.signal_rank(1)
    assert job.finish().stdout.count("cleaned up") == 1


def test_a_killed_rank_is_awaited_past_the_timeout_while_the_kernel_works_on_it(job):
    # A rank of the lowest priority, on a CPU that another process fills, takes as long to die as that process lives.
    script = """
        import os, subprocess, sys
        from ft_supervisor.processes.loop import Loop
        from ft_supervisor.ranks.group import RankGroup
        holds = "memory = b'x' * 2**29; print(flush=True); import time; time.sleep(900)"
        rank = subprocess.Popen([sys.executable, "-c", holds], stdout=subprocess.PIPE)
        rank.stdout.readline()
        hog = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
        for process in (rank, hog):
            os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
        os.sched_setscheduler(rank.pid, os.SCHED_IDLE, os.sched_param(0))
        loop = Loop()
        loop.after(1.0, lambda: (hog.kill(), os.sched_setscheduler(rank.pid, os.SCHED_OTHER, os.sched_param(0))))
        print(RankGroup("node", False, loop, None, lambda: [hog.pid]).kill(0.2, lambda: False))
        hog.kill()
    """
    assert job.execute(sys.executable, job.write("kills.py", script)).finish().stdout == "[]\n"


# NCCL makes its segments like this. It removes them when a communicator is destroyed, which a killed rank never does.
USES_NCCL = """
    import mmap, os, tempfile, time
    descriptor, path = tempfile.mkstemp(prefix="nccl-", dir="/dev/shm")
    os.ftruncate(descriptor, 4096)
    segment = mmap.mmap(descriptor, 4096)
    os.write(1, f"{path}\\n".encode())
    time.sleep(900)
"""


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_nccls_segments_go_with_their_attempt_and_a_strangers_stays(job, end):
    job.start("--max-restarts=1", "--ft-stall-warning=1", job.write("nccl.py", USES_NCCL))
    job.wait_for(lambda: job.stdout.count("\n") == 2)
    with tempfile.NamedTemporaryFile(prefix="nccl-", dir="/dev/shm") as strangers:
        job.wait_for_event("stall")  # a later timer of the launcher than its look at /dev/shm
        job.signal_rank(1)
        job.wait_for(lambda: job.stdout.count("\n") == 4)
        assert [os.path.exists(path) for path in job.stdout.split()] == [False, False, True, True]
        job.process.send_signal(end)
        wait_until(lambda: not job.processes(), job.explain)
        assert list(filter(os.path.exists, [*job.stdout.split(), strangers.name])) == [strangers.name]
