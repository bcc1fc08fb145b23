"""Many ranks as threads, each with its own connection to a real store, and the snapshots of an HSDP job for them."""

import copy
import gc
import json
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist

from ft_worker.distributed import Peers
from ft_worker.snapshot.contents import Piece, RankSnapshot
from ft_worker.state.serialize import serialize
from ft_worker.state.state import info_of

_IN_LAYER = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
_IN_LAYER += ["input_layernorm", "post_attention_layernorm"]


class Ranks:
    """They take turns, and one that waits in the store gives its turn up. A thousand would only fight for the GIL."""

    def __init__(self, size, watch=lambda rank, name, values: None):
        """`watch` is called with the arguments of each call to the store, and with the results of a `multi_get`."""
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._turn = threading.Lock()
        connections = (_Connection(self.store.clone(), self._turn, partial(watch, rank)) for rank in range(size))
        self.peers = [Peers(each, rank, size, "test") for rank, each in enumerate(connections)]

    def run(self, work):
        """Return each rank's result, or its exception."""

        def in_turn(peers):
            with self._turn:
                return work(peers)

        gc.freeze()  # or each collection would walk the snapshots of all ranks
        threads = ThreadPoolExecutor(len(self.peers))
        outcomes = [threads.submit(in_turn, each) for each in self.peers]
        threads.shutdown(wait=False)
        return [each.exception(timeout=1800) or each.result() for each in outcomes]


class _Connection:
    def __init__(self, store, turn, watch):
        self._store, self._turn, self._watch = store, turn, watch
        self.timeout, self.set_timeout = store.timeout, store.set_timeout

    def clone(self):
        return _Connection(self._store.clone(), self._turn, self._watch)

    def wait(self, *arguments):
        self._turn.release()
        try:
            self._store.wait(*arguments)
        finally:
            self._turn.acquire()

    def multi_get(self, keys):
        self._watch("multi_get", values := self._store.multi_get(keys))
        return values

    def __getattr__(self, name):
        def call(*arguments):
            self._watch(name, arguments)
            return getattr(self._store, name)(*arguments)

        return call


class Hsdp:
    """A model with Llama's names, and Adam's state. Each weight has one row for each of its `shards`."""

    def __init__(self, layers, shards):
        names = [f"model.layers.{layer}.{each}.weight" for layer in range(layers) for each in _IN_LAYER]
        names += ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
        moments = [{"exp_avg": torch.rand(shards, 2), "exp_avg_sq": torch.rand(shards, 2)} for _ in names]
        self.state = {
            "model": {name: torch.rand(shards, 2) for name in names},
            "optimizer": {
                "state": {number: {"step": torch.tensor(7.0), **each} for number, each in enumerate(moments)},
                "param_groups": [{"lr": 0.1}],
            },
        }
        metadata = {"lineage": "test", "retention": (1, 0, "min"), "labels": {}, "finite_limits": "[{}, [], []]"}
        metadata["rollbacks"] = "[]"
        data, tensors = serialize((self.state, {"step": 7}, metadata))
        rows = [[info_of(each), "shard" if each.dim() else "own", [[[0] * each.dim(), [], 0]]] for each in tensors]
        self._whole, self._shards = RankSnapshot(data, json.dumps(rows).encode(), b"", tensors), shards
        self._by_shard = {}

    def snapshot(self, rank):
        """The ranks that hold one shard get the same tensors."""
        if (at := rank % self._shards) not in self._by_shard:
            whole = self._whole.shards.items()
            self._by_shard[at] = {key: [Piece((at, 0), piece.tensor[at : at + 1].clone())] for key, (piece,) in whole}
        snapshot = copy.copy(self._whole)
        snapshot.shards = dict(self._by_shard[at])
        return snapshot
