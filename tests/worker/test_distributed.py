"""Exchanges between ranks, which are threads on one real store."""

import pytest

from support.simulated_ranks import Ranks

TOO_LARGE = 9 << 20  # for one value of a TCPStore


@pytest.mark.parametrize("unit", ["x", b"\2"])
def test_values_of_any_size_arrive_and_leave_no_key(unit):
    def work(peers):
        whole = peers.decide(unit * TOO_LARGE, lambda by_rank: by_rank[1] + by_rank[2])
        own = peers.deal(peers.rank, lambda by_rank: [unit * (TOO_LARGE + each) for each in by_rank])
        peers.leave()
        return whole == unit * 2 * TOO_LARGE and own == unit * (TOO_LARGE + peers.rank)

    ranks = Ranks(3)
    assert ranks.run(work) == [True] * 3
    assert ranks.store.num_keys() == 0
