"""The unit in `deploy/` under a real systemd: a user's manager, with a /run and a cgroup of its own."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from support.harness import LAUNCHER, TOY
from support.manifests import DEPLOY
from support.runner import Runner, wait_until

UNIT = "ft-train.service"
CGROUPS = next((each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"), None)
GPU_SERVICES = "nvidia-persistenced.service", "nvidia-fabricmanager.service"
ISOLATED = (
    "mount -t tmpfs tmpfs /run && mkdir -p /run/systemd/system && mount -t cgroup2 cgroup2 /sys/fs/cgroup && "
    "exec systemd --user --unit=multi-user.target --log-target=console"
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("systemd") and CGROUPS and os.access(CGROUPS, os.W_OK) and os.geteuid() == 0),
        reason="it needs systemd, root and a cgroup v2 hierarchy that can be written",
    ),
]


class Machine(Runner):
    """Its folder stands for /srv/train, and a start of the manager for a boot."""

    def __init__(self, folder):
        super().__init__(folder)
        self.cgroup, units = Path(CGROUPS, f"ft-test-{secrets.token_hex(4)}"), folder / "units"
        self.env |= {"XDG_RUNTIME_DIR": str(self.temporary), "SYSTEMD_UNIT_PATH": str(units), "HOME": str(folder)}
        self.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
        text = (DEPLOY / "systemd" / UNIT).read_text().replace("/srv/train", str(folder))
        text = text.replace("User=trainer", f"StandardError=append:{folder}/journal").replace("Sec=10\n", "Sec=0\n")
        slow = f"[Service]\nType=oneshot\nExecStart=/bin/sh -c 'sleep 0.2; echo gpu >> {folder}/log'"
        files = {UNIT: text, "multi-user.target": f"[Unit]\nWants={UNIT} {' '.join(GPU_SERVICES)}"}
        files |= {"basic.target": "[Unit]\nDescription=x"} | dict.fromkeys(GPU_SERVICES, slow)
        units.mkdir()
        for name, each in files.items():
            (units / name).write_text(each)

    def install_launcher(self, script):
        (path := self.folder / ".venv" / "bin" / "ft_launcher").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho launcher >> log\n{script}\n")
        path.chmod(0o755)

    def boot(self):
        self.power_off()
        self.cgroup.mkdir()
        enter = f'echo $$ > {self.cgroup}/cgroup.procs && exec unshare --mount --cgroup sh -c "$0"'
        self.execute("sh", "-c", enter, ISOLATED)
        self.wait_for(lambda: self.systemctl("is-active", "multi-user.target") == "active")

    def power_off(self):
        self.clean_up()
        self.temporary.mkdir()
        for path in sorted(self.cgroup.glob("**/"), reverse=True):
            wait_until(lambda path=path: "populated 0" in (path / "cgroup.events").read_text())
            path.rmdir()

    def systemctl(self, *arguments):
        return subprocess.run(
            ["systemctl", "--user", *arguments], env=self.env, capture_output=True, text=True
        ).stdout.strip()

    def wait_for_state(self, state):
        self.wait_for(lambda: self.systemctl("is-active", UNIT) == state and UNIT not in self.systemctl("list-jobs"))

    @property
    def log(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "log").read_text().split()
        return []


@pytest.fixture
def machine(tmp_path):
    yield (made := Machine(tmp_path))
    made.power_off()
    made.clean_up()


def test_the_unit_starts_after_the_gpus_and_goes_on_until_the_job_has_finished_and_never_again(machine):
    machine.install_launcher("code=$(head -1 codes); sed -i 1d codes; exit $code")
    (machine.folder / "codes").write_text("75\n70\n69\n93\n0\n")
    machine.boot()
    machine.wait_for_state("inactive")  # stopped, a bug, and then drained
    assert machine.log == ["gpu", "gpu", *["launcher"] * 3]
    machine.systemctl("start", UNIT)
    machine.wait_for_state("failed")
    for start in machine.boot, lambda: machine.systemctl("restart", UNIT), machine.boot:
        start()
        machine.wait_for_state("inactive")
        assert machine.log.count("launcher") == 5


@pytest.mark.long
def test_a_real_job_refuses_to_count_cpus_and_resumes_after_a_stop_and_a_power_cut(machine):
    launcher, journal, notes = shlex.join(LAUNCHER), machine.folder / "journal", machine.folder / "notes.jsonl"
    machine.env["CUDA_VISIBLE_DEVICES"] = ""
    machine.install_launcher(f'exec {launcher} "$@"')
    shutil.copy(TOY, machine.folder / "train.py")
    machine.boot()
    machine.wait_for_state("failed")
    assert "torch finds no such device" in journal.read_text()

    settings = '{"at": {"after_step": "step % 10 or os.path.exists(\'go\') or note(\'slow\') or time.sleep(5)"}}'
    machine.install_launcher(f'shift 2; exec {launcher} "$@" {shlex.quote(settings)}')  # a CPU rank for the GPUs
    machine.systemctl("start", UNIT)
    machine.wait_for(lambda: notes.exists() and "slow" in notes.read_text())
    machine.systemctl("stop", UNIT)
    assert "To resume from step" in journal.read_text()
    machine.systemctl("start", UNIT)
    machine.wait_for(lambda: notes.read_text().count("slow") > 1)
    machine.power_off()
    (machine.folder / "go").touch()
    for _ in range(2):
        machine.boot()
        machine.wait_for_state("inactive")
    assert journal.read_text().count("resumed from step") == 2
    assert (machine.log.count("launcher"), notes.read_text().count('"done"')) == (4, 1)
