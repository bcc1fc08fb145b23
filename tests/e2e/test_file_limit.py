"""A job that needs more open files than the soft limit allows."""

import resource

import psutil
import pytest

from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.node.open_files import STORE_CONNECTIONS_PER_RANK
from ft_supervisor.rendezvous.store import connect_tcp_store
from support.harness import FTCTL, LAUNCHER
from support.simulated_launchers import RANKS, launcher_groups

SHELL = ("--no-python", "sh", "-c")


def raise_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)


@pytest.mark.parametrize(("count", "limit"), [(8, 100), pytest.param(128, 1024, marks=pytest.mark.long)])
def test_a_launcher_hosts_more_connections_than_its_soft_limit_and_its_commands_keep_that(nodes, count, limit):
    first, tell = nodes.new("first"), "ulimit -Sn >> limits"
    commands = [f"--ft-{kind}-command={tell}; touch {kind}" for kind in ("event", "health")]
    nodes.will_run(f"--nnodes={count}", "--ft-node-timeout=60", *commands, *SHELL, f"{tell}; touch rank; sleep 1000")
    nodes.start(first, ranks=RANKS, launcher=["prlimit", f"--nofile={limit}:", *LAUNCHER])
    others = RendezvousSettings(count, count, ((nodes.address, 29400),), key="job", is_host=False, node_timeout=60)
    with launcher_groups(1, raise_limit) as (group,):
        group.add([f"n{number}" for number in range(1, count)], others, True)
        (view,) = group.wait_for(0)
        assert len(view.members) == count, view
        assert max(each.num_fds() for each in psutil.Process(first.process.pid).children()) > limit
        first.wait_for(lambda: all((first.folder / each).exists() for each in ("event", "health", "rank")))
    assert set((first.folder / "limits").read_text().split()) == {str(limit)}


@pytest.mark.long
def test_warm_ranks_keep_the_soft_limit_and_hold_no_more_connections_than_are_counted_on(job):
    at = {"after_step": "import resource; note('limit', files=resource.getrlimit(resource.RLIMIT_NOFILE)[0])"}
    at["after_backward"] = "if step == 12: note('port', port=int(os.environ['MASTER_PORT'])); pause()"
    job.train(at=at, launcher=["prlimit", "--nofile=512:", *LAUNCHER]).wait_for_pause(2)
    for each in job.notes("port"):
        ports = [connection.raddr[1:] for connection in psutil.Process(each["pid"]).net_connections()]
        assert 0 < ports.count((each["port"],)) <= STORE_CONNECTIONS_PER_RANK
    assert {each["files"] for each in job.go_on().finish().notes("limit")} == {512}


@pytest.mark.long
def test_a_separate_store_takes_more_connections_than_its_soft_limit(nodes, job):
    job.execute("prlimit", "--nofile=64:", *FTCTL, "store", nodes.endpoint).wait_for(lambda: "is up" in job.stderr)
    clients = [connect_tcp_store(nodes.address, 29400) for _ in range(100)]
    assert [each.add("count", 1) for each in clients][-1] == 100


def test_a_job_that_the_hard_limit_cannot_hold_is_refused_at_once(nodes):
    nodes.will_run("--nnodes=128", *SHELL, "true")
    node = nodes.launch(nodes.new("node"), ranks=8, launcher=["prlimit", "--nofile=1024", *LAUNCHER]).finish(2)
    assert "with 1024 ranks the launcher needs about" in node.stderr and "its hard limit is 1024" in node.stderr


@pytest.mark.long
def test_an_elastic_job_that_could_outgrow_the_hard_limit_is_warned_and_runs(nodes):
    nodes.will_run("--nnodes=1:500", "--rdzv-conf=last_call_timeout=0", *SHELL, "true")
    node = nodes.launch(nodes.new("node"), launcher=["prlimit", "--nofile=1024", *LAUNCHER]).finish()
    assert "with 500 ranks the launcher needs about" in node.stderr
