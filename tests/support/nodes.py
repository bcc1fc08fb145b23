"""Jobs of several nodes, where a node is a launcher with a working folder of its own.

The network namespaces and the etcd cluster serve the benchmarks too.
"""

import base64
import contextlib
import functools
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import ssl
import subprocess

from support.fork_server import NETWORK
from support.harness import FTCTL, LAUNCHER, TOY, loopback_addresses
from support.runner import wait_until

SAMPLES = 48
# A toy job that trains until it is stopped, on the same data at any world size.
ENDLESS = {"epochs": 10**6, "samples": SAMPLES, "save_every": None}
NOTING = {"after_backward": "note('batch', ids=some_ids.tolist(), epoch=epoch); time.sleep(0.05)"}
SHARDED = {
    "net": "from torch.distributed.fsdp import fully_shard\n"
    "DistributedDataParallel = lambda net: fully_shard(net, mesh=dist.device_mesh.init_device_mesh('cpu', (2,)))",
    "end": "plain = digest; digest = lambda *all: plain(*(getattr(each, 'to_local', each.clone)() for each in all))",
}


class Nodes:
    """They share the toy job's checkpoints, its notes and its file `go`."""

    def __init__(self, make_job, folder):
        self._make_job, self.shared, self.all = make_job, folder / "shared", []
        self.checkpoints = self.shared / "checkpoints"
        self.checkpoints.mkdir(parents=True)
        (self.address,) = loopback_addresses(1)
        self.endpoint = f"{self.address}:29400"
        self.rendezvous_flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.endpoint}", "--rdzv-id=job"]
        self._command, self._seen = [], 0.0

    def new(self, name):
        self.all.append(node := self._make_job(name))
        node.use_one_thread()
        for each in ("checkpoints", "notes.jsonl", "go"):
            (node.folder / each).symlink_to(self.shared / each)
        return node

    def will_run(self, *command):
        self._command = command

    def will_train(self, *flags, at=None, **settings):
        self.will_run(*flags, TOY, json.dumps({"at": at or {}, **settings}))

    def start(self, node, *flags, ranks=1, launcher=LAUNCHER):
        """Return once it is one of the job's, so that nodes get their ranks in the order of their starts."""
        self.launch(node, *flags, ranks=ranks, launcher=launcher)
        node.wait_for(lambda: any(node.events(kind) for kind in ("waiting", "joined", "membership")))
        return node

    def launch(self, node, *flags, ranks=1, launcher=LAUNCHER):
        return node.start(*self.rendezvous_flags, *flags, *self._command, ranks=ranks, launcher=launcher)

    def begin(self, *names, ranks=1):
        return [self.start(self.new(name), ranks=ranks) for name in names]

    def start_separate_store(self):
        store = self._make_job("store").execute(*FTCTL, "store", self.endpoint)
        store.wait_for(lambda: f"--rdzv-endpoint {self.endpoint} " in store.stderr)
        return store

    def wait_for_steps(self, observer, ranks, count=2):
        """Wait for this many steps of an attempt that begins after the last one waited for, and has so many ranks."""

        def look():
            for each in observer.events("membership", ranks=ranks):
                if each["time"] > self._seen and len(observer.notes("step", attempt=each["attempt"], rank=0)) >= count:
                    return each["time"]
            return None

        self._seen = wait_until(look, self.explain, observer.has_ended)

    def epochs(self):
        """Return the samples of each finished epoch, sorted, from the steps that no restart has undone."""
        node, found = self.all[0], {}
        last = {each["step"]: each["attempt"] for each in sorted(node.notes("step"), key=lambda each: each["attempt"])}
        for each in node.notes("batch"):
            if last.get(each["step"]) == each["attempt"]:
                found.setdefault(each["epoch"], []).extend(each["ids"])
        return [sorted(found[epoch]) for epoch in sorted(found)[:-1]]

    def assert_no_sample_is_lost_or_repeated(self, observer):
        count = len(self.epochs())
        observer.wait_for(lambda: len(self.epochs()) > count)  # the epoch of the last change
        assert self.epochs()[: count + 1] == [list(range(SAMPLES))] * (count + 1), self.explain()

    def explain(self):
        return "\n".join(f"=== {each.folder.name}\n{each.stderr[-4000:]}" for each in self.all if each.process)


class Network:
    """Two hosts, in network namespaces with a cable between them."""

    ADDRESSES = "10.77.0.1", "10.77.0.2"

    @staticmethod
    def why_unavailable():
        if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
            return "network namespaces need root, iproute2 and nftables"
        return None

    def __init__(self):
        self._names = [f"ft-test-{secrets.token_hex(4)}" for _ in self.ADDRESSES]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in self._names:
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
            _run("ip link add eth0 netns {} type veth peer eth0 netns {}".format(*self._names))
            for name, address in zip(self._names, self.ADDRESSES, strict=True):
                for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                    _run(f"ip -n {name} {command}")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def place(self, node, host):
        """Have the node's next commands run on host 0 or 1."""
        node.env |= {"GLOO_SOCKET_IFNAME": "eth0", NETWORK: f"/run/netns/{self._names[host]}"}
        return node

    def cut(self):
        """Drop all packets on the cable, so that neither side is told."""
        rules = "table inet cut { chain in { type filter hook input priority 0; iif eth0 drop; }; }"
        for name in self._names:
            _run(f"ip netns exec {name} nft -f -", rules)

    def reconnect(self):
        for name in self._names:
            _run(f"ip netns exec {name} nft delete table inet cut")


class Etcd:
    """A cluster on loopback. `make_runner` takes a name and returns a `Runner`, whose owner ends the member.

    With `is_https` it asks for a client certificate, and takes `certificates[0]`, which has no CN, and `[1]`.
    """

    def __init__(self, make_runner, members=3, syncs=False, flags=(), is_https=False):
        addresses, scheme = loopback_addresses(members), "https" if is_https else "http"
        peers = ",".join(f"m{number}=http://{each}:2380" for number, each in enumerate(addresses))
        self.endpoints = [f"{each}:2379" for each in addresses]
        self.members = [make_runner(f"etcd-{number}") for number in range(members)]
        self._context, self._root = None, None
        flags = [*flags, *["--unsafe-no-fsync"] * (not syncs), *(self._secure(addresses[0]) if is_https else ())]
        self._commands = [
            [
                *("etcd", f"--name=m{number}", f"--initial-cluster={peers}", *flags),
                *(f"--{flag}=http://{each}:2380" for flag in ("listen-peer-urls", "initial-advertise-peer-urls")),
                *(f"--{flag}={scheme}://{each}:2379" for flag in ("listen-client-urls", "advertise-client-urls")),
            ]
            for number, each in enumerate(addresses)
        ]
        self._start()

    def restart(self):
        for each in self.members:
            each.process.terminate()
            wait_until(each.has_ended)
        self._start()

    def call(self, path, **request):
        """Ask the first member, as root if there are logins. Bytes are encoded as the gateway wants them."""
        token = self._root and self._post("auth/authenticate", self._root)["token"]
        return self._post(path, request, token)

    @property
    def revision(self):
        return int(self.call("kv/range", key=b"/")["header"]["revision"])

    def stored(self):
        rows = self.call("kv/range", key=b"\0", range_end=b"\0").get("kvs", ())
        return {base64.b64decode(row["key"]).decode(): base64.b64decode(row.get("value", "")) for row in rows}

    def require_login(self, user, password):
        """The user may read and write under /ft/, and nowhere else."""
        root = {"name": "root", "password": secrets.token_hex(8)}
        for login in (root, {"name": user, "password": password}):
            self.call("auth/user/add", **login)
            self.call("auth/role/add", name=login["name"])
            self.call("auth/user/grant", user=login["name"], role=login["name"])
        self.call("auth/role/grant", name=user, perm={"permType": "READWRITE", "key": b"/ft/", "range_end": b"/ft0"})
        self.call("auth/enable")
        self._root = root

    def _start(self):
        for each, command in zip(self.members, self._commands, strict=True):
            each.execute(*command)
        for each in self.members:
            each.wait_for(lambda each=each: re.search(r"serving (insecure )?client (requests|traffic)", each.stderr))

    def _secure(self, address):
        runner, subjects = self.members[0], {"plain": "/O=test", "named": "/CN=node"}
        self.certificates = [(runner.folder / f"{name}.pem", runner.folder / f"{name}.key") for name in subjects]
        for (certificate, key), subject in zip(self.certificates, subjects.values(), strict=True):
            runner.execute(
                *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
                *("-subj", subject, "-addext", f"subjectAltName=IP:{address}", "-keyout", key, "-out", certificate),
            ).finish()
        (trusted := runner.folder / "trusted.pem").write_text(
            "".join(each.read_text() for each, _ in self.certificates)
        )
        certificate, key = self.certificates[0]
        self._context = ssl.create_default_context(cafile=certificate)
        self._context.load_cert_chain(certificate, key)
        return "--client-cert-auth", f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={trusted}"

    def _post(self, path, request, token=None):
        kind = functools.partial(http.client.HTTPSConnection, context=self._context)
        with contextlib.closing((kind if self._context else http.client.HTTPConnection)(self.endpoints[0])) as to:
            body = json.dumps(request, default=lambda value: base64.b64encode(value).decode())
            to.request("POST", f"/v3/{path}", body, {"Authorization": token} if token else {})
            answer = json.load(to.getresponse())
        assert "header" in answer, answer
        return answer


def freeze_node(node):
    """Twice, since a process may have forked during the first pass."""
    node.signal_everything(signal.SIGSTOP)
    node.signal_everything(signal.SIGSTOP)


def _run(command, text=None):
    subprocess.run(command.split(), input=text, text=True, check=True)
