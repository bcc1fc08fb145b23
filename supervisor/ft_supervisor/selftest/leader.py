"""The leader's part in a self-test: it says what the test runs on, drills each layout, and prints the verdict."""

import os
import tempfile
import time
from pathlib import Path

from ft_supervisor import text
from ft_supervisor.control.actions import Failed
from ft_supervisor.errors import BadInput
from ft_supervisor.selftest import drills
from ft_supervisor.selftest.orders import Prepare, Ready, Report, Train
from ft_supervisor.selftest.runner import Runner
from ft_supervisor.selftest.table import table_of
from ft_supervisor.selftest.team import Team
from ft_supervisor.terminal import console_for, say
from ft_worker.protocol import exit_codes

_PASSED, _FAILED = 0, 1


def lead(team: Team, runner: Runner, root: Path | None, layouts: list[str]) -> int:
    """Return the exit code, which the other nodes get too."""
    try:
        runner.folder = _new_folder(root)
        code = _test(team, runner.folder, layouts)
    except (BadInput, OSError, Failed) as error:
        kind, code = (Failed, _FAILED) if isinstance(error, Failed) else (BadInput, exit_codes.BAD_INPUT)
        team.dismiss(code)
        if runner.folder and any(runner.folder.iterdir()):
            raise kind(f"{error}. The logs are in {runner.folder}") from None
        runner.remove_folder()
        raise
    if code == _PASSED:
        runner.remove_folder()
    team.dismiss(code)
    return code


def _new_folder(root: Path | None) -> Path:
    root = root or Path("." if os.access(".", os.W_OK | os.X_OK) else tempfile.gettempdir())
    try:
        root.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("ft_selftest-%Y%m%d-%H%M%S-"), dir=root.absolute()))
    except OSError as error:
        raise BadInput(f"cannot make a folder in {root}: {error.strerror}. Choose another with --folder") from None


def _test(team: Team, folder: Path, layouts: list[str]) -> int:
    began, nodes = time.monotonic(), team.ask(Prepare(str(folder)), Ready)
    backend, world_size = _introduce(nodes, folder), sum(each.devices.ranks for each in nodes)

    def launch(order: Train) -> list[Report]:
        faults = "no fault" if order.faults == "none" else f"--ft-inject {order.faults}"
        say(f"Training under {order.layout.upper()} with {faults}")
        return team.ask(order, Report)

    planned = drills.plan(world_size, backend)
    results = {each.upper(): drills.drill(each, planned, folder, launch) for each in layouts}
    console_for().print("", table_of(results, has_gpus=backend == "nccl"), "", sep="")
    took = text.seconds(time.monotonic() - began)
    if not any(each.problems for each in results.values()):
        say(f"Passed on {backend}, in {took}." + " No GPU was tested." * (backend == "gloo"), "bold green")
        return _PASSED
    for layout, each in results.items():
        for problem in each.problems:
            say(f"{layout}, {problem}.")
        if each.failed:
            say(f"{each.failed.output} ends:")
            for line in each.failed.last_lines:
                say(f"  {line}")
    say(f"Failed on {backend}, in {took}. The logs are in {folder}", "bold red")
    return _FAILED


def _introduce(nodes: list[Ready], folder: Path) -> str:
    """Say what the test runs on, and return the backend."""
    every, first = [each.devices for each in nodes], nodes[0].devices
    without = [each.host for each in nodes if not each.devices.gpus]
    if 0 < len(without) < len(nodes):
        raise BadInput(f"torch finds no GPU on {text.name_nodes(without)}, and some on the others")
    ranks, gpus = sum(each.ranks for each in every), sum(each.gpus for each in every)
    where = f"{text.count(gpus, 'GPU')} of " * bool(gpus) + text.count(len(nodes), "node")
    say(f"Self-test of {ranks} ranks on {where}, with torch {first.torch_version} and {first.backend}, in {folder}")
    if without:
        instead = "An exception stands in for the device-side assert."
        say(f"torch finds no GPU, so this runs on the CPU and shows nothing about CUDA or NCCL. {instead}", "yellow")
    if without and first.has_driver:
        say("This machine has NVIDIA's driver. Check torch's build and CUDA_VISIBLE_DEVICES.", "yellow")
    if any(each.shares_a_gpu for each in every):
        limits = "NVLink, InfiniBand and NCCL's shared memory are not tested, and the seconds mean little."
        say(f"Ranks share a GPU, so each poses as a host and NCCL uses sockets. {limits}", "yellow")
    return first.backend
