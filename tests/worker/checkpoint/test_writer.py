"""Many ranks write one checkpoint through a real store, and an error on any of them fails the save on all."""

import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map_only

import ft_worker as ft
from ft_worker.checkpoint import writer
from ft_worker.errors import SaveFailed, StoreUnreachable
from ft_worker.snapshot.contents import Piece
from support.simulated_ranks import Hsdp, Ranks

WEIGHT = "model.lm_head.weight"


def save(ranks, snapshots, root):
    return ranks.run(lambda peers: writer.write(peers, snapshots[peers.rank], root, lambda: None))


def snapshots_of(job, size):
    return [job.snapshot(rank) for rank in range(size)]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.timeout(1800)  # one process does the work of all ranks
@pytest.mark.parametrize(
    ("size", "shards", "layers"),
    [(6, 3, 1), *(pytest.param(1024, each, 80, marks=pytest.mark.long) for each in (8, 128))],
)
def test_hsdp_ranks_commit_a_checkpoint_that_we_and_torch_read_back(tmp_path, size, shards, layers):
    job, path = Hsdp(layers, shards), tmp_path / "step-00000007"
    assert save(Ranks(size), snapshots_of(job, size), tmp_path) == [path] * size
    torch.testing.assert_close(ft.load_checkpoint(path, rank=size - 1), job.state, rtol=0, atol=0)
    loaded = {"model": tree_map_only(torch.Tensor, torch.zeros_like, job.state["model"])}
    dcp.load(loaded, checkpoint_id=path, no_dist=True)
    torch.testing.assert_close(loaded["model"], job.state["model"], rtol=0, atol=0)
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    assert len(entries[WEIGHT].chunks) == shards


def test_a_ranks_traffic_does_not_grow_with_the_job_and_no_keys_pile_up(tmp_path):
    def bytes_of_last_rank(size):
        def watch(rank, _name, values):
            traffic[rank] += sum(len(each) for each in values if isinstance(each, bytes))

        traffic, keys, ranks = Counter(), [], Ranks(size, watch)
        for _ in range(2):
            assert all(os.path.isdir(each) for each in save(ranks, snapshots_of(job, size), tmp_path))
            keys.append(ranks.store.num_keys())
        assert keys == [1, 1]  # the last result
        return traffic[size - 1]

    job = Hsdp(1, 2)
    assert bytes_of_last_rank(16) <= 1.02 * bytes_of_last_rank(4)


def test_a_copy_of_a_shard_that_differs_is_kept_for_its_rank(tmp_path):
    snapshots = snapshots_of(job := Hsdp(0, 2), 4)
    snapshots[3].shards[WEIGHT] = [Piece((1, 0), torch.full((1, 2), 5.0))]
    path, *_ = save(Ranks(4), snapshots, tmp_path)
    first, second = job.state["model"]["lm_head.weight"].tolist()
    found = [ft.load_checkpoint(path, rank=rank)["model"]["lm_head.weight"].tolist() for rank in range(4)]
    assert found == [[first, second]] * 3 + [[first, [5.0, 5.0]]]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("fault", ["before any exchange", "a missing shard", "after the exchanges"])
def test_an_error_on_one_rank_fails_the_save_on_all_and_the_next_save_works(tmp_path, rank, fault):
    ranks, snapshots = Ranks(3), snapshots_of(job := Hsdp(0, 3), 3)
    if fault == "a missing shard":
        snapshots[rank].shards[WEIGHT] = []
    elif fault == "before any exchange":
        snapshots[rank].own = None
    else:
        snapshots[rank].metadata = {}
    outcomes = save(ranks, snapshots, tmp_path)
    assert {type(each) for each in outcomes} == {SaveFailed} and len(set(map(str, outcomes))) == 1
    assert (f"{WEIGHT!r} do not make a whole" if fault == "a missing shard" else f"rank {rank}: ") in str(outcomes[0])
    assert os.listdir(tmp_path) == []
    assert save(ranks, snapshots_of(job, 3), tmp_path) == [tmp_path / "step-00000007"] * 3


@pytest.mark.parametrize("broken", [0, 1])
def test_a_connection_that_breaks_at_every_call_is_made_again(tmp_path, broken):
    def drop(rank, name, _values):
        if rank == broken and (calls.append(name) or len(calls) % 2):
            raise dist.DistNetworkError("Connection reset by peer")

    calls, ranks = [], Ranks(2, drop)
    assert save(ranks, snapshots_of(Hsdp(0, 2), 2), tmp_path) == [tmp_path / "step-00000007"] * 2
    assert len(calls) > 20


@pytest.mark.long
def test_no_rank_waits_for_a_store_that_has_gone(tmp_path):
    def end_store():
        del ranks.store

    ranks, snapshots = Ranks(3), snapshots_of(Hsdp(0, 3), 3)
    outcomes = ranks.run(lambda peers: writer.write(peers, snapshots[peers.rank], tmp_path, end_store))
    assert {type(each) for each in outcomes} == {StoreUnreachable}
