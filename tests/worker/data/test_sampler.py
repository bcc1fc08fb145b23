"""`ResumableDistributedSampler`, against torch's `DistributedSampler`."""

import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from ft_worker import ResumableDistributedSampler
from ft_worker.data.introspection import LoaderInfo


@settings(deadline=None)
@given(st.integers(1, 40), st.integers(1, 5), st.booleans(), st.booleans(), st.integers(0, 3), st.data())
def test_it_has_distributed_samplers_order_from_any_point(size, ranks, shuffle, drop_last, epoch, data):
    arguments = range(size), ranks, data.draw(st.integers(0, ranks - 1)), shuffle, 7, drop_last
    stock, first, second = DistributedSampler(*arguments), *(ResumableDistributedSampler(*arguments) for _ in "12")
    stock.set_epoch(epoch)
    first.set_epoch(epoch)
    samples = iter(first)
    head = [next(samples) for _ in range(data.draw(st.integers(0, len(stock))))]
    second.load_state_dict(first.state_dict())
    second.set_epoch(epoch)
    assert head + list(second) == list(stock)
    assert len(second) == len(stock)
    for sampler in (stock, second):
        sampler.set_epoch(epoch + 1)
    assert list(second) == list(stock)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_set_first", [True, False])
def test_start_sample_idx_skips_in_one_pass_only(workers, is_set_first):
    sampler = ResumableDistributedSampler(range(8), shuffle=False)
    loader = DataLoader(range(8), 2, sampler=sampler, num_workers=workers)
    actions = [lambda: sampler.set_epoch(3), lambda: setattr(sampler, "start_sample_idx", 4)]
    for action in reversed(actions) if is_set_first else actions:
        action()
    assert [batch.tolist() for batch in loader] == [[4, 5], [6, 7]]
    assert len(list(loader)) == 4


@settings(deadline=None)
@given(
    st.integers(20, 60),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=3),
    st.integers(1, 4),
)
def test_another_number_of_ranks_shares_out_the_rest_of_the_epoch(size, stages, last_ranks):
    seen, state = [], None
    for ranks, count in [*stages, (last_ranks, None)]:
        samplers = [ResumableDistributedSampler(range(size), ranks, rank) for rank in range(ranks)]
        for sampler in samplers:
            sampler.load_state_dict(state or sampler.state_dict())
            seen += itertools.islice(sampler, count)
        state = samplers[0].state_dict()
    assert set(seen) == set(range(size))
    assert len(seen) < size + 4  # only padding comes twice


def test_a_position_from_another_order_or_below_zero_is_refused():
    sampler = ResumableDistributedSampler(range(8))
    with pytest.raises(ValueError, match="seed is 0, but the position was saved with 1"):
        sampler.load_state_dict(ResumableDistributedSampler(range(8), seed=1).state_dict())
    with pytest.raises(ValueError, match="negative"):
        sampler.start_sample_idx = -1


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_long_epoch_has_the_same_order(ranks):
    arguments = range(100_003), ranks, ranks - 1
    (ours := ResumableDistributedSampler(*arguments)).start_sample_idx = 5000
    assert list(ours) == list(DistributedSampler(*arguments))[5000:]


@pytest.mark.parametrize("samples", [None, 7, 5000, 12_345])
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_shuffling_loader_keeps_its_order_and_its_draws(samples, has_generator):
    def two_epochs(batches_of):
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(2) if has_generator else None
        loader = DataLoader(range(5000), 64, sampler=RandomSampler(range(5000), False, samples, generator))
        drawn = [(each, torch.rand(1, generator=generator).item()) for _ in "12" for each in batches_of(loader)]
        return drawn, len(batches_of(loader)), torch.rand(1).item()

    assert two_epochs(lambda loader: LoaderInfo(loader).indices) == two_epochs(lambda loader: loader.batch_sampler)


def test_a_shuffle_takes_at_most_ten_bytes_a_sample():
    script = """if True:
        from torch.utils.data import DataLoader, DistributedSampler
        from ft_worker import ResumableDistributedSampler
        from ft_worker.data.introspection import LoaderInfo

        def peak():
            return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])

        for data in range(100), range(3_000_000):
            before, elastic = peak(), ResumableDistributedSampler(data, 8, 1)
            elastic.set_position(50, 0)
            for sampler in elastic, DistributedSampler(data, 2, 0), None:
                next(iter(LoaderInfo(DataLoader(data, 4, sampler is None, sampler)).indices))
        print((peak() - before) / len(data))
    """
    assert float(subprocess.check_output([sys.executable, "-c", script])) <= 10
