"""What a job leaves in a real etcd, and what becomes of etcd's refusals."""

import http.server
import json
import shutil
import signal
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from ft_supervisor.config.rendezvous import EtcdSettings
from ft_supervisor.policy.node_failures import KeepAlive
from ft_supervisor.processes.loop import Loop, in_background
from ft_supervisor.rendezvous import codec, etcd_gateway, status_port
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import StoreLost
from ft_supervisor.rendezvous.store_client import Callbacks, PollPlan, StoreClient
from support.nodes import Etcd
from support.runner import wait_until
from support.simulated_launchers import CountingStore, launcher_groups, on_etcd

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")]
PREFIX = "/ft/'none'/"
PASSWORD = 'open, "sésame" '


@pytest.fixture
def start_etcd(make_job, monkeypatch):
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")  # or the connector would set it for later tests
    return lambda *flags, **options: Etcd(make_job, members=1, flags=["--bcrypt-cost=4", *flags], **options)


@pytest.fixture
def login(tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\n", encoding="utf-8")
    return EtcdSettings(user="ft", password_file=str(tmp_path / "password"))


def connect(etcd, settings=None):
    (connector := StoreConnector(on_etcd(etcd.endpoints[0], etcd=settings or EtcdSettings()))).connect("r", time.sleep)
    return connector.store


def refusal(etcd, settings):
    with pytest.raises(RendezvousClosed) as closed:
        connect(etcd, settings)
    assert "sésame" not in str(closed.value)
    return f"{closed.value.exit_code}: {closed.value}"


@pytest.mark.parametrize(("nodes", "polls"), [(3, 8), pytest.param(64, 60, marks=pytest.mark.long)])
def test_a_healthy_job_writes_next_to_nothing_and_still_has_statuses_restarts_and_lost_nodes(make_job, nodes, polls):
    etcd, names = Etcd(make_job, members=1, syncs=True), [f"n{number}" for number in range(nodes)]
    with launcher_groups(1) as (group,):
        group.add(names, on_etcd(etcd.endpoints[0], min_nodes=nodes - 1, max_nodes=nodes))
        (first,) = group.wait_for(0)
        wait_until(lambda: len(group.statuses()) == nodes)
        revision, began = etcd.revision, time.monotonic()
        for _ in range(polls):
            seen = group.statuses()
            wait_until(lambda seen=seen: all(seen[node] != new for node, new in group.statuses().items()), interval=0.5)
        assert (etcd.revision - revision) / (time.monotonic() - began) / nodes <= 0.03
        etcd.call("kv/compaction", revision=etcd.revision)  # as its operator may
        keys = len(etcd.stored())
        group.kill_ranks(first.members[-1:], 0)
        assert group.wait_for(1) == {(1, 1, first.members)}
        wait_until(lambda: len(etcd.stored()) == keys + 3)  # the restart's entries in the log
        group.unplug(first.members[0])
        assert group.wait_for(2) == {(2, 1, first.members[1:])}


@pytest.mark.long
def test_an_etcd_that_stalls_for_longer_than_the_node_timeout_loses_no_node(start_etcd):
    etcd = start_etcd()
    with launcher_groups(1) as (group,):
        group.add("abc", on_etcd(etcd.endpoints[0], min_nodes=3, max_nodes=3))
        (first,) = group.wait_for(0)
        etcd.members[0].process.send_signal(signal.SIGSTOP)
        assert group.wait_for(1, timeout=8) == {None}
        etcd.members[0].process.send_signal(signal.SIGCONT)
        assert group.wait_for(1, timeout=8) == {None}
        group.kill_ranks("a", 0)
        assert group.wait_for(1) == {(1, 1, first.members)}


def test_jobs_under_one_id_do_not_pile_up_and_all_keys_go_after_the_last(start_etcd):
    etcd, counts = start_etcd(), []
    settings = on_etcd(etcd.endpoints[0], min_nodes=2, max_nodes=2, etcd=EtcdSettings(ttl=5))
    with launcher_groups(1) as (group,):
        for _ in range(5):
            group.add("ab", settings)
            assert len(group.wait_for(0)) == 1
            group.stop("a")
            assert group.wait_for(1) == {"a: exit 75: ", "b: exit 75: "}
            counts.append(sum("/order/" in key or "/answer/" in key for key in etcd.stored()))
    assert max(counts) < 3 * counts[0]
    wait_until(lambda: not etcd.stored())


@pytest.mark.parametrize("why", ["later jobs have replaced this one", "it has removed the job's keys"])
def test_a_node_that_comes_back_to_a_deleted_log_gets_no_lease(start_etcd, why):
    etcd, is_plugged, polls, losses = start_etcd(), threading.Event(), [], []
    (store := connect(etcd)).put(f"{PREFIX}order/1", b"first")
    is_plugged.set()
    loops = []
    (thread := threading.Thread(target=lambda: loops.append(Loop()))).start()  # the main thread's would take signals
    thread.join()
    (loop,), callbacks = loops, Callbacks(lambda *_: polls.clear(), polls.append, losses.append)
    client = StoreClient(CountingStore(store, PREFIX, [], is_plugged), PREFIX, "a", PollPlan(0.05), loop, callbacks)
    loop.until(lambda: sum(each.is_current for each in polls) > 3)
    is_plugged.clear()
    wait_until(lambda: not store.has(f"{PREFIX}beat/a/alive"))
    if "later" in why:
        store.delete(f"{PREFIX}order/1")
    else:
        etcd.call("lease/revoke", ID=etcd.stored()[f"{PREFIX}lease"].decode())
    back_at = time.monotonic()
    is_plugged.set()
    loop.until(lambda: losses or polls[-1].sent_at > back_at)
    client.close(0.0)
    assert polls[-1].sent_at < back_at and why in losses[0]


def test_a_launcher_that_is_stuck_stops_renewing_its_lease(start_etcd):
    store, key = connect(start_etcd()), f"{PREFIX}beat/a"
    store.keep_alive(key, KeepAlive(1, finished=0))
    assert store.read_keep_alives([key]) == [KeepAlive(1, finished=0, is_renewed=True)]
    wait_until(lambda: store.keep_alive(key, KeepAlive(1, finished=0)) or not store.has(f"{key}/alive"))
    assert store.read_keep_alives([key]) == [KeepAlive(1, finished=0, is_renewed=False)]


def test_a_status_goes_only_to_those_with_the_token_and_a_silent_node_holds_up_no_other():
    port = status_port.StatusPort("127.0.0.1")
    port.status = b"x" * 500_000
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.create_connection(port.endpoint[:2]):
        changes = [{"port": silent.getsockname()[1]}, {"token": "0" * 32}, {}]
        endpoints = [codec.encode(port.endpoint._replace(**each)) for each in changes]
        assert status_port.ask_each([b"", *endpoints]) == [b"", b"", b"", port.status + b"\n"]


def test_a_full_database_is_named_with_its_cure(start_etcd):
    store = connect(etcd := start_etcd("--quota-backend-bytes=1000000"))
    with pytest.raises(StoreLost, match=r"its database is full.*alarm disarm.*--auto-compaction-retention"):
        for _ in range(100):
            store.put(f"{PREFIX}large", b"x" * 200_000)
    assert refusal(etcd, EtcdSettings(prefix="/other")).startswith("75: ")


def test_too_many_requests_pass():
    busy = {"error": "etcdserver: too many requests", "code": 8, "message": "etcdserver: too many requests"}
    answers = [{"header": {"cluster_id": "1"}, "members": []}, busy, busy, {"header": {"cluster_id": "1"}, "count": 7}]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 %d -\r\n\r\n" % (429 if answers[0] is busy else 200))
            self.wfile.write(json.dumps(answers.pop(0)).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(4)], daemon=True).start()
        assert etcd_gateway.connect([server.server_address], EtcdSettings()).request("kv/range", {})["count"] == 7


def test_each_refusal_of_a_login_names_its_cause(start_etcd, login, tmp_path):
    etcd = start_etcd(is_https=True)
    plain, named = (
        replace(login, is_https=True, authority=etcd.certificates[0][0], certificate=certificate, key=key)
        for certificate, key in etcd.certificates
    )
    early = connect(etcd, plain)  # a login is no mistake where etcd needs none
    etcd.require_login("ft", PASSWORD)
    assert early.has(f"{PREFIX}run")
    (tmp_path / "wrong").write_text("not sésame", encoding="utf-8")
    for settings, cause in {
        replace(plain, user=None, password_file=None): "it asks for a login",
        replace(plain, password_file=tmp_path / "wrong"): "it refuses the user or the password",
        replace(plain, prefix="/elsewhere"): "this user may not read and write",
        named: "refuses a client certificate that has a common name",
    }.items():
        assert (line := refusal(etcd, settings)).startswith("2: cannot use the store") and cause in line


@pytest.mark.parametrize("tokens", ["simple", "jwt"])
def test_a_token_that_expires_or_is_lost_is_replaced(start_etcd, login, job, tokens):
    job.execute("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", "key.pem").finish()
    jwt = f"--auth-token=jwt,priv-key={job.folder / 'key.pem'},sign-method=ES256,ttl=2s"
    (etcd := start_etcd(*[jwt] * (tokens == "jwt"))).require_login("ft", PASSWORD)
    store, key = connect(etcd, login), f"{PREFIX}key"
    etcd.call("auth/role/add", name="other")  # which outdates every JWT
    store.put(f"{PREFIX}before", b"")
    if tokens == "jwt":
        threading.Timer(4.0, store.new_connection().put, [key, b"value"]).start()
    else:
        etcd.call("auth/user/changepw", name="ft", password="new")
        with open(login.password_file, "w") as file:
            file.write("new")
        assert store.has(f"{PREFIX}before")
        etcd.restart()
        store.put(key, b"value")
    assert store.wait([key]) == [b"value"]


def test_a_new_password_may_reach_its_file_late_but_not_never(start_etcd, login):
    (etcd := start_etcd()).require_login("ft", PASSWORD)
    store = connect(etcd, login)
    hasty = etcd_gateway.connect(on_etcd(etcd.endpoints[0]).endpoints, login, patience=0.1)
    etcd.call("auth/user/changepw", name="ft", password="new")
    call = in_background("call", lambda: store.has(f"{PREFIX}run"), catches=(StoreLost,))
    with pytest.raises(StoreLost, match="it refuses the user or the password"):
        hasty.request("kv/range", {"key": "AA=="})
    Path(login.password_file).write_text("new")
    assert call.result()
