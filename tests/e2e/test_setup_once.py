"""A restart begins after the script's set-up where that is safe, and from the top, with a reason, where it is not."""

import json
import os
import signal
import textwrap

import psutil
import pytest

from support.harness import JOBS
from support.runner import kill_together

SCRIPT = JOBS / "slow_setup.py"
PAUSE_ONCE = "if attempt == 0 and done == 1 and rank == 0: pause()"


def arguments(**settings):
    return SCRIPT, json.dumps({key: textwrap.dedent(v) if isinstance(v, str) else v for key, v in settings.items()})


def start(job, *flags, **settings):
    return job.start("--max-restarts", 30, *flags, *arguments(**settings))


def skipped_setups(job):
    return [each.get("is_after_setup", False) for each in job.events("attempt_started")]


def reasons(job):
    return [each["reason"] for each in job.events("setup_repeated")]


def states(job):
    return {each["state"] for each in job.notes("done")}


def clean_states(make_job, **settings):
    return states(make_job("clean").run_unsupervised(*arguments(**settings)))


def test_the_set_up_is_done_once_and_each_restart_goes_on_from_its_very_state(job, make_job):
    job.write("lines", "first\nsecond\n" + "more\n" * 10_000)
    setup = """
        import faulthandler, logging, psutil, tqdm
        from multiprocessing import Pool
        from torch.utils.tensorboard import SummaryWriter
        os.environ.setdefault("MASTER_PORT", "1")
        os.environ["ROLE_NAME"] = os.environ["ROLE_RANK"] = "own"
        with Pool(1) as pool:
            pool.map(abs, [1])
        list(tqdm.tqdm(range(3)))
        torch.set_num_threads(2)
        torch.ones(10**6).sum()
        writer = SummaryWriter(f"board-{rank}")
        writer.add_scalar("attempt", -1, 0)
        lines, log, this = open("lines", "rb", buffering=0), open(f"log-{rank}", "w"), psutil.Process()
        lines.readline()
        log.write("header\\n")
        copy = os.dup(1)
        signal.signal(signal.SIGUSR2, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
    """
    joined = """
        import gc
        found = [lines.readline().decode(), torch.ones(10**6).sum().item(), torch.get_num_threads()]
        found += [this.pid == os.getpid(), os.environ["ROLE_RANK"], gc.isenabled()]
        found += [open("/proc/self/oom_score_adj").read()]
        note("found", found=[*found, list(signal.pthread_sigmask(signal.SIG_BLOCK, []))])
        torch.set_num_threads(1)
        list(tqdm.tqdm(range(3)))
        writer.add_scalar("attempt", attempt, attempt + 1)
        writer.flush()
        print(attempt, file=log, flush=True)
        os.write(copy, b"attempt %d" % attempt)
    """
    start(job, "--redirects", 3, kills=2, setup=setup, joined=joined).finish()
    assert (skipped_setups(job), reasons(job), len(job.notes("setup"))) == ([False, True, True], [], 2)
    assert states(job) == clean_states(make_job)
    with open("/proc/self/oom_score_adj") as score:
        expected = ["second\n", 10**6, 2, True, "own", True, score.read(), [signal.SIGWINCH]]
    assert [each["found"] for each in job.notes("found")] == [expected] * 6
    assert len({str(each["draws"]) for each in job.notes("joined", rank=1)}) == 1
    assert (job.folder / "log-1").read_text() == "header\n0\n1\n2\n"
    outputs = sorted(job.folder.glob("logs/**/attempt_*/1/stdout.log"))
    assert [each.read_text() for each in outputs] == ["attempt 0", "attempt 1", "attempt 2"]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scalars = EventAccumulator(str(job.folder / "board-0")).Reload().Scalars("attempt")
    assert sorted(each.value for each in scalars) == [-1, 0, 1, 2]
    assert not job.processes()


LEFT_BEHIND = {
    "the thread worker": "threading.Thread(target=time.sleep, args=[999], name='worker', daemon=True).start()",
    "a child process": "kept = multiprocessing.Pool(1)",
    "a connection": "kept = socket.socketpair()",
    "a pipe": "kept = os.pipe()",
    "the shared memory": "kept = multiprocessing.Lock()",
    "archive-0 open for writing": "kept = zipfile.ZipFile('archive-0', 'w')",
    "a lock on": "fcntl.flock(kept := open('locked', 'a'), fcntl.LOCK_EX)",
    "an alarm": "signal.alarm(999)",
    "native threads": "for _ in range(64): _thread.start_new_thread(time.sleep, (999,))",
    "where the read of MASTER_PORT at": "kept = os.pipe(); os.getenv('MASTER_PORT')",
    "running in the background": "os.system('sleep 999 &')",
}


def test_a_set_up_that_leaves_what_a_fork_would_lose_is_done_again_and_says_why(job, make_job):
    setup = f"""
        import _thread, fcntl, multiprocessing, socket, threading, zipfile
        if rank == 0:
            exec({[*LEFT_BEHIND.values(), LEFT_BEHIND["a pipe"], "", ""]!r}[earlier_setups])
    """
    kills = len(LEFT_BEHIND) + 2
    start(job, kills=kills, steps=2 * kills + 2, setup=setup).finish()
    assert skipped_setups(job) == [False] * kills + [True]
    assert len(reasons(job)) == len(LEFT_BEHIND), reasons(job)
    assert [words for words, reason in zip(LEFT_BEHIND, reasons(job), strict=True) if words not in reason] == []
    assert "ft: the restart repeats the set-up: rank 0 has the thread worker at the end of its set-up" in job.stderr
    assert states(job) == clean_states(make_job, steps=2 * kills + 2)


# For each: what the set-up does, and what training then does to its files.
ON_DISK = {
    "best.json": ("os.path.exists('best.json')", "open('best.json', 'w').close()"),
    "extra.pt": ("with suppress(FileNotFoundError): torch.load('extra.pt')", "torch.save(1, 'extra.pt')"),
    "score": ("Path('score').write_text('1'); Path('score').read_text()", "Path('score').write_text('22')"),
    "trials": ("os.makedirs('trials'); list(Path('trials').glob('*'))", "Path('trials/0').touch()"),
    "scratch": ("folder = tempfile.TemporaryDirectory('scratch')", "folder.cleanup()"),
    ".npy": ("file, name = tempfile.mkstemp('.npy'); os.close(file)", "os.remove(name)"),
    "vocabulary": ("Path('vocabulary').write_text('a')", "os.remove('vocabulary')"),
    "read.log": ("log = open('read.log', 'a'); Path('read.log').read_text()", "print(file=log, flush=True)"),
    "rotated.log": ("log = open('rotated.log', 'a')", "os.rename('rotated.log', 'old')"),
}


def test_a_set_up_whose_files_have_changed_is_done_again(job):
    unchanged = ("os.path.exists('best.json'); os.path.isdir('checkpoints')", "")
    setup = f"""
        import tempfile
        from contextlib import suppress
        from pathlib import Path
        before, after = {[*ON_DISK.values(), unchanged]!r}[earlier_setups]
        if rank == 0:
            exec(before)
    """
    step = "if rank == 0 and done == 1: time.sleep(0.02); exec(after)  # a file's time is a few milliseconds coarse"
    start(job, kills=len(ON_DISK) + 1, steps=30, setup=setup, step=step).finish()
    assert skipped_setups(job) == [False] * (len(ON_DISK) + 1) + [True]
    assert [name for name, reason in zip(ON_DISK, reasons(job), strict=True) if f"{name} in it" not in reason] == []


def test_logs_a_closed_pool_and_a_batch_from_a_worker_do_not_cost_the_fork(job):
    setup = """
        import logging.handlers, multiprocessing, pathlib
        log = logging.getLogger("own")
        log.addHandler(logging.handlers.RotatingFileHandler(f"rotating-{rank}", maxBytes=10**6))
        log.error("set-up")
        resolved = pathlib.Path("resolved").resolve()
        is_new, table = not os.path.exists(f"table-{rank}"), open(f"table-{rank}", "a")
        table.write("header\\n" * is_new)
        pool = multiprocessing.Pool(1)
        pool.map(abs, [1])
        pool.close()
        batch = next(iter(torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1)))
    """
    joined = """
        note("batch", found=[batch.tolist(), batch.is_shared()])
        batch += 1
        time.sleep(0.02)  # a file's time is a few milliseconds coarse
        log.error("joined")
        resolved.write_text(str(attempt))
        print(attempt, file=table, flush=True)
    """
    start(job, kills=2, setup=setup, joined=joined).finish()
    assert (skipped_setups(job), reasons(job)) == ([False, True, True], [])
    assert [each["found"] for each in job.notes("batch")] == [[[0, 1], True]] * 6
    assert (job.folder / "table-0").read_text() == "header\n0\n1\n2\n"


def test_each_attempt_starts_its_own_timer_for_tracebacks(job):
    setup = "import faulthandler; faulthandler.dump_traceback_later(999); note('timer')"
    start(job, kills=1, setup=setup, end="faulthandler.cancel_dump_traceback_later()").finish()
    assert (skipped_setups(job), len(job.notes("setup")), len(job.notes("timer"))) == ([False, True], 2, 4)


def test_the_fork_comes_before_the_script_reads_what_belongs_to_its_attempt(job):
    setup = """
        note("above")
        port, count = os.environ["MASTER_PORT"], os.getenv("TORCHELASTIC_RESTART_COUNT")
        note("below", count=count)
    """
    start(job, kills=2, setup=setup, joined="assert port == os.environ['MASTER_PORT']").finish()
    assert skipped_setups(job) == [False, True, True]
    assert len(job.notes("above", rank=0)) == 1
    assert [each["count"] for each in job.notes("below", rank=0)] == ["0", "1", "2"]


@pytest.mark.real_template
def test_the_fork_comes_before_wandb_starts_and_the_job_stays_one_run(job, make_job):
    job.write("train.py", "import wandb\n" + SCRIPT.read_text())
    setup = "if rank == 0: wandb.init(); note('run', id=wandb.run.id)"
    job.start("train.py", arguments(kills=1, setup=setup, step="rank or wandb.log({'step': step})")[1]).finish()
    assert (skipped_setups(job), len(job.notes("setup"))) == ([False, True], 2)
    assert len(job.notes("run")) == 2
    assert len({each["id"] for each in job.notes("run")}) == 1
    assert states(job) == clean_states(make_job)


def test_after_an_attempt_from_the_fork_fails_before_its_first_step_the_next_starts_from_the_top(job, make_job):
    joined = "if os.getpid() != first: raise RuntimeError('it cannot do without its first process')"
    start(job, kills=5, steps=12, setup="first = os.getpid()", joined=joined).finish()
    assert skipped_setups(job) == [False, True, False, True, False, False]
    assert ["before its first step" in reasons(job)[0], "2 attempts in a row" in reasons(job)[1]] == [True, True]
    assert "raised RuntimeError" in job.stderr
    assert states(job) == clean_states(make_job, steps=12)


def test_a_fork_that_is_killed_costs_only_the_set_up(job, make_job):
    start(job, kills=2, step=PAUSE_ONCE).wait_for_pause()
    kill_together([psutil.Process(job.wait_for_event("setup_forked")["pids"][0])])
    job.go_on().finish()
    assert skipped_setups(job) == [False, False, True]
    assert "has ended" in reasons(job)[0]
    assert states(job) == clean_states(make_job)


def test_short_memory_costs_the_forks(job):
    scarce = """
        import os, psutil
        plain = psutil.virtual_memory
        psutil.virtual_memory = lambda: plain()._replace(available=10**7) if os.path.exists("scarce") else plain()
    """
    job.install("sitecustomize", scarce)
    start(job, kills=1, setup="kept = torch.ones(10**7)", step=PAUSE_ONCE).wait_for_pause()
    forks = job.wait_for_event("setup_forked")["pids"]
    (job.folder / "scarce").touch()
    job.wait_for(lambda: not any(map(psutil.pid_exists, forks)))
    job.go_on().finish()
    assert skipped_setups(job) == [False, False]
    assert "too little free memory" in reasons(job)[0]


# torch's two native calls that start the driver, which a build for the CPU does not have.
WITH_A_GPU = """
    import os, sys
    from ft_worker.startup.import_callbacks import when_imported

    def start_driver():
        assert os.environ.setdefault("DRIVER_IN", str(os.getpid())) == str(os.getpid()), "CUDA does not survive a fork"
        return 1

    calls = {"_cuda_init": start_driver, "_cuda_getDeviceCount": start_driver}
    when_imported("torch.cuda", lambda _: vars(sys.modules["torch._C"]).update(calls))
    when_imported("torch.cuda", lambda cuda: setattr(cuda, "_is_compiled", lambda: False))
"""


@pytest.mark.real_template
def test_the_set_up_ends_where_cuda_starts_and_not_where_it_is_asked_for(job):
    job.customize_ranks(WITH_A_GPU)
    setup = """
        assert torch._C._cuda_getDeviceCount() == 1
        note("above")
        torch._C._cuda_init()
        note("below")
    """
    start(job, kills=1, setup=setup).finish()
    assert skipped_setups(job) == [False, True]
    assert (len(job.notes("above", rank=0)), len(job.notes("below", rank=0))) == (1, 2)


@pytest.mark.gpu
def test_a_rank_that_comes_from_the_fork_trains_on_cuda(job, make_job):
    setup = """
        assert torch.cuda.is_available() and torch.cuda.device_count()
        note("above")
        net, data = net.cuda(), data.cuda()
    """
    start(job, kills=2, setup=setup, end="net.cpu()").finish()
    assert (skipped_setups(job), len(job.notes("above"))) == ([False, True, True], 2)
    assert states(job) == states(start(make_job("clean"), setup=setup, end="net.cpu()").finish())


def test_one_setting_turns_it_off(job):
    start(job, "--ft-setup-once=off", kills=1).finish()
    assert (skipped_setups(job), reasons(job), len(job.notes("setup"))) == ([False, False], [], 4)
    assert not job.events("setup_forked")


def test_a_script_that_resumes_itself_starts_from_the_top_and_keeps_no_fork(job):
    script = """
        import os, time, torch, ft_worker
        print("top", flush=True)
        torch.distributed.init_process_group("gloo")
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        while not os.path.exists("go"):
            time.sleep(0.01)
        os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    job.start("--max-restarts", 1, job.write("own.py", script), ranks=1)
    (fork,) = job.wait_for_event("setup_forked")["pids"]
    job.wait_for(lambda: not psutil.pid_exists(fork))
    job.go_on().finish()
    assert (job.stdout, reasons(job), len(job.events("setup_forked"))) == ("top\ntop\n", [], 1)


def test_nodes_skip_the_set_up_together_and_repeat_it_when_the_world_size_changes(nodes):
    step = "time.sleep(0.01)\nif attempt == 1 and done == 2: note('running')"
    nodes.will_run(
        "--nnodes", "1:2", "--rdzv-conf", "last_call_timeout=60", *arguments(kills=1, steps=10**4, step=step)
    )
    first, second = nodes.begin("a", "b")
    first.wait_for_note("running", count=2)
    os.kill(second.process.pid, signal.SIGKILL)
    first.wait_for(lambda: len(skipped_setups(first)) >= 3)
    assert skipped_setups(first)[:3] == [False, True, False]
    assert skipped_setups(second) == [False, True]
    assert reasons(first)[:1] == ["the ranks or the world size have changed"]


LIGHTNING = """
    import glob, hashlib, os, signal, sys, torch, lightning as L, ft_worker as ft
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    print("set-up")
    L.seed_everything(0)

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())

        def training_step(self, batch):
            if str(self.global_step) in sys.argv[2:] and not os.path.exists(mark := f"killed-{self.global_step}"):
                open(mark, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            print("step", self.global_step)
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model, loader = Model(), torch.utils.data.DataLoader(torch.randn(16, 4), 2, shuffle=True)
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    loggers[1].experiment.add_text("set-up", "done")
    callbacks = [ft.LightningCallback("own", save_every=1)] if sys.argv[1] == "own folder" else []
    callbacks.append(L.pytorch.callbacks.ModelCheckpoint("saved", save_last=True, every_n_train_steps=3))
    is_resumed = os.path.isdir("saved") | os.path.exists("saved/last.ckpt") | bool(glob.glob("*/*.ckpt"))
    options = {"enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = L.Trainer(max_epochs=2, logger=loggers, callbacks=callbacks, accelerator="cpu", **options)
    trainer.fit(model, loader, ckpt_path="saved/last.ckpt" if is_resumed else None)
    print(hashlib.sha256(model.net[0].weight.detach().numpy().tobytes()).hexdigest())
"""


@pytest.mark.parametrize("callback", ["own folder", pytest.param("none", marks=pytest.mark.long)])
def test_a_lightning_script_skips_all_that_comes_before_fit(make_job, callback):
    job, clean = jobs = make_job("killed"), make_job("clean")
    for each, kills in zip(jobs, ([5, 11], []), strict=True):
        each.start(each.write("fit.py", LIGHTNING), callback, *kills, ranks=1)
    lines, clean_lines = (each.finish().stdout.splitlines() for each in jobs)
    assert (skipped_setups(job), reasons(job), lines.count("set-up")) == ([False, True, True], [], 1)
    assert (lines[-1], lines.count("step 0")) == (clean_lines[-1], 1)
    (rows,), (clean_rows,) = ([path.read_text() for path in each.folder.glob("csv/*/*/metrics.csv")] for each in jobs)
    assert rows == clean_rows
    assert len(list(job.folder.glob("board/*/*"))) == len(list(clean.folder.glob("board/*/*"))) == 1


@pytest.mark.long
def test_a_lightning_logger_keeps_its_folder_if_the_set_up_ends_before_it_is_first_used(job):
    script = LIGHTNING.replace(
        'loggers[1].experiment.add_text("set-up", "done")',
        'torch.distributed.init_process_group("gloo"); [each.log_hyperparams({}) for each in loggers]',
    )
    job.start(job.write("fit.py", script), "none", 5, 11, ranks=1).finish()
    assert skipped_setups(job) == [False, True, True]
    assert [each.name for each in job.folder.glob("*/lightning_logs/*")] == ["version_0"] * 2


TRAINER = """
    import os, torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint
    print("set-up")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(8, (32, 4))]
    last = get_last_checkpoint("out") if os.path.isdir("out") else None
    arguments = TrainingArguments("out", max_steps=8, save_steps=2, use_cpu=True, ddp_backend="gloo")
    Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=last)
"""


@pytest.mark.long
def test_a_trainer_script_that_looks_for_its_checkpoint_skips_all_before_its_training_arguments(job):
    job.start("--ft-inject", "kill:rank=1:step=6", job.write("train.py", TRAINER)).finish()
    assert (skipped_setups(job), reasons(job), job.stdout.count("set-up")) == ([False, True], [], 2)
