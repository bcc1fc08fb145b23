"""A real Slurm cluster of three nodes on loopback, which keeps all that it writes in one temporary folder."""

import contextlib
import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from jobs.ports import free_ports
from support.runner import wait_until

NODES = ("127.0.0.1", "127.0.0.2", "127.0.0.3")  # as names, so that an address taken from the node list works
PATH = f"{os.environ['PATH']}:/usr/sbin"
KILL_WAIT = 120
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
FirstJobId={first_job}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=30
KillWait={kill_wait}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def why_unavailable():
    """Return why no cluster can run here, or None."""
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if missing := [each for each in programs if not shutil.which(each, path=PATH)]:
        return f"Slurm is not installed: there is no {', '.join(missing)}"
    if os.geteuid() != 0:
        return "slurmd needs root"
    with contextlib.suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    return "Slurm listens on the host name's address, and that is not loopback"


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ft-slurm-", dir="/tmp"))  # short, as it holds sockets
        self.variables = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._environment = {"PATH": PATH, **self.variables}
        self._daemons = []

    def start(self):
        host, folder = socket.gethostname().partition(".")[0], self.folder
        port, *ports = free_ports(1 + len(NODES))
        # The launchers' port follows from the job's id, and other clusters run beside this one.
        first_job = 1 + secrets.randbelow(10**6)
        text = _CONFIGURATION.format(host=host, port=port, folder=folder, first_job=first_job, kill_wait=KILL_WAIT)
        for node, node_port in zip(NODES, ports, strict=True):
            text += f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={node_port} CPUs=4\n"
        (folder / "slurm.conf").write_text(text)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        files = {"socket": "munge", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        self._start("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        self.wait_for((folder / "munge").exists)
        self._start("slurmctld", "-D", "-i")
        for node in NODES:
            self._start("slurmd", "-D", "-N", node)
        self.wait_for(lambda: self.run("sinfo", "-h", "-p", "normal", "-o", "%t %D", check=False) == "idle 3")

    def run(self, *command, check=True):
        done = subprocess.run(list(map(str, command)), env=self._environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr + self.explain()
        return done.stdout.strip()

    def show(self, job, *fields):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-O", ",".join(f"{each}:40" for each in fields)).split()

    def wait_for(self, condition, explain=str):
        """Each look costs a process, so it looks less often than `wait_until` does."""

        def look():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._daemons[0].wait(0.2)
            return condition()

        has_crashed = lambda: any(each.poll() is not None for each in self._daemons)  # noqa: E731
        return wait_until(look, lambda: explain() + self.explain(), has_crashed)

    def explain(self):
        return f"\n--- Slurm\n{(self.folder / 'log').read_text(errors='replace')[-3000:]}"

    def stop(self):
        # slurmstepd leaves slurmd's tree, but holds a socket in this cluster's folder.
        steps = {each.pid for each in psutil.net_connections("unix") if str(each.laddr).startswith(f"{self.folder}/")}
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        for pid in steps - {None, *(each.pid for each in self._daemons)}:
            with contextlib.suppress(psutil.Error):
                psutil.Process(pid).kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *command):
        with open(self.folder / "log", "a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen(command, env=self._environment, cwd=self.folder, **options))
