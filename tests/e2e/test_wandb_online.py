"""The real wandb client against a stand-in server: a job is one run, and its charts have every row."""

import json
import signal
import subprocess
import sys

import pytest

from support.environments import launcher_with
from support.ftctl import ftctl
from support.harness import JOBS, LAUNCHER
from support.nodes import ENDLESS
from support.wandb_server import WandbServer

# It resumes by itself, and at each step in `events` runs some code once.
PLAIN = """
import json, os, signal, sys, time, uuid, wandb
options, log, events = json.loads(open("settings.json").read())
def pause():
    open("notes.jsonl", "a").write('{"kind": "paused"}\\n')
    while True:
        time.sleep(0.01)
die = lambda: os.kill(os.getpid(), 9)
run = wandb.init(**eval(options))
first = int(open("next").read()) if os.path.exists("next") else 0
for step in range(first, 20):
    exec(log)
    with open("next", "w") as file:
        file.write(str(step + 1))
    exec(events.get(str(step), ""))
os.remove("next")
"""
LOG, LOG_WITH_STEP = "wandb.log({'x': step})", "wandb.log({'x': step}, step=step)"
KILLS = {5: "die()", 6: "die()", 12: "raise RuntimeError", 15: "die()"}
ALL = list(range(20))
TOY = {
    "start": "import wandb; rank or wandb.init()",
    "after_step": "rank or wandb.log({'x': step}, step=step)",
    "end": "wandb.finish()",
}
TOY_STEPS = list(range(1, 25))
FIT = """
import os, sys, torch
class Net(torch.nn.Linear):
    calls = 0
    def forward(self, x):
        Net.calls += 1
        if Net.calls == 8 and (signals := os.listdir("signals")):
            os.remove(f"signals/{max(signals, key=len)}")
            os.kill(os.getpid(), int(max(signals, key=len)))
        return {"loss": super().forward(x).square().mean()}
data = [{"x": torch.full([2], each / 20)} for each in range(20)]
"""
LIGHTNING = f"""{FIT}
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(2, 1)
    def training_step(self, batch):
        self.log("loss", loss := self.net(**batch)["loss"])
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
logger = lightning.pytorch.loggers.WandbLogger()
trainer = lightning.Trainer(logger=logger, max_epochs=1, log_every_n_steps=1, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(data))
"""
TRAINER = f"""{FIT}
import transformers
arguments = transformers.TrainingArguments(
    "out", report_to="wandb", logging_steps=1, num_train_epochs=1, per_device_train_batch_size=1, use_cpu=True
)
transformers.Trainer(Net(2, 1), arguments, train_dataset=data).train()
"""


@pytest.fixture
def server(job):
    with WandbServer() as server:
        job.env |= server.variables
        yield server


def plain(job, *flags, options="{}", log=LOG, events=None, launcher=LAUNCHER):
    job.write("settings.json", json.dumps([options, log, events or {}]))
    return job.start("--max-restarts", 9, *flags, job.write("train.py", PLAIN), ranks=1, launcher=launcher)


def toy(job, *flags, then="", **settings):
    return job.train(*flags, at=TOY | {"after_step": f"{TOY['after_step']}\n{then}"}, **settings)


def assert_whole(run, values=ALL):
    assert (run.values("x"), run.overwritten, run.exit_code) == (values, 0, 0)
    assert run.values("_step") == values


def sync(job, server):
    command = [sys.executable, "-m", "wandb", "sync", *sorted(job.folder.glob("wandb/offline-run-*"))]
    subprocess.run(command, cwd=job.folder, env=job.env | server.variables, check=True)


def test_kills_leave_no_gap_in_a_run_with_the_users_id(job, server):
    log = "wandb.log({'x': step} | ({'page': wandb.Html('hello')} if step == 5 else {}))"
    plain(job, options="dict(id='mine', resume='never')", log=log, events={5: "die()", 6: "die()"}).finish()
    assert_whole(server.only_run)
    assert server.runs["mine"].values("page")[0]["path"] in server.runs["mine"].files
    assert job.processes() == []


@pytest.mark.long
@pytest.mark.parametrize("log", [LOG, LOG_WITH_STEP])
@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ("{}", {}),
        ("dict(id='mine')", {}),
        ("dict(id=uuid.uuid4().hex)", {}),
        ("dict(resume='auto')", {}),
        ("dict(settings=wandb.Settings(run_id='mine', resume='never'))", {}),
        ("{}", {"WANDB_RUN_ID": "mine", "WANDB_RESUME": "never"}),
    ],
)
def test_a_job_is_one_whole_run_whoever_chose_its_id(job, server, options, variables, log):
    job.env |= variables
    plain(job, options=options, log=log, events=KILLS).finish()
    assert_whole(server.only_run)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "variables", "kept"),
    [
        ("dict(id='first', resume='must')", {}, 20),
        ("dict(resume_from='first?_step=3')", {}, 4),
        ("dict(fork_from='first?_step=3')", {}, 4),
        ("dict(id='second')", {"WANDB_FORK_FROM": "first?_step=3"}, 4),
    ],
)
def test_only_the_first_attempt_rewinds_or_forks(job, server, options, variables, kept):
    plain(job, options="dict(id='first')").finish()
    job.env |= variables
    plain(job, options=options, events=KILLS).finish()
    *others, run = server.runs.values()
    assert (run.values("x"), run.overwritten, run.rewinds) == (ALL[:kept] + ALL, 0, int("resume_from" in options))
    assert [each.values("x") for each in others] == [ALL] * ("fork_from" in f"{options}{variables}".lower())


@pytest.mark.long
def test_a_restart_does_not_wait_for_a_server_that_takes_no_rows(job, server):
    server.takes_rows = False
    plain(job, events={5: "die()", 10: "pause()"}).wait_for_pause()
    assert server.only_run.rows == []
    job.signal_rank(0, signal.SIGSTOP)
    server.takes_rows = True
    job.signal_rank(0)
    job.finish()
    assert_whole(server.only_run)


@pytest.mark.long
@pytest.mark.parametrize("options", ["", "id='mine', resume='never'"])
def test_a_kill_inside_init_leaves_no_second_run(job, server, options):
    kill = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and setattr(wandb.Run, '_on_start', lambda run: die())"
    plain(job, options=f"{kill} or dict({options})").finish()
    assert len(job.events("fault")) == 1
    assert_whole(server.only_run)


@pytest.mark.long
def test_what_an_ended_row_lacks_goes_in_the_next(job, server):
    log = LOG_WITH_STEP + "\nif step == 7: 1 / first, wandb.log({'y7': 1}, step=step)"
    plain(job, log=log).finish()
    assert_whole(server.only_run)
    assert [row["_step"] for row in server.only_run.rows if "y7" in row] == [8]


@pytest.mark.long
def test_a_job_that_stops_or_gives_up_sends_its_last_rows(job, server):
    plain(job, "--ft-run-id", "job", events={5: "pause()"}).wait_for_pause()
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    assert server.only_run.values("x") == ALL[:6]
    plain(job, "--ft-run-id", "job", "--max-restarts", 0, events={9: "die()"}).finish(1)
    assert (server.only_run.values("x"), server.only_run.exit_code) == (ALL[:10], 1)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["online", "offline"])
def test_sigterm_to_every_process_and_a_relaunch_leave_no_gap(job, server, mode, clean_outcome):
    job.env["WANDB_MODE"] = mode
    at = TOY | {"after_backward": "step == 9 and pause()"}
    job.train("--ft-run-id", "job", at=at).wait_for_pause(2)
    job.signal_everything(signal.SIGTERM)
    job.wait_for(lambda: not any(each.name() == "wandb-core" and each.status() != "zombie" for each in job.processes()))
    job.go_on().finish(75)
    assert "failed while stopping" not in job.stderr
    assert job.train("--ft-run-id", "job", at=at).finish().outcome == clean_outcome()
    if mode == "offline":
        sync(job, server)
    assert_whole(server.only_run, TOY_STEPS)


@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 1])
def test_run_has_one_row_for_each_step_after_a_kill(job, server, rank):
    toy(job, then=f"(rank, attempt, step) == ({rank}, 0, 9) and die()").finish()
    assert_whole(server.only_run, TOY_STEPS)


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "loss", "axis", "first"),
    [(LIGHTNING, "loss", "trainer/global_step", 0), (TRAINER, "train/loss", "train/global_step", 1)],
    ids=["lightning", "trainer"],
)
def test_a_frameworks_logger_has_every_step_after_a_stop_and_a_kill(job, server, script, loss, axis, first):
    for number in signal.SIGTERM, signal.SIGKILL:
        job.write(f"signals/{number.value}", "")
    for exit_code in 75, 0:
        job.start("--ft-run-id", "job", job.write("train.py", script), ranks=1).finish(exit_code)
    points = {(row[axis], row[loss]) for row in server.only_run.rows if loss in row}
    assert (sorted(step - first for step, _ in points), server.only_run.overwritten) == (ALL, 0)
    assert len(job.events("resumed")) == 2


@pytest.mark.long
def test_each_training_of_hydras_sweep_keeps_its_run_though_all_calls_are_alike(job, server):
    script = """
import os, hydra, wandb
@hydra.main(version_base=None)
def main(config):
    with wandb.init() as run:
        for step in range(20):
            if not os.path.exists(done := f"done-{config.trial}-{step}"):
                run.log({"x": step, "trial": config.trial})
                open(done, "w").close()
                if config.trial and step == 5:
                    os.kill(os.getpid(), 9)
main()
"""
    job.start("--max-restarts", 2, job.write("train.py", script), "--multirun", "+trial=0,1,2", ranks=1).finish()
    assert [run.values("trial") for run in server.runs.values()] == [[trial] * 20 for trial in range(3)]
    for run in server.runs.values():
        assert_whole(run)


@pytest.mark.long
def test_a_finished_job_keeps_its_run_only_while_its_training_resumes(job, server):
    toy(job, "--ft-run-id", "job", epochs=1).finish()
    toy(job, "--ft-run-id", "job", epochs=1).finish()
    assert_whole(server.only_run, TOY_STEPS[:12])
    job.checkpoints.rename(job.folder / "removed")
    toy(job, "--ft-run-id", "job", epochs=1).finish()
    assert [each.values("x") for each in server.runs.values()] == [TOY_STEPS[:12]] * 2


@pytest.mark.long
@pytest.mark.parametrize("options", ["id='mine'", "id='mine', resume='never'", "fork_from='first?_step=0'"])
def test_the_same_command_with_no_run_id_continues_a_run_that_the_script_names(job, server, options):
    plain(job, options="dict(id='first')", log=LOG_WITH_STEP).finish()
    at = TOY | {"start": f"import wandb; rank or wandb.init({options})", "after_backward": "step == 9 and pause()"}
    job.train(at=at).wait_for_pause(2)
    job.process.send_signal(signal.SIGTERM)
    job.wait_for_event("stop_requested")
    job.go_on().finish(75)
    job.train(at=at).finish()
    _, run = server.runs.values()
    assert_whole(run, [0] * ("fork" in options) + TOY_STEPS)


@pytest.mark.long
@pytest.mark.parametrize("case", ["rewinds", "cannot rewind", "has not got the rows"])
def test_the_steps_that_are_redone_after_a_divergence_replace_the_diverged_ones(job, server, case):
    server.can_rewind = case == "rewinds"
    at = TOY | {
        "after_backward": "if (attempt, step) == (0, 12): net[0].weight.grad[3, 3] = float('nan')",
        "after_step": "rank or wandb.log({'x': step + 0 * net[0].weight.sum().item(), 'never': 1e999}, step=step)",
    }
    if case != "has not got the rows":
        at["entered"] = (
            "from ft_worker.training import exits\n"
            "exits.after_rollback = lambda *each, go=exits.after_rollback: (wandb.finish(exit_code=1), go(*each))"
        )
    job.train(at=at, ranks=1).finish()
    run = min(server.runs.values(), key=lambda each: len(each.id))
    if case == "cannot rewind":
        assert (run.values("_step"), run.overwritten) == (TOY_STEPS, 0)
        assert "the charts keep the abandoned steps from 12 on" in job.stderr
    else:
        assert_whole(run, TOY_STEPS)
        assert run.rewinds == (case == "rewinds")


# Each row says how many rollbacks came before it. It is logged before the step, and in two calls.
GOING_BACK = TOY | {
    "before_backward": "rank or wandb.log({'x': step}, step=10 * step)",
    "after_step": """
rank or wandb.log({'seen': len(run._session.rollbacks)}, step=10 * step)
if (attempt, step) == (0, 12):
    wandb.log({}, step=10 * step, commit=True), wandb.finish(exit_code=1), die()
if step == 16 and not run._session.rollbacks:
    from ft_worker.checkpoint.rollbacks import Rollback
    wandb.finish(exit_code=1), run._session.ask_to_roll_back(Rollback("spike", step, 7))
""",
}


@pytest.mark.long
def test_a_rollback_rewinds_the_run_to_its_step_though_a_restart_has_come_between(job, server):
    job.train(at=GOING_BACK, ranks=1).finish()
    run = server.only_run
    assert (run.values("x"), run.values("seen")) == (TOY_STEPS, [0] * 7 + [1] * 17)
    assert (run.rewinds, run.overwritten, run.exit_code) == (1, 0, 0)


@pytest.mark.long
@pytest.mark.parametrize("is_offline", [False, True], ids=["refused", "offline"])
def test_where_a_run_cannot_be_rewound_a_second_one_has_the_repaired_steps(job, server, is_offline):
    server.can_rewind = False
    job.env["WANDB_MODE"] = "offline" if is_offline else "online"
    job.train(at=GOING_BACK, ranks=1).finish()
    if is_offline:
        sync(job, server)
    run, second = sorted(server.runs.values(), key=lambda each: len(each.id))
    assert (run.values("x"), run.values("seen")) == (TOY_STEPS, [0] * 16 + [1] * 8)
    assert (second.values("_step"), second.values("seen")) == (list(range(80, 170, 10)), [1] * 9)
    assert (run.exit_code, second.exit_code) == (0, 0) and f"go to the wandb run {second.id}." in job.stderr


@pytest.mark.long
def test_a_rollback_by_hand_of_a_stopped_job_is_in_its_charts_and_its_report(job, server):
    at = TOY | {"after_step": "rank or wandb.log({'x': step, 'seen': len(run._session.rollbacks)}, step=step)"}
    job.train("--ft-run-id", "job", at=at | {"before_leaving": "die(signal.SIGTERM)"}, ranks=1).finish(75)
    ftctl("rollback", job.checkpoints, "--to=17", "--skip=2")
    job.execute(*LAUNCHER, "--log-dir", "logs", "--ft-run-id", "job", JOBS / "toy.py", json.dumps({"at": at})).finish()
    assert_whole(server.only_run, TOY_STEPS[:-2])
    assert server.only_run.values("seen") == [0] * 17 + [1] * 5
    report = json.loads(ftctl("report", job.folder / "logs", "--json").stdout)
    assert [(each["to_step"], len(each["losses"])) for each in report["rollbacks"]] == [(17, 7)]
    assert [each["step"] for each in report["losses"]] == TOY_STEPS[:-2]


@pytest.mark.long
def test_rows_from_a_process_that_was_handed_the_run_are_kept_too(job, server):
    script = """
    import multiprocessing, os, wandb
    def train(run, first):
        for step in range(first, first + 10):
            run.log({"x": step})
        first or os.kill(os.getppid(), 9)
    if __name__ == "__main__":
        arguments = wandb.init(), 10 * int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        child = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        child.start()
        child.join()
    """
    job.start("--max-restarts", 1, job.write("train.py", script), ranks=1).finish()
    assert_whole(server.only_run)


@pytest.mark.long
@pytest.mark.parametrize("options", ["{}", "dict(id='mine')"])
def test_a_job_whose_run_was_deleted_goes_on_in_a_new_one(job, server, options):
    plain(job, options=options, events={5: "pause()", 12: "die()"}).wait_for_pause()
    server.delete(server.only_run.id)
    job.signal_rank(0)
    job.finish()
    assert (server.only_run.values("x"), job.stderr.count("has been deleted")) == (ALL[6:], 1)


@pytest.mark.long
def test_the_stop_button_saves_and_stops_all_ranks_and_the_command_resumes(job, server, clean_outcome):
    at = TOY | {"after_backward": "while step == 9 and not stopping(): note('paused'); time.sleep(0.1)"}
    job.train("--ft-run-id", "job", at=at).wait_for_pause()
    server.only_run.is_stopped = True
    job.finish(130)
    assert "stopped by wandb's Stop button. To resume from step 9" in job.last_line
    assert (len(job.events("attempt_started")), server.only_run.values("x")) == (1, TOY_STEPS[:9])
    assert job.train("--ft-run-id", "job", at=at).finish().outcome == clean_outcome()
    assert_whole(server.only_run, TOY_STEPS)


@pytest.mark.long
def test_a_named_run_goes_on_after_the_loss_of_its_node_and_the_stop_button_stops_all_nodes(nodes):
    at = TOY | {"start": "import wandb; rank or wandb.init(id='mine')", "after_backward": "time.sleep(0.05)"}
    nodes.will_train("--nnodes", "1:3", at=at, **ENDLESS)
    nodes.rendezvous_flags.append("--rdzv-conf=is_host=false")
    nodes.start_separate_store()
    with WandbServer() as server:
        first, *others = map(nodes.new, "abc")
        for node in first, *others:
            node.env |= server.variables
            nodes.start(node)
        nodes.wait_for_steps(first, ranks=3)
        rows = list(first.wait_for(lambda: server.runs and server.only_run.values("x")))
        first.signal_everything(signal.SIGKILL)
        nodes.wait_for_steps(others[0], ranks=2)
        server.only_run.is_stopped = True
        assert ["stopped by wandb's Stop button" in each.finish(130).last_line for each in others] == [True] * 2
    values = server.only_run.values("x")
    assert (values[: len(rows)], values == sorted(set(values)), server.only_run.overwritten) == (rows, True, 0)
    assert values[-1] == first.notes("step")[-1]["step"]


def test_the_stop_button_does_not_restart_a_plain_script(job, server):
    server.stops_new_runs = True  # wandb's service asks at once, and then only every 15 s
    often = "wandb.sdk.lib.run_stopping.RunStopChecker.__init__.__kwdefaults__.update(poll_interval=0.1)"
    plain(job, options=f"{often} or {{}}", events={5: "pause()"})
    job.finish(130)
    assert (len(job.events("attempt_started")), job.events("fault")) == (1, [])
    assert "stopped by wandb's Stop button" in job.last_line


@pytest.mark.long
def test_each_trial_of_a_sweep_is_one_whole_run(job, server):
    job.write("settings.json", json.dumps(["{}", "wandb.log({'x': step, 'rate': wandb.config.rate})", KILLS]))
    command = [*LAUNCHER, "--max-restarts", "9", "--ft-run-id", "job", "--log-dir", "logs", "${program}", "${args}"]
    server.sweep_config = {"program": job.write("train.py", PLAIN), "command": command}
    server.trials = [("first", {"rate": 0.1}), ("second", {"rate": 0.2})]
    job.execute(sys.executable, "-m", "wandb", "agent", "--count", 2, "team/project/sweep").finish()
    assert {name: (*set(run.values("rate")), run.sweep) for name, run in server.runs.items()} == {
        "first": (0.1, "sweep"),
        "second": (0.2, "sweep"),
    }
    for run in server.runs.values():
        assert_whole(run)


@pytest.mark.parametrize("log", [pytest.param(LOG, marks=pytest.mark.long), LOG_WITH_STEP])
def test_the_folders_of_an_offline_job_sync_to_one_whole_run(job, server, log):
    job.env["WANDB_MODE"] = "offline"
    redo = "first or (os.system('echo 3 > next'), die())" if log == LOG_WITH_STEP else "die()"
    plain(job, log=log, events={5: redo, 12: "die()"}).finish()
    assert server.runs == {}
    sync(job, server)
    assert_whole(server.only_run)


@pytest.mark.long
@pytest.mark.parametrize("log", [LOG, LOG_WITH_STEP])
def test_the_least_release_keeps_one_whole_run_and_its_stop_button_stops_the_job(job, server, log):
    launcher = launcher_with("wandb==0.19.10")
    plain(job, "--ft-run-id", "job", log=log, events=KILLS | {17: "pause()"}, launcher=launcher).wait_for_pause()
    server.only_run.is_stopped = True
    job.finish(130)
    plain(job, "--ft-run-id", "job", log=log, launcher=launcher).finish()
    assert_whole(server.only_run)
