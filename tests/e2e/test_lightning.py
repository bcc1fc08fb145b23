"""Unchanged Lightning scripts under the launcher, with real faults."""

import csv
import itertools
import json
import re

import pytest

from support.harness import LAUNCHER, RESCUE_ONLY, ROOT, Job, with_tmpfs_at

# With the strategy by which Lightning starts its own ranks after the stop. `ddp_fork` is `ddp_spawn` with no imports.
EXAMPLES = {"lightning_timed_checkpoints": "ddp_fork", "lightning_own_sampler": "ddp"}
# It notes each step of a script that it does not change, and has a rank signal itself in some.
SABOTEUR = """
    import gc, json, os, signal
    from ft_worker.startup.import_callbacks import when_imported

    def before_backward(module, _loss):
        step, rank = module.global_step, module.global_rank
        with open("notes.jsonl", "a") as file:
            print(json.dumps({"kind": "step", "step": step, "rank": rank}), file=file)
        name = json.loads(os.environ.get("FAULTS", "{}")).get(f"{rank} {step}")
        if name and not os.path.exists(f"fault {step}"):
            open(f"fault {step}", "w").close()
            os.kill(os.getpid(), signal.Signals[name])

    gc.unfreeze = lambda: None  # a rank's last collection would take seconds
    for name in "lightning.pytorch", "pytorch_lightning":
        when_imported(name, lambda package: setattr(package.LightningModule, "on_before_backward", before_backward))
"""


def sabotage(job, faults):
    job.customize_ranks(SABOTEUR)
    job.env |= {"FAULTS": json.dumps(faults), "CUDA_VISIBLE_DEVICES": ""}


def results(job):
    return re.findall(r"validation loss.*", job.stdout)


def files(job, pattern):
    """Leave out what is reached through a link."""
    return sorted({path.resolve() for path in job.folder.glob(f"outputs/{pattern}")})


def logged(job, example):
    """Return the rows of the one log that there is, and the names of the best checkpoints."""
    if example == "lightning_timed_checkpoints":
        (path,) = files(job, "*/log/*/metrics.csv")
        return list(csv.DictReader(path.read_text().splitlines())), [each.name for each in files(job, "*/best/*")]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (path,) = files(job, "blobs/*")
    events = EventAccumulator(str(path)).Reload()
    rows = {(tag, each.step, each.value) for tag in events.Tags()["scalars"] for each in events.Scalars(tag)}
    return rows, [each.name for each in files(job, "blobs/*/checkpoints/*")]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """Run both examples with no fault, and with Lightning left alone."""
    job = Job(tmp_path_factory.mktemp("clean"))
    sabotage(job, {})
    job.env["PYTHONPATH"] += f":{ROOT / 'examples'}"
    script = "".join(f"import {name}\n" for name in EXAMPLES) + "".join(f"{name}.main()\n" for name in EXAMPLES)
    try:
        job.start("--ft-adapters", "none", job.write("both.py", script)).finish()
        assert not job.events("began")
        return {name: (result, logged(job, name)) for name, result in zip(EXAMPLES, results(job), strict=True)}
    finally:
        job.clean_up()


@pytest.mark.parametrize(
    "example", ["lightning_timed_checkpoints", pytest.param("lightning_own_sampler", marks=pytest.mark.long)]
)
def test_an_example_that_is_killed_frozen_and_stopped_ends_as_a_clean_run_does(job, clean, example):
    sabotage(job, {"1 13": "SIGKILL", "0 28": "SIGSTOP", "1 45": "SIGTERM", "1 52": "SIGKILL"})
    command = "--ft-run-id", "one", "--ft-freeze-timeout", 1, ROOT / "examples" / f"{example}.py"
    job.start(*command).finish(75)
    assert [(each["rank"], each["is_stopped"]) for each in job.events("fault")] == [(1, False), (0, True)]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    assert not job.events("not_preloaded")
    assert "exact" not in job.stderr
    job.start(*command, "--devices", 2, "--strategy", EXAMPLES[example], ranks=1).finish()
    assert [each["rank"] for each in job.events("fault")] == [1]
    assert job.events("resumed")[0]["step"] in (46, 47)
    assert job.events("resumed")[1]["origin"] == "snapshot"
    assert "preloaded" not in job.stderr
    assert (*results(job), logged(job, example)) == clean[example]
    steps = [each["step"] for each in job.notes("step", rank=0)]
    assert set(steps) == set(range(60))
    assert all(before - after < 2 for before, after in itertools.pairwise(steps))


@pytest.mark.parametrize(
    "is_shared", [True, pytest.param(False, marks=pytest.mark.long)], ids=["one file system", "a file system each"]
)
def test_on_two_nodes_a_fit_resumes_if_they_share_its_state_and_runs_all_the_same_if_not(nodes, clean, is_shared):
    nodes.will_run("--nnodes=2", ROOT / "examples" / "lightning_own_sampler.py")
    first, second = nodes.new("first"), nodes.new("second")
    for node in (first, second):
        sabotage(node, {"1 13": "SIGKILL"} if is_shared else {})
    launcher = LAUNCHER if is_shared else with_tmpfs_at(first.folder)
    nodes.start(first)
    nodes.start(second, launcher=launcher).finish()
    assert results(first.finish()) == [clean["lightning_own_sampler"][0]]
    assert not second.events("not_preloaded")
    assert [each["step"] in (12, 13) for each in second.events("resumed")] == [True] * is_shared
    assert ("is not saved or resumed: the nodes do not share" in first.stderr) != is_shared


SEVERAL_FITS = """
    import logging, os, sys, time
    logging.basicConfig(filename="library.log")
    import lightning as L, torch, torchmetrics
    from lightning.pytorch.utilities import rank_zero_only
    from support.lightning_fits import TRAINED, Unscheduled, make_trainer, shuffled

    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    assert rank_zero_only.rank == torchmetrics.utilities.prints.rank_zero_only.rank == rank
    assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"

    class Hangs(Unscheduled):
        def training_step(self, batch, index):
            if (attempt, rank, self.global_step) == (0, 1, 5):
                time.sleep(900)
            return super().training_step(batch, index)

    def fit(name, kind, width=4, **options):
        L.seed_everything(2)
        model = kind(width, lambda: shuffled(16))
        make_trainer(".", devices=2, **options).fit(model)
        if rank == 0:
            print(attempt, name, len(TRAINED), [each.sum().item() for each in model.parameters()], flush=True)

    fit("first", Unscheduled, 5 if attempt == 2 else 4)
    fit("trial", Unscheduled, fast_dev_run=True)
    fit("second", Hangs)
    torch.distributed.barrier()
    sys.exit(1)
"""


@pytest.mark.real_template
def test_each_fit_of_a_warm_script_has_its_own_state_which_no_other_model_may_load(job):
    job.env |= {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""}
    flags = *RESCUE_ONLY, "--ft-rank-section-timeouts", "step:4"
    job.start(*flags, job.write("fits.py", SEVERAL_FITS)).finish(93)
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    assert "Seed set to 2" in (job.folder / "library.log").read_text()
    assert job.events("fault")[0]["timeout"]["section"] == "step"
    assert [(each["step"], each["origin"][:7]) for each in job.events("resumed")] == [(8, "checkpo"), (5, "rescued")]
    lines = [line.split(maxsplit=3) for line in job.stdout.splitlines() if line[0].isdigit() and "trial" not in line]
    assert [line[:3] for line in lines] == [["0", "first", "8"], ["1", "first", "0"], ["1", "second", "3"]]
    assert len({line[3] for line in lines}) == 1
    assert re.search(r"the model has 59 parameters .* and had 48", job.stderr)


FOLDS = """
    import os, shutil, sys, lightning as L, torch
    from support.lightning_fits import make_trainer

    class Line(L.LightningModule):
        def __init__(self, fold, token):
            super().__init__()
            self.save_hyperparameters("token")
            self.line, self.fold, self.best = torch.nn.Linear(2, 1), fold, 9e9

        def training_step(self, batch):
            if (self.fold, self.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, 25, "0"):
                if "remove" in sys.argv:
                    shutil.rmtree("logs/state")
                os.kill(os.getpid(), 9)
            return (self.line(batch[0]) - batch[1]).square().mean()

        def on_train_epoch_end(self):
            self.best = min(self.best, [1, 2][self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    for fold in 1, 2, 3:
        if not os.path.exists(f"fold {fold}"):
            points = torch.randn(160, 2) if "draw" in sys.argv else torch.arange(320.0).view(160, 2).sin()
            data = torch.utils.data.TensorDataset(points, torch.full((160, 1), float(fold)))
            make_trainer(".").fit(model := Line(fold, sys.argv[1]), torch.utils.data.DataLoader(data, 8))
            with open(f"fold {fold}", "w") as file:
                print(round(model.line.bias.item(), 1), model.best, file=file)
"""


@pytest.mark.parametrize("case", [pytest.param("draw", marks=pytest.mark.long), "remove"])
def test_under_the_launcher_folds_survive_a_kill_and_no_file_holds_their_token(job, case):
    job.env |= {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": ""}
    job.start("--rdzv-id", 1, job.write("folds.py", FOLDS), "--hf-token=FAKE0123", case, ranks=1).finish()
    assert [(job.folder / f"fold {fold}").read_text() for fold in (1, 2, 3)] == [f"{fold}.0 1\n" for fold in (1, 2, 3)]
    assert [each["step"] > 20 for each in job.events("resumed")] == [True] * (case == "remove")
    assert ("It starts anew, and leaves that state alone" in job.stderr) == (case == "draw")
    assert (job.folder / "logs" / "state" / "1" / "launch.json").exists()
    stored = [each for each in (job.folder / "logs" / "state").rglob("*") if each.is_file()]
    assert [each for each in stored if b"FAKE0123" in each.read_bytes()] == []
