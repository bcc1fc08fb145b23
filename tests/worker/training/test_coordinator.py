"""The ranks' agreement on a save or a stop, with two ranks as threads on one real store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ft_worker.distributed import Peers
from ft_worker.training.coordinator import BoundaryRequest, Coordinator
from ft_worker.training.schedule import SnapshotInterval


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def test_what_either_rank_asks_for_is_done_by_both_at_one_boundary(store):
    first, second = ranks = [Coordinator(Peers(store, rank, 2, "test")) for rank in range(2)]
    first.ask_for_interval(interval := SnapshotInterval(3))
    second.ask_to_save()
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(Coordinator.at_boundary, ranks)) == [BoundaryRequest(True, 0, interval)] * 2
    for each in ranks:
        each.close()


def test_a_request_that_the_ranks_can_no_longer_agree_on_is_an_error(store):
    peers = Peers(store, 0, 2, "test")
    coordinator = Coordinator(peers)
    store.set("test/rounds/call/0", "not JSON")
    coordinator._thread.join()
    assert coordinator.at_boundary() == BoundaryRequest()
    coordinator.ask_to_save()
    with pytest.raises(RuntimeError, match="cannot agree on a save or a stop"):
        coordinator.at_boundary()


def test_rounds_and_saves_leave_no_keys_to_pile_up(store):
    def keys_after(rounds):
        for _ in range(rounds):
            ranks[0].ask_to_save()
            ranks[1].ask_to_save()
            list(threads.map(Coordinator.at_boundary, ranks))
            list(threads.map(Coordinator.meet_to_save, ranks))
        return store.num_keys()

    ranks = [Coordinator(Peers(store.clone(), rank, 2, "test")) for rank in range(2)]
    with ThreadPoolExecutor() as threads:
        assert keys_after(30) < 12
    for each in ranks:
        each.close()
