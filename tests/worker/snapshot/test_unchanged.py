"""A buffer gets a frozen tensor once and tied ones once, and still holds every change."""

import contextlib
import os

import pytest
import torch

from ft_worker.snapshot.buffer import Buffer, Capture
from ft_worker.snapshot.device import Device, device_of
from ft_worker.snapshot.header import Header
from ft_worker.snapshot.unchanged import row_sums
from ft_worker.state.placement import Layout
from ft_worker.state.serialize import serialize

MB = 1 << 20


def capture_of(state):
    return Capture(Header(1), *serialize((state, {"step": 1}, {})), [])


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_what_has_changed_is_copied(place):
    def megabytes_copied(is_valid=True):
        sizes.clear()
        device.synchronize()
        if buffer.write(capture, layout, device, lambda: is_valid):
            torch.testing.assert_close(buffer.read().own, state, rtol=0, atol=0, check_device=False)
        return sum(sizes) // MB

    def copy(targets, sources):
        sizes.extend(each.nbytes for each in targets)
        plain_copy(targets, sources)

    state = {name: torch.rand(512, 512, device=place) for name in ("trained", "frozen", "average")}
    state["tied"] = state["frozen"].detach()
    capture, sizes, device = capture_of(state), [], device_of([torch.device(place)])
    layout, plain_copy, device.copy = Layout(capture.tensors, (), 0, 1, "snapshot", {1, 2, 3}), device.copy, copy
    with contextlib.closing(Buffer(os.memfd_create("test"))) as buffer:
        assert [megabytes_copied(), megabytes_copied()] == [3, 1]
        assert [megabytes_copied(is_valid=False), megabytes_copied(), megabytes_copied()] == [1, 3, 1]
        for _ in range(12):
            state["average"].data[300, 300] += 1
            assert megabytes_copied() == 2
        assert [megabytes_copied() for _ in range(12)][-1] == 1
        state["average"].data = state["average"].data.t()
        assert megabytes_copied() == 2


def test_a_layout_ends_with_a_tie_and_with_a_new_one_between_replicas():
    first, other = torch.rand(4, 4), torch.rand(4, 4)
    tied = Layout([first, first.detach()], (), 0, 1, "snapshot")
    assert [tied.fits([first, each]) for each in (first, first.detach(), first.t(), other)] == [
        True,
        True,
        False,
        False,
    ]
    assert not Layout([first, other], {0, 1}, 0, 2, "snapshot").fits([first, first])


def test_tied_replicas_are_written_by_the_same_node():
    weight = torch.rand(4)
    capture = capture_of({"first": weight, "other": torch.rand(4), "tied": weight})
    with contextlib.closing(Buffer(os.memfd_create("test"))) as buffer:
        buffer.write(capture, Layout(capture.tensors, {0, 1, 2}, 0, 1, "snapshot"), Device(), lambda: True)
        (snapshot := buffer.read()).keep_replicas(lambda key: key == "first")
        assert [key for key, pieces in snapshot.replicas.items() if pieces] == ["first", "tied"]


@pytest.mark.parametrize("length", [10, 1 << 14, (1 << 22) + 20_000])
def test_a_gpus_digest_sees_what_a_plain_sum_would_miss(length):
    values = torch.rand(length) + 1
    sums = row_sums(values.view(torch.int32))
    assert torch.equal(sums, row_sums(values.clone().view(torch.int32)))
    for at in (0, length - 2):
        swapped, negated = values.clone(), values.clone()
        swapped[at : at + 2], negated[at : at + 2] = values[at : at + 2].flip(0), -values[at : at + 2]
        assert not any(torch.equal(sums, row_sums(each.view(torch.int32))) for each in (swapped, negated))
