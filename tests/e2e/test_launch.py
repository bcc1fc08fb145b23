"""`ft_supervisor.launch`, from a script and from a notebook."""

import json
import os
import signal
import sys

import pytest

from support.environments import python_with
from support.harness import loopback_addresses, read_lines
from support.launch_scripts import LIGHTNING_FUNCTION, TOY_FUNCTION, toy_settings
from support.runner import wait_until

KILL_AND_PAUSE = {"after_step": "(rank, step, attempt) == (1, 3, 0) and die(); step == 9 and pause()"}


def run(job, text, *arguments, python=sys.executable):
    return job.execute(python, job.write("main.py", text), *arguments)


def toy_script(at):
    """It has no `__main__` guard."""
    launch = f"ft_supervisor.launch(toy, args=[{toy_settings(at)!r}], nproc_per_node=2, log_dir='logs')"
    return f"{TOY_FUNCTION}\nprint('top')\nprint({launch})"


def stop_at_the_pause(job, send):
    job.wait_for_pause(2)
    send()
    wait_until(lambda: job.events("stop_requested"), job.explain)
    job.go_on()


def assert_no_step_redone(job, since):
    steps = [each["step"] for each in job.notes("step", rank=0) if each["step"] >= since]
    assert steps == list(range(since, 25))


def test_a_function_survives_a_kill_and_sigterm_and_the_same_call_resumes(job, clean_outcome):
    run(job, toy_script(KILL_AND_PAUSE))
    stop_at_the_pause(job, job.process.terminate)
    job.finish(75)
    assert job.last_line.endswith("make the same call of ft_supervisor.launch again.")
    assert [(each["is_warm"], each.get("is_after_setup")) for each in job.events("attempt_started")][1] == (True, True)
    assert job.events("not_preloaded") == []
    assert run(job, toy_script(KILL_AND_PAUSE)).finish().stdout == "top\n{0: 24, 1: 24}\n"
    assert job.outcome == clean_outcome()
    assert_no_step_redone(job, since=5)
    assert (job.processes(), job.leftover_files()) == ([], [])


@pytest.mark.long
@pytest.mark.parametrize("is_redirected", [False, True])
def test_the_callers_death_saves_and_leaves_nothing(job, clean_outcome, is_redirected):
    script = toy_script({"after_step": "step == 9 and pause(); print(step, file=sys.stderr)"})
    script = f"import io, sys\nsys.stderr = io.StringIO()\n{script}" if is_redirected else script
    run(job, script)
    stop_at_the_pause(job, job.process.kill)
    wait_until(lambda: not job.processes(), job.explain)
    assert (job.events("fault"), job.events("warning"), job.leftover_files()) == ([], [], [])
    run(job, script).finish()
    assert job.outcome == clean_outcome()
    assert_no_step_redone(job, since=1)


@pytest.mark.long
def test_sigint_to_every_process_saves(job):
    def interrupt():
        os.kill(job.wait_for_event("job_started")["pid"], signal.SIGINT)
        job.process.send_signal(signal.SIGINT)

    run(job, toy_script({"after_step": "step == 9 and pause()"}))
    stop_at_the_pause(job, interrupt)
    assert job.finish(-signal.SIGINT).last_line == "KeyboardInterrupt"
    assert job.events("warning") == []
    assert job.events("saved")[-1]["step"] == job.notes("step")[-1]["step"]


@pytest.mark.long
def test_further_interrupts_end_ranks_that_do_not_stop(job):
    script = f"{TOY_FUNCTION}\nft_supervisor.launch(toy, args=sys.argv[1:], shutdown_timeout='1h')"
    run(job, script, toy_settings({"after_step": "pause()"})).wait_for_pause()
    wait_until(lambda: job.process.send_signal(signal.SIGINT) or job.has_ended(), job.explain, interval=0.5)
    assert "KeyboardInterrupt" in job.stderr
    assert job.processes() == []


@pytest.mark.long
def test_values_and_errors_come_back_as_the_callers_own_classes(job):
    job.write("helper.py", "def double(value): return 2 * value")
    job.write("far/away.py", "FACTOR = 5")
    script = """
        import concurrent.futures, dataclasses, functools, multiprocessing, os, sys, threading
        from os import environ
        import pytest
        import ft_supervisor, helper
        sys.path.append("far")
        import away

        SCALE = 1

        @dataclasses.dataclass
        class Result:
            value: int
            @functools.cached_property
            def scaled(self):
                return self.value * SCALE

        class Diverged(Exception):
            pass

        def wrap(value):
            return Result(value)

        @functools.cache
        def count(to):
            return to and 1 + count(to - 1)

        def make(offset):
            def work(first, *, second):
                assert sys.argv[1:] == ["--flag"]
                if os.environ["RANK"] == "2":
                    sys.exit()
                value = helper.double(first) + second * away.FACTOR + offset + count(int(environ["RANK"]))
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    return pool.apply(wrap, [value])
            return work

        def fail():
            if os.environ["RANK"] == "1":
                raise Diverged("the loss is " + sys.argv[1])

        with concurrent.futures.ThreadPoolExecutor() as pool:
            results = pool.submit(ft_supervisor.launch, make(100), args=[1], kwargs={"second": 2}, nproc_per_node=3)
        assert results.result() == {0: Result(112), 1: Result(113), 2: None}
        SCALE = 2
        assert Result(1).scaled == 2

        with pytest.raises(ft_supervisor.JobFailed, match="(?s)rank 1 .* in fail.*Diverged: the loss is --f") as found:
            ft_supervisor.launch(fail, nproc_per_node=2, max_restarts=1, log_dir=os.devnull)
        assert (found.value.exit_code, found.value.rank, type(found.value.__cause__)) == (1, 1, Diverged)

        with pytest.raises(ft_supervisor.JobFailed, match="was ended by SIGKILL"):
            ft_supervisor.launch(lambda: os.kill(os.getpid(), 9))
        with pytest.raises(ft_supervisor.JobFailed, match="finished, but what rank 0 returned .*lock"):
            ft_supervisor.launch(lambda: threading.Lock())
    """
    run(job, script, "--flag").finish()


@pytest.mark.long
def test_a_module_that_launches_as_it_is_imported_does_not_recurse(job):
    job.write("train.py", "import ft_supervisor\ndef work(): pass\nft_supervisor.launch(work)")
    assert "RuntimeError: launch() was called inside a rank" in run(job, "import train").finish(1).stderr


@pytest.mark.long
def test_a_variable_that_the_function_sets_reaches_the_library_that_it_imports(job):
    script = """
        import os, ft_supervisor

        def work():
            os.environ["HF_HOME"] = "/chosen"
            import transformers, huggingface_hub.constants
            return huggingface_hub.constants.HF_HOME

        print(ft_supervisor.launch(work))
    """
    assert run(job, script).finish().stdout == "{0: '/chosen'}\n"


@pytest.mark.long
def test_each_node_gets_the_values_of_its_own_ranks(make_job):
    script = """
        import os, sys, ft_supervisor
        node = int(sys.argv[2])
        flags = dict(nnodes=2, node_rank=node, master_addr=os.environ["HOST"], nproc_per_node=2)
        print(ft_supervisor.launch(lambda node: (node, os.environ["RANK"]), args=[node], **flags))
    """
    jobs, (host,) = [make_job("a"), make_job("b")], loopback_addresses(1)
    for number, job in enumerate(jobs):
        job.env["HOST"] = host
        run(job, script, "--node-rank", number)
    assert [each.finish().stdout for each in jobs] == ["{0: (0, '0'), 1: (0, '1')}\n", "{2: (1, '2'), 3: (1, '3')}\n"]


# Runs each cell that appears as `cell-N.json` in a real kernel. SIGUSR1 presses the notebook's stop button.
NOTEBOOK = """
import itertools, json, os, signal, sys, time
from jupyter_client import KernelManager

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(120)
signal.signal(signal.SIGUSR1, lambda *_: os.killpg(manager.provisioner.pgid, signal.SIGINT))
for number in itertools.count():
    while not os.path.exists(f"cell-{number}"):
        time.sleep(0.02)
    shown = []
    show = lambda message: shown.append(message["content"].get("text", ""))
    reply = client.execute_interactive(open(f"cell-{number}").read(), output_hook=show)["content"]
    cell = {"shown": "".join(shown), "error": reply.get("ename"), "text": reply.get("evalue")}
    with open("cells.jsonl", "a") as cells:
        print(json.dumps(cell), file=cells)
"""


class Notebook:
    def __init__(self, job, name):
        self.job, self.cells = job, 0
        for path in job.folder.glob("cell*"):
            path.unlink()
        job.env |= {"IPYTHONDIR": str(job.folder / name), "JUPYTER_RUNTIME_DIR": str(job.folder / name)}
        run(job, NOTEBOOK, python=python_with("ipykernel"))

    def start(self, text):
        (self.job.folder / self.job.write("next", text)).rename(self.job.folder / f"cell-{self.cells}")
        self.cells += 1

    def finish(self, error=None):
        (cell,) = self.job.wait_for(lambda: read_lines(self.job.folder / "cells.jsonl")[self.cells - 1 :])
        assert cell["error"] == error, json.dumps(cell, indent=1)
        return cell

    def run(self, text, error=None):
        self.start(text)
        return self.finish(error)


@pytest.mark.long
def test_a_notebook_resumes_its_own_fit_in_a_new_kernel_and_no_other(job):
    def steps():
        found = [each["step"] for each in job.notes("step", rank=0)]
        (job.folder / "notes.jsonl").unlink()
        return found

    launch = "print('result', ft_supervisor.launch(fit, args=[Config({})], nproc_per_node=2, log_dir='logs'))"
    notebook = Notebook(job, "first")
    notebook.run(LIGHTNING_FUNCTION)
    for name in ("kill", "pause"):
        job.write(name, "")
    notebook.start(launch.format(1.0))
    job.wait_for_note("step", 2, step=12)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for_event("stop_requested")
    (job.folder / "pause").unlink()
    shown = notebook.finish("KeyboardInterrupt")["shown"]
    assert "was ended by SIGKILL" in shown
    assert "Seed set to 0" in shown
    last = steps()[-1]

    assert "result" in notebook.run(launch.format(2.0))["shown"]
    assert steps() == list(range(1, 25))
    failed = notebook.run("def fail():\n    raise KeyError('in a cell')\nft_supervisor.launch(fail)", "JobFailed")
    assert "raise KeyError('in a cell')" in failed["text"]

    job.signal_everything(signal.SIGKILL)
    notebook = Notebook(job, "second")
    notebook.run(LIGHTNING_FUNCTION)
    resumed = notebook.run(launch.format(1.0))["shown"].partition("result")[2]
    assert steps() == list(range(last + 1, 25))
    assert notebook.run(launch.format(1.0))["shown"].partition("result")[2] == resumed != ""
    assert steps() == list(range(1, 25))


@pytest.mark.long
def test_an_unchanged_trainer_resumes_with_the_same_call(job, make_job):
    script = """
        import hashlib, os, signal, torch, ft_supervisor
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

        class Faults(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.is_world_process_zero:
                    print("step", state.global_step)
                    if os.path.exists(name := f"at-{state.global_step}"):
                        number = int(open(name).read())
                        os.remove(name)
                        os.kill(os.getpid(), number)

        def train(data):
            model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
            options = TrainingArguments("out", max_steps=12, use_cpu=True, disable_tqdm=True, report_to="none")
            Trainer(model, options, train_dataset=data, callbacks=[Faults()]).train()
            return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()

        torch.manual_seed(0)
        data = [{"input_ids": each, "labels": each} for each in torch.randint(16, (64, 6))]
        print(ft_supervisor.launch(train, args=[data], nproc_per_node=2, log_dir="logs", ft_seed=os.getenv("SEED")))
    """
    clean = make_job("clean")
    clean.env["SEED"] = job.env["SEED"] = "1"
    job.write("at-3", str(int(signal.SIGKILL)))
    job.write("at-7", str(int(signal.SIGTERM)))
    last = run(job, script).finish(75).stdout.split()[-1]
    del job.env["SEED"]  # the model is unseeded, and the run keeps its seed
    lines = run(job, script).finish().stdout.splitlines()
    assert [each for each in lines if each.startswith("step")] == [f"step {n}" for n in range(int(last) + 1, 13)]
    assert lines[-1] == run(clean, script).finish().stdout.splitlines()[-1]
    assert (len(job.events("fault")), job.events("not_preloaded")) == (1, [])
