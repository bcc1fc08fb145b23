"""Real launchers on a real etcd."""

import json
import shutil
import signal
import time

import pytest

from support.ftctl import ftctl
from support.nodes import ENDLESS, Etcd, freeze_node

pytestmark = pytest.mark.skipif(not (shutil.which("etcd") and shutil.which("openssl")), reason="it needs etcd, openssl")
PASSWORD = "0pen-Sesame"


def use(etcd, nodes):
    nodes.rendezvous_flags = ["--rdzv-backend=etcd-v2", f"--rdzv-endpoint={etcd.endpoints[0]}", "--rdzv-id=job"]


def ranks_seen_from(node):
    return json.loads(ftctl("status", "--json", node.folder / "logs").stdout)["ranks"]


def test_a_job_needs_its_certificate_and_login_outlives_a_restart_of_etcd_and_shows_no_password(nodes, make_job):
    use(etcd := Etcd(make_job, members=1, is_https=True), nodes)
    etcd.require_login("ft", PASSWORD)
    (secret := etcd.members[0].folder / "password").write_text(PASSWORD)
    (certificate, key), _ = etcd.certificates
    conf = f"--rdzv-conf=protocol=https,ca_cert={certificate},user=ft,password_file={secret}"
    script = "env; cat /proc/$PPID/cmdline; until [ -e go ] && [ $TORCHELASTIC_RESTART_COUNT = 1 ]; do sleep 0.05; done"
    nodes.will_run("--nnodes=2", "--max-restarts=1", "--no-python", "sh", "-c", f"{script}; sleep 1000")
    assert "cannot reach the store" in nodes.launch(nodes.new("bare"), f"{conf},join_timeout=1").finish(75).last_line
    first, second = (nodes.start(nodes.new(name), f"{conf},ssl_cert={certificate},ssl_cert_key={key}") for name in "ab")
    second.wait_for_event("attempt_started")
    etcd.restart()
    second.signal_rank(0)
    first.wait_for_event("attempt_started", attempt=1)
    first.wait_for(lambda: len(ranks_seen_from(first)) == 2)
    first.process.send_signal(signal.SIGUSR1)
    assert all(f"password_file={secret}" in each.finish(75).last_line for each in (first, second))
    assert [each["cause"] for each in first.events("fault")] == ["signal"]
    files = [path for each in nodes.all for path in each.folder.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in each for each in [*etcd.stored().values(), *(f.read_bytes() for f in files)])


@pytest.mark.long
def test_a_watched_training_writes_next_to_nothing_and_its_straggler_and_frozen_node_are_found(nodes, make_job):
    use(etcd := Etcd(make_job, members=1), nodes)
    slow = "time.sleep(0.1 if rank == 1 and os.path.exists('go') else 0.02)"
    nodes.will_train("--nnodes=1:2", "--ft-metrics-port=0", at={"after_step": slow}, **ENDLESS | {"save_every": 100})
    first, second = nodes.begin("first", "second")
    nodes.wait_for_steps(first, ranks=2)
    revision, began = etcd.revision, time.monotonic()
    for each in (first, second):
        each.wait_for(lambda each=each: [(rank["step"] or 0) > 300 for rank in ranks_seen_from(each)] == [True] * 2)
    assert (etcd.revision - revision) / (time.monotonic() - began) / 2 <= 0.03
    assert first.go_on().wait_for_event("straggler")["rank"] == 1
    freeze_node(first)
    nodes.wait_for_steps(second, ranks=1)
    first.signal_everything(signal.SIGCONT)
    nodes.wait_for_steps(second, ranks=2)
    assert [each["cause"] for each in second.events("fault")] == ["node_lost"]
