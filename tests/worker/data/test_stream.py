"""Streams with a `state_dict` resume exactly and in bounded time, in one process, where an exception is the kill.

Only the `streams` fixture imports Hugging Face's datasets.
"""

import collections
import contextlib
import itertools
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import ft_worker as ft
from ft_worker.data import stream_reader
from ft_worker.data.digest import digest_of
from ft_worker.data.hugging_face import shards, shuffle
from ft_worker.protocol import client
from support.harness import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create"),
]


@pytest.fixture(autouse=True)
def anchors_go_by_count(monkeypatch):
    monkeypatch.setattr(stream_reader, "_SHARE_OF_TIME", math.inf)
    monkeypatch.setattr(client, "_noticed", set())


@pytest.fixture
def streams():
    from support import streams

    return streams


class Counting(IterableDataset):
    """Its workers have shares of different lengths. It draws random numbers, and counts its passes."""

    first = position = passes = reads = 0

    def __init__(self, size=22, noise=lambda: random.random() + np.random.rand() + torch.rand(1).item()):
        self.size, self.noise = size, noise

    def __iter__(self):
        worker = get_worker_info()
        while self.position < self.size // (1 + (worker.id if worker else 0)):
            self.position, Counting.reads = self.position + 1, Counting.reads + 1
            seed = worker.seed % 97 if worker else 0
            yield {"id": self.first + self.position + 100 * self.passes + seed + self.noise()}
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return self.position, self.passes

    def load_state_dict(self, state):
        self.position, self.passes = state


class Buffered(Counting):
    """Its state leaves out the samples that it has read ahead."""

    def __iter__(self):
        samples = super().__iter__()
        while ahead := list(itertools.islice(samples, 7)):
            yield from reversed(ahead)


LOADERS = {
    "alone": lambda stream: DataLoader(stream, 4),
    "stateful": lambda stream: StatefulDataLoader(stream, 4),
    "two workers": lambda stream: DataLoader(stream, 4, num_workers=2),
    "persistent workers": lambda stream: DataLoader(stream, 4, num_workers=2, persistent_workers=True),
    "stateful with three workers": lambda stream: StatefulDataLoader(stream, 4, num_workers=3),
    "stateful with persistent workers": lambda stream: StatefulDataLoader(
        stream, 4, num_workers=2, persistent_workers=True
    ),
}


def train(folder, make_loader, dies_after=None, batches=30, epochs=2):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    loader, state, moments = make_loader(), {"seen": []}, itertools.count()
    with ft.Run(folder, {"state": state}, save_every=None) as run:

        def may_die():
            if (moment := next(moments)) == dies_after:
                run.save()  # at the next boundary
            elif moment - 1 == dies_after:
                raise InterruptedError

        for epoch in run.epochs(epochs):
            for batch in run.batches(loader):
                if run.batch == batches:
                    break
                state["seen"].append((epoch, np.asarray(batch["id"]).tolist(), random.random()))
                may_die()
            may_die()
    return state["seen"]


def assert_resumes_exactly(folder, make_loader, gaps=(0, 0, 4, 0, 6, 1, 7, 0, 3, 5, 0, 8, 2, 9)):
    expected = train(folder / "clean", make_loader)
    for gap in (*gaps, None):
        with contextlib.suppress(InterruptedError):
            assert train(folder / "broken", make_loader, gap) == expected
            return
        assert any((folder / "broken").glob("step-*"))


def long_unless(*quick, among):
    return [pytest.param(each, marks=[pytest.mark.long] * (each not in quick)) for each in among]


@pytest.mark.parametrize("loader", long_unless("alone", among=LOADERS))
def test_a_stream_that_draws_random_numbers_goes_on_from_its_state(tmp_path, capsys, loader):
    assert_resumes_exactly(tmp_path, lambda: LOADERS[loader](Counting()), (0, 3, 1, 0, 2, 0, 0, 2, 3))
    assert "the stream" not in capsys.readouterr().err


@pytest.mark.parametrize("loader", long_unless("alone", among=["alone", "two workers", "persistent workers"]))
def test_a_generator_that_a_streams_state_leaves_out_goes_on_too(tmp_path, capsys, loader):
    def make_loader():
        return LOADERS[loader](Counting(noise=np.random.default_rng(1).random))

    assert_resumes_exactly(tmp_path, make_loader, (2, 2, 0, 3, 1))
    assert "the stream" not in capsys.readouterr().err


@pytest.mark.long
def test_persistent_workers_go_on_with_a_stream_that_has_no_state(tmp_path, capsys):
    class Plain(IterableDataset):
        def __init__(self):
            self.passes = 0

        def __iter__(self):
            self.passes += 1
            return ({"id": each + 100 * self.passes} for each in random.sample(range(50), 10))

    assert_resumes_exactly(tmp_path, lambda: LOADERS["persistent workers"](Plain()), (1, 3, 0, 0, 1))
    assert "exact" not in capsys.readouterr().err


PIPELINES = """shuffle, shuffle as tensors, shards by node, rows by node, map before shuffle, map after shuffle, filter,
indices, random map, two shuffles, generator, interleave, interleave at random, concatenate, repeat and skip and take,
parquet, json lines, json lines in order, packed, packed and looping""".replace("\n", " ").split(", ")


@pytest.mark.parametrize("pipeline", long_unless("packed and looping", among=PIPELINES))
def test_a_hugging_face_stream_goes_on_from_its_state(tmp_path, capsys, monkeypatch, streams, pipeline):
    monkeypatch.setattr(shuffle, "_REDONE_ROWS", 0)  # so that even these small buffers hold rows
    assert_resumes_exactly(tmp_path, lambda: DataLoader(streams.PIPELINES[pipeline](tmp_path), 4))
    assert "the stream" not in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("pipeline", ["shuffle as tensors", "json lines", "random map", "packed", "packed and looping"])
@pytest.mark.parametrize("loader", [*LOADERS][1:])
def test_a_hugging_face_stream_goes_on_in_each_kind_of_loader(tmp_path, capsys, streams, pipeline, loader):
    assert_resumes_exactly(tmp_path, lambda: LOADERS[loader](streams.PIPELINES[pipeline](tmp_path)), (2, 0, 9, 14, 7))
    assert "the stream" not in capsys.readouterr().err


@pytest.mark.long
def test_a_hugging_face_stream_needs_no_loader(tmp_path, capsys, streams):
    assert_resumes_exactly(tmp_path, lambda: streams.PIPELINES["shuffle"](tmp_path).batch(4))
    assert "the stream" not in capsys.readouterr().err


@pytest.mark.long
def test_the_script_gets_hugging_faces_own_order_and_state(tmp_path):
    program = """
import itertools, pathlib, random
from support.streams import PIPELINES
from ft_worker.data.hugging_face import states

def read():
    for make in PIPELINES.values():
        (stream := make(pathlib.Path.cwd())).set_epoch(1)
        random.seed(0)
        yield [(str(row), stream.state_dict()) for row in itertools.islice(stream, 150)]

before = list(read())
states.install()
assert list(read()) == before
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


def reads_of_a_resume(folder, stream, sample, counter):
    """Return what `counter` counts from the start of a resume at `sample` to its first batch."""

    def run(until):
        with ft.Run(folder, {}, save_every=None) as run:
            for batch in run.batches(DataLoader(stream(), 250)):
                if not until:
                    return batch["id"].tolist(), counter()
                if run.batch == until:
                    raise InterruptedError
                if run.batch == until - 1:
                    run.save()
        raise AssertionError("the stream is too short")

    with pytest.raises(InterruptedError):
        run(sample // 250)
    before = counter()
    batch, after = run(0)
    assert batch == [int(row["id"]) for row in itertools.islice(stream(), sample, sample + 250)]
    return after - before


@pytest.mark.long
@pytest.mark.parametrize("source", ["dataset", "parquet", "json"])
def test_a_late_resume_reads_no_more_of_a_shard_than_an_early_one(tmp_path, monkeypatch, streams, source):
    rows, plain = collections.Counter(), shards._tables

    def counting(*arguments, **shard):
        for key, table in plain(*arguments, **shard):
            rows["read"] += 0 if isinstance(table, range) else len(table)
            yield key, table

    def stream():
        found = streams.rows(50_000, 2) if source == "dataset" else streams.in_files(tmp_path, source, 50_000, 2, 500)
        return found.shuffle(1).with_format("numpy")

    monkeypatch.setattr(shards, "_tables", counting)
    early, late = (reads_of_a_resume(tmp_path / str(at), stream, at, rows.total) for at in (10_000, 45_000))
    assert 0 < late <= 2 * early


@pytest.mark.long
def test_a_late_resume_maps_few_more_rows_than_fill_a_large_buffer(tmp_path, streams):
    def stream():
        return streams.rows(120_000, 1).map(streams.count).shuffle(1, buffer_size=10_000, max_buffer_input_shards=1)

    early, late = (
        reads_of_a_resume(tmp_path / str(at), stream, at, lambda: streams.READS[0]) for at in (10_000, 110_000)
    )
    assert 0 < late <= 2 * early


def test_anchors_are_taken_less_often_the_more_they_cost(tmp_path, monkeypatch):
    now, taken = [0.0], []

    class Costly(Counting):
        def state_dict(self):
            now[0] += 0.01
            taken.append(self.position)
            return super().state_dict()

    def sample_takes_a_moment():
        now[0] += 0.005
        return 0

    monkeypatch.undo()
    monkeypatch.setattr(stream_reader, "perf_counter", lambda: now[0])

    def make_loader():
        return DataLoader(Costly(4000, sample_takes_a_moment), 4)

    with pytest.raises(InterruptedError):
        train(tmp_path, make_loader, 950, 1000, 1)
    assert 0.01 * len(taken) < 0.01 * now[0]
    Counting.reads = 0
    assert [each for _, batch, _ in train(tmp_path, make_loader, None, 1000, 1) for each in batch] == [*range(1, 4001)]
    assert Counting.reads < 200 + 450


@pytest.mark.parametrize("loader", long_unless("alone", among=["alone", "persistent workers"]))
def test_a_state_that_is_incomplete_is_noticed_and_the_epoch_is_read_again(tmp_path, capsys, loader):
    assert_resumes_exactly(tmp_path, lambda: LOADERS[loader](Buffered(noise=int)), (2, 1, 5))
    said = capsys.readouterr().err
    assert said.count("Buffered gives other batches after its load_state_dict, so a resume reads its epoch again") == 1
    assert "not exact" not in said


def test_a_state_that_cannot_be_saved_is_named_at_the_first_start(tmp_path, capsys):
    class Opaque(Counting):
        def state_dict(self):
            return {"handle": object()}

    with pytest.raises(InterruptedError):
        train(tmp_path / "first", lambda: DataLoader(Opaque(), 4), 1)
    assert capsys.readouterr().err.count("Opaque gives no state to save, so a resume reads its epoch again") == 1
    assert_resumes_exactly(tmp_path, lambda: DataLoader(Opaque(noise=int), 4), (2, 1))


def test_a_stream_with_unseeded_noise_keeps_its_place_and_is_called_inexact(tmp_path, capsys):
    def make_loader():
        return DataLoader(Counting(noise=lambda: int.from_bytes(os.urandom(4), "big") / 2**33), 4)

    with pytest.raises(InterruptedError):
        train(tmp_path, make_loader, 3)
    seen = train(tmp_path, make_loader, epochs=1)
    assert [int(each) for _, batch, _ in seen for each in batch] == [*range(1, 23)]
    assert "is not exact: the stream" in capsys.readouterr().err


def test_a_stream_whose_data_have_changed_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InterruptedError):
        train(tmp_path, lambda: DataLoader(Counting(), 4), 3)
    monkeypatch.setattr(Counting, "first", 7)
    with pytest.raises(ft.CheckpointError, match="Counting gives other batches than before"):
        train(tmp_path, lambda: DataLoader(Counting(), 4))


@pytest.mark.long
def test_a_script_that_reads_the_loader_itself_gets_plain_batches(tmp_path):
    loader = LOADERS["persistent workers"](Counting())
    train(tmp_path, lambda: loader)
    assert [len(each["id"]) for each in loader] == [4, 4, 4, 4, 4, 3, 4, 4, 2]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda each: torch.tensor([[1, each]]).T,
        lambda each: {"x": [torch.tensor(each, dtype=torch.bfloat16)]},
        lambda each: collections.UserDict(x=np.array([str(each)], object)),
        lambda each: type("Batch", (), {"__init__": lambda self: setattr(self, "x", [b"a" * each])})(),
    ],
)
def test_a_digest_goes_by_a_batchs_values(wrap):
    assert digest_of(wrap(2)) == digest_of(wrap(2)) != digest_of(wrap(3))
