"""Scripts that send no heartbeats: their hangs are found and traced to a rank, and a healthy one is left alone."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time

import pytest

from support.harness import JOBS

PLAIN = JOBS / "plain.py"
IDLE = 2
LIMITS = ("--ft-freeze-timeout", 0.5, "--ft-collective-timeout", 1, "--ft-idle-timeout", IDLE, "--ft-stall-warning", 1)
QUICK = (*LIMITS, "--ft-gap-factor", 1, "--monitor-interval", 0.2)


def place_of(function):
    line = next(number for number, text in enumerate(PLAIN.read_text().splitlines(), 1) if f"# in {function}" in text)
    return f"{PLAIN}:{line} in {function}"


def diagnoses(job):
    assert all(each["is_certain"] for each in job.events("fault")), job.explain()
    return [
        (each["rank"], each["diagnosis"], each["timeout"] and each["timeout"]["kind"], each["place"])
        for each in job.events("fault")
    ]


@pytest.mark.parametrize("busy", [["spins"], pytest.param(["spins", "spins_with_the_gil"], marks=pytest.mark.long)])
def test_each_kind_of_hang_is_traced_to_its_rank_and_line_and_a_busy_one_is_only_warned_of(job, busy):
    hangs = {
        "freezes": ("freeze", "stopped"),
        "mismatches": ("mismatch", "collective"),
        "sleeps": ("hang", "idle"),
        "sleeps_with_the_gil": ("hang", "idle"),
        "outlives_its_exception": ("exception", "exit"),
        "outsleeps_a_timeout": ("hang", "gave_up"),
    }
    job.start("--max-restarts", 10, *QUICK, PLAIN, ",".join([*hangs, *busy]), ranks=3)
    for attempt, name in enumerate(busy, len(hangs)):
        stall = job.wait_for_event("stall", attempt=attempt, rank=1)
        assert (stall["is_idle"], stall["ranks"][1]["place"]) == (False, place_of(name))
        time.sleep(IDLE + 1)  # in which an idle job would be restarted
        job.signal_rank(1)
    expected = [(1, *diagnosis, place_of(name)) for name, diagnosis in hangs.items()]
    assert diagnoses(job.finish()) == [*expected, *[(1, "signal", None, "")] * len(busy)]
    assert all(each["others"] == [0, 2] for each in job.events("fault") if each["timeout"])

    asleep = job.events("fault")[2]["ranks"]
    assert [(each["optimizer_steps"], each["waits_in"]) for each in asleep] == [
        (3, "all_reduce"),
        (3, None),
        (3, "all_reduce"),
    ]
    assert f"at {place_of('sleeps')}. Ranks 0, 2 waited for it. Stacks: {job.folder}/logs/stacks.txt" in job.stderr
    assert f"Ranks 0, 2 wait for rank 1, at {place_of('spins')}." in job.stderr
    stacks = (job.folder / "logs" / "stacks.txt").read_text()
    assert "Pending: gloo:broadcast on [[3]]" in stacks and "in sleeps_with_the_gil" in stacks


@pytest.mark.long
def test_a_run_with_no_timeout_that_sleeps_freezes_and_holds_the_gil_ends_exact(job, clean_outcome):
    hangs = "time.sleep(900)", "die(signal.SIGSTOP)", "__import__('ctypes').PyDLL(None).sleep(900)"
    code = f"if rank == 1 and attempt < 3 and step == 7 + attempt: exec({hangs}[attempt])"
    assert job.train(*QUICK, at={"before_backward": code}).finish().outcome == clean_outcome()
    faults = job.events("fault")
    assert [(each["rank"], each["step"], each["is_certain"]) for each in faults] == [(1, 6 + n, True) for n in range(3)]
    assert all(rank["threads"] for each in faults for rank in each["ranks"])


def serve(converse):
    listener = socket.create_server(("127.0.0.1", 0))

    def accept():
        with listener, listener.accept()[0] as connection:
            converse(connection)

    threading.Thread(target=accept, daemon=True).start()
    return str(listener.getsockname()[1])


@pytest.mark.parametrize(
    "phases",
    [
        "is_traced+compiles+downloads",
        pytest.param("evaluates+is_debugged+is_traced+computes+saves", marks=pytest.mark.long),
    ],
)
def test_no_healthy_job_is_killed(job, phases):
    long = IDLE + 1

    def trickle(connection):
        for _ in range(10 * long):
            connection.sendall(b"." * 100)
            time.sleep(0.1)

    def think(connection):
        time.sleep(long)
        connection.sendall(b"continue\n")
        connection.makefile().read()

    job.env |= {"LONG": str(long), "SERVER": serve(trickle), "TERMINAL": serve(think)}
    job.start(*QUICK, PLAIN, phases)
    pid = int(job.wait_for(lambda: job.stdout.split()[1:])[0])
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(16, pid, 0, 0) == 0:  # PTRACE_ATTACH, which stops it as gdb does
        os.waitpid(pid, 0)
        time.sleep(long)
        job.go_on()
        ptrace(17, pid, 0, 0)
    assert job.go_on().finish().events("fault") == []
    assert {each["is_idle"] for each in job.events("stall")} == {False}


def test_a_job_whose_ranks_are_all_stopped_counts_as_suspended(job):
    script = "import os, time\nos.write(1, b'.')\nwhile not os.path.exists('go'): sum(range(10**4)); time.sleep(0.001)"
    job.start(*QUICK, job.write("busy.py", script)).wait_for(lambda: job.stdout == "..")
    for number in (signal.SIGSTOP, signal.SIGCONT):
        job.signal_rank(0, number)
        job.signal_rank(1, number)
        time.sleep((IDLE + 1) * (number == signal.SIGSTOP))  # the suspension itself
    assert job.go_on().finish().events("fault") == []


def test_one_flag_turns_it_all_off(job):
    script = f"import os, time\ntime.sleep({IDLE + 1})\nprint(len(os.listdir('/proc/self/task')))"
    job.start(*QUICK, "--ft-hang-detection", "off", job.write("sleeps.py", script), ranks=1).finish()
    assert (job.stdout, job.events("fault"), job.events("stall")) == ("1\n", [], [])


def test_a_program_that_is_not_python_is_watched_from_outside(job):
    script = "case $TORCHELASTIC_RESTART_COUNT$RANK in 01) kill -STOP $$$$;; 0?|1?) exec sleep 900;; esac"
    job.start("--max-restarts", 10, *QUICK, "--no-python", "sh", "-c", script).finish()
    assert [(each["diagnosis"], each["timeout"]["kind"]) for each in job.events("fault")] == [
        ("freeze", "stopped"),
        ("hang", "idle"),
    ]
    assert job.events("fault")[0]["rank"] == 1
    assert job.stderr.count("only processes, CPU use and I/O are watched") == 1


def test_a_kill_is_put_down_to_memory_only_in_the_attempt_in_which_the_kernel_has_counted_one(job):
    script = """
        import os, ft_worker as ft
        client = ft.RankMonitorClient()
        client.init_workload_monitoring()  # returns once the launcher watches this attempt, and so has read the count
        client.send_heartbeat()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            with open("cgroup/memory.events", "w") as counter:
                counter.write("oom_kill_disable 0\\noom_kill 1\\n")
        os.kill(os.getpid(), 9)
    """
    counter = job.folder / job.write("cgroup/memory.events", "oom_kill 0\n")
    with_counter = f"from ft_worker import cgroup; cgroup.ROOT = cgroup.Path('{counter.parent}')"
    launcher = [sys.executable, "-c", f"{with_counter}; import ft_supervisor.__main__"]
    job.start("--max-restarts", 2, job.write("dies.py", script), ranks=1, launcher=launcher).finish(1)
    assert diagnoses(job) == [(0, each, None, "") for each in ("signal", "out_of_memory", "signal")]


def test_failures_are_told_apart_and_the_job_ends_with_the_first_cause(job):
    job.start("--max-restarts", 3, PLAIN, "dies,raises,raises_and_lingers,has_a_cuda_error").finish(1)
    assert diagnoses(job) == [
        (1, "signal", None, ""),
        (1, "exception", None, place_of("raises")),
        (1, "exception", None, place_of("raises_and_lingers")),
        (1, "cuda_error", None, place_of("has_a_cuda_error")),
    ]
    first, last, ending = job.stderr.splitlines()[-3:]
    assert first.startswith("ft: the first fault, in attempt 0: rank 1 (")
    assert first.endswith(") was ended by SIGKILL. Rank 0 was a victim.")
    assert "the last fault, in attempt 3" in last and "had a CUDA error" in last
    assert ending.startswith("ft: the job failed at rank 1") and "ft_supervisor/" not in job.stderr


def test_a_cold_rank_reports_its_exception_and_is_ended_if_it_outlives_it(job):
    script = """
    import os, threading, time
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        threading.Thread(target=time.sleep, args=[900]).start()
    raise KeyError("x")
    """
    flags = "--ft-warm-start", "off", "--max-restarts", 1
    job.start(*QUICK, *flags, job.write("cold.py", script), ranks=1).finish(1)
    place = f"{job.folder}/cold.py:5 in <module>"
    assert diagnoses(job) == [(0, "exception", "exit", place), (0, "exception", None, place)]


def test_ranks_that_a_script_spawns_are_watched_named_and_ended(job):
    job.start("--max-restarts", 10, *QUICK, PLAIN, "dies,raises,freezes,sleeps,is_terminated", ranks=1).wait_for(
        lambda: job.stdout
    )
    job.process.terminate()
    assert diagnoses(job.finish(75)) == [
        (1, "signal", None, ""),
        (1, "exception", None, place_of("raises")),
        (1, "freeze", "stopped", place_of("freezes")),
        (1, "hang", "idle", place_of("sleeps")),
    ]
    assert all(each["others"] == [0] for each in job.events("fault"))
    assert {each["pid"] for each in job.events("fault")}.isdisjoint(
        each["pids"][0] for each in job.events("attempt_started")
    )
    assert (job.processes(), job.events("warning")) == ([], [])


def test_a_helper_or_trial_that_ends_badly_is_no_fault_and_the_next_trial_is_watched(job):
    script = """
    import os, sys, time, torch.distributed as dist, torch.multiprocessing as mp
    def join(name, rank, size):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/{name}", rank=rank, world_size=size)
    def trial(name, rank):
        join(name, rank, 2)
        dist.barrier()
        if name == "bad":
            os._exit(1)
        end = time.monotonic() + 2
        while time.monotonic() < end: pass
    def engine():
        join("engine", 0, 1)
        os.kill(os.getpid(), 15)
    def mismatch(rank):
        join("last", rank, 2)
        dist.broadcast(__import__("torch").ones(1), src=1 - rank)
    def run(*jobs):
        children = [mp.get_context("fork").Process(target=each[0], args=each[1:]) for each in jobs]
        for action in ("start", "join"):
            for each in children: getattr(each, action)()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        run([engine], *([trial, name, rank] for name in ("good", "bad") for rank in (0, 1)))
        print("swept")
        run([mismatch, 0], [mismatch, 1])
    """
    flags = "--max-restarts", 10, *QUICK, "--ft-idle-timeout", "none"  # a deadlock is idle too, and either may be first
    faults = job.start(*flags, job.write("sweep.py", script), ranks=1).finish().events("fault")
    assert (job.stdout, [each["timeout"]["kind"] for each in faults]) == ("swept\n", ["collective"])


def test_being_watched_makes_torch_compile_compile_nothing_more(job):
    script = """
    import time, torch
    from torch._dynamo.utils import counters
    torch._dynamo.config.error_on_recompile = True
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    model, step = torch.compile(net, backend="eager"), torch.compile(optimizer.step, backend="eager")
    for _ in range(10):
        model(torch.ones(2)).backward()
        step()
        time.sleep(0.1)  # for the launcher to look
    print(counters["stats"]["unique_graphs"])
    """
    flags = "--ft-stall-warning", 1, "--monitor-interval", 0.05
    assert job.start(*flags, job.write("compiled.py", script), ranks=1).finish().stdout == "2\n"


@pytest.mark.long
def test_a_rank_that_waits_inside_run_is_shown_in_the_call_that_the_script_has_made(job):
    job.train("--ft-stall-warning", 1, at={"before_leaving": "rank and pause()"}, epochs=1, batches=2)
    job.wait_for_pause()
    job.wait_for(lambda: any(each["ranks"][0]["waits_in"] == "the end of Run" for each in job.events("stall")))
    job.go_on().finish()
