"""Loaders that a script advances itself, and the generators inside any loader, resume on the next batch and draw."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import ft_worker as ft
from ft_worker.attributes.loader_iterators import reads_loader
from ft_worker.data.generators import OwnGenerators
from ft_worker.protocol import client

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

LOADED = []


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(client, "_noticed", set())
    gc.collect()
    gc.freeze()  # each start walks the heap
    yield
    gc.unfreeze()


class Items(Dataset):
    def __init__(self, size, transform=float):
        self.size, self.transform = size, transform

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        LOADED.append(index)
        return self.transform(index)


def noisy(value):
    return value + random.random() + np.random.rand() + torch.rand(1).item()


class Jitter:
    def __init__(self):
        self.python, self.numpy = random.Random(1), {"new": np.random.default_rng(2), "old": np.random.RandomState(3)}
        generator = torch.Generator().manual_seed(4)
        self.parts = [lambda: torch.rand(1, generator=generator).item()]

    def __call__(self, value):
        return value + self.python.random() + sum(each.random() for each in self.numpy.values()) + self.parts[0]()


class Lazy:
    """It seeds itself in each process, on first use."""

    pid = None

    def __call__(self, value):
        if self.pid != os.getpid():
            self.pid, self.inner = os.getpid(), SimpleNamespace(rng=np.random.default_rng(torch.initial_seed()))
        return value + self.inner.rng.random()


class Dice(random.Random):
    def __call__(self, value):
        return value + self.random()


class Legacy(np.random.RandomState):
    def __call__(self, value):
        return value + self.rand()


class LazyDice:
    dice = None

    def __call__(self, value):
        self.dice = self.dice or Dice(1)
        return self.dice(value) + random.SystemRandom().randrange(1)


def seed_in_worker(worker):
    info = torch.utils.data.get_worker_info()
    rng = random.Random(info.seed + worker)
    info.dataset.transform = lambda value: value + rng.random()


class OwnShuffle(Sampler):
    def __init__(self, size):
        self.size, self.rng = size, random.Random(5)

    def __iter__(self):
        return iter(self.rng.sample(range(self.size), self.size))


class Stream(IterableDataset):
    def __init__(self):
        self.rng = random.Random(6)

    def __iter__(self):
        return (index + self.rng.random() for index in range(5))


class Resumable(IterableDataset):
    def __init__(self, length=10):
        self.length, self.start, self.position = length, 0, 0

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        self.position, self.start = self.start, 0
        while self.position < self.length // (info.num_workers if info else 1):
            self.position += 1
            LOADED.append(self.position)
            yield self.position + (noisy(100 * info.id) if info else 0)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


def collate(rng, samples):
    return torch.tensor(samples) + rng.random()


def sharded(size=7, transform=float, **options):
    return DataLoader(data := Items(size, transform), 2, sampler=DistributedSampler(data, 1, 0), **options)


def shuffled(size=7, transform=noisy, **options):
    return DataLoader(Items(size, transform), 2, shuffle=True, **options)


WORKERS = {"num_workers": 2, "prefetch_factor": 1}
PERSISTENT = WORKERS | {"persistent_workers": True}


def note(batches):
    return [*(each.tolist() for each in batches), noisy(0)]


def start(folder, script, dies_at=None):
    """`script` gets the means to enter `Run`, and to take a step on some batches."""
    gc.collect()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    notes = {"seen": []}

    def step(*batches):
        if len(notes["seen"]) == dies_at:
            raise InterruptedError
        notes["seen"].append(note(batches))

    with contextlib.suppress(InterruptedError):
        script(lambda: ft.Run(folder, {"notes": notes}, save_every=1), step)
    return notes["seen"]


GOES_ON = "goes on where it was, which is wrong if each epoch begins it anew"


def assert_exact(tmp_path, capsys, script, steps=range(1, 12), doubts=()):
    expected = start(tmp_path / "clean", script)
    for step in steps:
        assert start(tmp_path / "broken", script, step) == expected[:step]
    assert start(tmp_path / "broken", script) == expected
    lines = [each for each in capsys.readouterr().err.splitlines() if "exact" in each]
    assert len(lines) == len(doubts), lines
    assert all(doubt in line for doubt, line in zip(doubts, lines, strict=True))
    return expected


def without_run(script):
    run, seen = SimpleNamespace(step=0, epochs=range, steps=range, batches=iter), []
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    script(lambda: contextlib.nullcontext(run), lambda *batches: seen.append(note(batches)))
    return seen


# The generators inside a loader

OWN = {
    "nested": lambda: DataLoader(Subset(Items(8, Jitter()), range(8)), 2),
    "made on first use": lambda: sharded(8, Lazy()),
    "of a subclass": lambda: sharded(8, Legacy(1)),
    "of a subclass, made on first use": lambda: sharded(8, LazyDice()),
    "of a subclass, made in workers": lambda: sharded(8, LazyDice(), **WORKERS),
    "a collator's": lambda: sharded(8, collate_fn=functools.partial(collate, random.Random(7))),
    "a sampler's": lambda: DataLoader(Items(8), 2, sampler=OwnShuffle(8)),
    "a stream's": lambda: DataLoader(Stream()),
    "in workers": lambda: shuffled(8, Jitter(), **WORKERS),
    "in persistent workers": lambda: shuffled(8, Jitter(), **PERSISTENT),
    "made in persistent workers": lambda: sharded(8, Lazy(), **PERSISTENT),
    "by worker_init_fn": lambda: sharded(8, worker_init_fn=seed_in_worker, **PERSISTENT),
}


def cases(names, quick):
    return [pytest.param(each, marks=[pytest.mark.long] * (each not in quick)) for each in names]


@pytest.mark.parametrize("name", cases(OWN, ["in persistent workers"]))
@pytest.mark.parametrize("is_wrapped", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_loaders_own_generators_resume_exact(tmp_path, capsys, name, is_wrapped):
    def script(enter, step):
        loader = OWN[name]()
        with enter() as run:
            for _ in run.epochs(3):
                for batch in run.batches(Prefetcher(loader) if is_wrapped else loader):
                    step(batch)
                run.save()

    assert_exact(tmp_path, capsys, script, [1, 4, 7, 8])


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


@pytest.mark.parametrize("kind", cases(["kept", "made anew", "seeded anew", "validation"], ["kept"]))
def test_generators_go_on_from_epoch_to_epoch_only_if_the_script_lets_them(tmp_path, capsys, kind):
    def script(enter, step):
        transform, shuffle, validation = Jitter(), torch.Generator(), shuffled(2, Jitter())
        with enter() as run:
            for epoch in run.epochs(3):
                if kind == "seeded anew":
                    transform.python.seed(1)
                    shuffle.manual_seed(epoch)
                data = Subset(Items(8, Jitter() if kind == "made anew" else transform), range(epoch, epoch + 4))
                for batch in run.batches(DataLoader(data, 2, shuffle=True, generator=shuffle)):
                    step(batch, *(validation if kind == "validation" else ()))
                run.save()

    assert_exact(tmp_path, capsys, script, range(1, 6))


@pytest.mark.long
@pytest.mark.parametrize("seed", [None, 1, 2, "epoch"])
def test_a_generator_that_each_epoch_seeds_begins_anew_after_a_resume_between_epochs(tmp_path, capsys, seed):
    def script(enter, step):
        transforms, shuffle = [Jitter(), Jitter()], torch.Generator().manual_seed(1)
        with enter() as run:
            for epoch in run.epochs(4):
                if seed:
                    transforms[0].python.seed(epoch if seed == "epoch" else seed)
                if seed == "epoch":
                    shuffle = torch.Generator().manual_seed(epoch)
                elif seed and shuffles_alike:
                    shuffle.manual_seed(seed)
                for batch in run.batches(DataLoader(Items(4, transforms[0]), 2, shuffle=True, generator=shuffle)):
                    step(batch)
                step(*sharded(3, transforms[1]))
                run.save()

    shuffles_alike = False
    doubts = ["the generator of a new loader goes on where it was"] * (seed != "epoch")
    assert_exact(tmp_path / "from the first end", capsys, script, [1, 3, 4, 6, 7], doubts)
    shuffles_alike = True
    client._noticed.clear()
    assert_exact(tmp_path / "from the second", capsys, script, [1, 4, 6, 7, 9])


SHARED = random.Random(8)


class Slotted:
    __slots__ = ("rng",)
    shared = random.Random(9)

    def __call__(self, value, default=np.random.default_rng()):  # noqa: B008
        return SHARED.random() + random.random()


def test_generators_are_found_in_slots_classes_defaults_and_globals_and_the_global_ones_are_left_out():
    generators = OwnGenerators({"transform": (transform := Slotted()), "others": [random.random, np.random.rand]})
    assert len(generators.found()) == 3
    transform.rng = random.Random()
    assert generators.found()["transform.rng"] is transform.rng


# Second loaders


def endless(loader):
    for turn in itertools.count():
        getattr(loader.sampler, "set_epoch", int)(turn)
        yield from loader


def seeded_by_turn(loader):
    for turn in itertools.count():
        yield from DataLoader(loader.dataset, 2, shuffle=True, generator=torch.Generator().manual_seed(turn))


def in_turns(loader):
    other = sharded(3)
    while True:
        yield from loader
        yield from other


def guarded(loader):
    for turn in itertools.count():
        loader.sampler.set_epoch(turn)
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        assert not is_empty


class Restarting:
    def __init__(self, loader, is_lazy=False):
        self.loader, self.epoch, self.batches = loader, 0, None if is_lazy else iter(loader)

    def __iter__(self):
        return self

    def __next__(self):
        self.batches = iter(self.loader) if self.batches is None else self.batches
        try:
            return next(self.batches)
        except StopIteration:
            self.epoch += 1
            getattr(self.loader.sampler, "set_epoch", int)(self.epoch)
            self.batches = iter(self.loader)
            return next(self.batches)


SECOND = {
    "a generator function": lambda: endless(sharded()),
    "a generator function and a shuffle": lambda: endless(shuffled()),
    "a generator function and workers": lambda: endless(shuffled(transform=noisy, **WORKERS)),
    "a generator function and persistent workers": lambda: endless(shuffled(**PERSISTENT)),
    "a loader for each turn": lambda: seeded_by_turn(sharded()),
    "two loaders in turns": lambda: in_turns(sharded()),
    "a generator function with a guard": lambda: guarded(sharded()),
    "an iterator": lambda: Restarting(sharded(transform=Jitter())),
    "an iterator that is made on first use": lambda: Restarting(sharded(transform=noisy), is_lazy=True),
    "an iterator and a generator": lambda: Restarting(shuffled(generator=torch.Generator().manual_seed(1))),
    "an iterator and workers": lambda: Restarting(shuffled(15, **WORKERS)),
    "an iterator and persistent workers": lambda: Restarting(shuffled(transform=Lazy(), **PERSISTENT)),
    "an iterator and a sampler's generator": lambda: Restarting(DataLoader(Items(7), 2, sampler=OwnShuffle(7))),
    "a stream": lambda: Restarting(DataLoader(Stream(), 2)),
    "a stream with a state": lambda: Restarting(DataLoader(Resumable(), 2)),
    "a stream with a state and workers": lambda: endless(DataLoader(Resumable(), 2, **WORKERS)),
    "a cycle": lambda: itertools.cycle(shuffled(transform=Jitter())),
    "a cycle and workers": lambda: itertools.cycle(shuffled(**WORKERS)),
}
QUICK = ["a generator function", "a cycle"]


@pytest.mark.parametrize("name", cases(SECOND, QUICK))
@pytest.mark.parametrize("loop", cases(["batches", "steps", "each epoch", "zip"], ["batches"]))
def test_a_second_loader_gives_the_batches_that_it_would_without_run_and_resumes_exact(tmp_path, capsys, name, loop):
    def script(enter, step):
        first, second = DataLoader(range(4), shuffle=True), SECOND[name]()
        with enter() as run:
            for _ in run.steps(12) if loop == "steps" else ():
                step(next(second))
            for _ in run.epochs(3) if loop != "steps" else ():
                second = SECOND[name]() if loop == "each epoch" and "first use" not in name else second
                for batch in run.batches(zip(first, second, strict=False) if loop == "zip" else first):
                    step(*batch) if loop == "zip" else step(batch, next(second))
                getattr(run, "save", int)()

    steps = [1, 4, 7, 8, 9]
    doubts = [GOES_ON] * ("first use" in name and loop != "steps")
    expected = assert_exact(tmp_path, capsys, script, steps, doubts)
    if not (loop == "zip" and "persistent" in name):  # there `Run` gives the loader a generator
        assert expected == without_run(script)


@pytest.mark.long
def test_a_cycle_whose_dataset_draws_from_the_global_generators_resumes_exact(tmp_path, capsys):
    def script(enter, step):
        jitter = Jitter()
        second = itertools.cycle(shuffled(transform=lambda value: noisy(jitter(value))))
        with enter() as run:
            for _ in run.steps(12):
                step(next(second))

    seen = assert_exact(tmp_path, capsys, script)
    assert seen == without_run(script)


@pytest.mark.long
def test_a_cycle_whose_draws_are_too_many_to_save_is_named_and_keeps_its_numbers(tmp_path, capsys):
    def script(enter, step):
        second = itertools.cycle(shuffled(600))
        with enter() as run:
            for _ in run.steps(2):
                step(*itertools.islice(second, 200))

    assert start(tmp_path / "clean", script) == without_run(script)
    assert "itertools.cycle keeps too many batches" in capsys.readouterr().err
    start(tmp_path / "broken", script, 1)
    client._noticed.clear(), capsys.readouterr()
    start(tmp_path / "broken", script)
    assert "itertools.cycle keeps too many batches" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("make", [iter, endless])
def test_an_iterator_that_each_epoch_makes_on_first_use_is_exact_or_named(tmp_path, capsys, make):
    def script(enter, step):
        second = shuffled(15)
        with enter() as run:
            for _ in run.epochs(4):
                batches = None
                for batch in run.batches(DataLoader(range(3))):
                    step(batch, next(batches := batches or make(second)))

    assert_exact(tmp_path, capsys, script, [2, 4, 5, 6, 7, 9, 10])
    start(tmp_path / "at the first end", script, 3)
    start(tmp_path / "at the first end", script)
    assert GOES_ON in capsys.readouterr().err


@pytest.mark.long
def test_an_iterator_for_each_step_that_is_taken_for_the_first_steps_is_named(tmp_path, capsys):
    def script(enter, step):
        second = sharded()
        with enter() as run:
            for _ in run.steps(3):
                step(next(batches := iter(second)), next(batches))

    start(tmp_path, script, 1)
    start(tmp_path, script)
    assert "was taken for the old one" in capsys.readouterr().err


@pytest.mark.long
def test_loaders_of_one_kind_keep_their_own_places(tmp_path, capsys):
    def script(enter, step):
        loader = shuffled()
        same, other = [Restarting(loader), Restarting(loader)], [endless(shuffled()), endless(shuffled())]
        with enter() as run:
            for index in run.steps(12):
                step(next(same[0]), next(same[1]), next(other[index % 2]), *loader)

    assert_exact(tmp_path, capsys, script, range(2, 12))


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["", "persistent"])
def test_a_loop_that_is_left_early_and_an_iterator_for_each_step_begin_anew(tmp_path, capsys, options):
    def script(enter, step):
        validation, inner = sharded(5, noisy, **options), sharded(7)
        with enter() as run:
            for _ in run.steps(6):
                for batch in validation:  # noqa: B007
                    break
                step(batch, next(batches := iter(inner)), next(batches))

    assert_exact(tmp_path, capsys, script, range(2, 6))


@pytest.mark.parametrize("wrap", cases(["endless", "Restarting"], ["Restarting"]))
def test_a_resume_loads_none_of_the_batches_that_it_skips(tmp_path, wrap):
    def script(enter, step):
        second = globals()[wrap](sharded(8))
        with enter() as run:
            for _ in run.steps(2):
                step(*(next(second) for _ in range(22)))

    start(tmp_path, script, 1)
    LOADED.clear()
    assert len(start(tmp_path, script)) == 2
    assert len(LOADED) == 2 * 22


@pytest.mark.long
def test_a_stream_with_a_state_that_feeds_steps_is_not_read_again(tmp_path):
    def script(enter, step):
        batches = iter(DataLoader(Resumable(10**9)))
        with enter() as run:
            for _ in run.steps(2):
                step(*itertools.islice(batches, 3000))

    start(tmp_path, script, 1)
    LOADED.clear()
    assert start(tmp_path, script)[1][0] == [3001]
    assert min(LOADED) > 1500


@pytest.mark.long
@pytest.mark.parametrize("how", ["islice", "a loop", "a generator function", "the sampler"])
def test_a_script_that_skips_by_itself_is_not_skipped_twice(tmp_path, capsys, how):
    def after(count, loader):
        for index, batch in enumerate(loader):
            if index >= count:
                yield batch

    def script(enter, step):
        sampler = ft.ResumableDistributedSampler(data := Items(12))
        loader = DataLoader(data, sampler=sampler, generator=torch.Generator())
        with enter() as run:
            if how == "the sampler":
                sampler.start_sample_idx = run.step
            batches = after(run.step, loader) if how == "a generator function" else iter(loader)
            batches = itertools.islice(batches, run.step, None) if how == "islice" else batches
            for _ in range(run.step * (how == "a loop")):
                next(batches)
            for _ in run.steps(12):
                step(next(batches))

    assert_exact(tmp_path, capsys, script, [2, 3, 7])


def test_a_cycle_that_cannot_be_resumed_is_named_at_the_first_start(tmp_path, capsys):
    def script(enter, step):
        second = itertools.cycle(enumerate(sharded()))
        with enter() as run:
            for _ in run.steps(1):
                step(next(second)[1])

    start(tmp_path, script)
    assert "itertools.cycle keeps what it has made of the loader over Items (7 items)" in capsys.readouterr().err


def test_a_prefetcher_that_keeps_a_batch_ahead_is_named_at_the_first_start(tmp_path, capsys):
    class Ahead:
        def __init__(self, loader):
            self.batches = iter(loader)
            self.batch = next(self.batches)

        def __next__(self):
            batch, self.batch = self.batch, next(self.batches)
            return batch

    def script(enter, step):
        second = Ahead(sharded())
        with enter() as run:
            for _ in run.steps(1):
                step(next(second))

    start(tmp_path, script)
    assert "may not be exact: Ahead keeps a batch ahead of the loader over Items" in capsys.readouterr().err


def one_ahead(loader):
    batches = iter(loader)
    ahead = next(batches)
    for batch in batches:
        yield ahead
        ahead = batch


def one_behind(loader):
    last = None
    for batch in loader:
        if last is not None:
            yield last
        last = batch


def queued(loader):
    queue = collections.deque()
    for batch in endless(loader):
        queue.append(batch.float())
        if len(queue) > 1:
            yield queue.popleft()


def split(loader):
    for batch in loader:
        yield from batch.split(1)


def renewing(loader):
    batches, count = iter(loader), 0
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        count += len(batch)
        batch = batch.float()
        yield batch


@pytest.mark.parametrize("name", cases(["one_ahead", "one_behind", "queued", "split", "renewing"], ["queued"]))
def test_a_generator_function_that_keeps_batches_is_named_at_the_first_start(tmp_path, capsys, name):
    def script(enter, step):
        second = globals()[name](sharded())
        with enter() as run:
            for _ in run.steps(1):
                step(next(second))

    start(tmp_path, script)
    assert (f"{name} keeps batches of the loader over Items" in capsys.readouterr().err) == (name != "renewing")


class Nesting(IterableDataset):
    def __iter__(self):
        yield from Resumable()


UNSAVED = {
    "a stream": lambda: (stream := Resumable(), stream),
    "a stream in a generator function": lambda: (stream := Resumable(), (each for each in stream)),
    "a StatefulDataLoader": lambda: (loader := StatefulDataLoader(Resumable()), loader),
    "a StatefulDataLoader in a generator function": lambda: (
        loader := StatefulDataLoader(Resumable()),
        endless(loader),
    ),
}


@pytest.mark.parametrize("name", cases(UNSAVED, ["a stream"]))
@pytest.mark.parametrize("is_saved", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_stream_or_another_kind_of_loader_is_named_unless_it_is_in_the_state(tmp_path, capsys, name, is_saved):
    source, second = UNSAVED[name]()
    validation = StatefulDataLoader(Items(4))
    with ft.Run(tmp_path, {"notes": {}} | ({"source": source} if is_saved else {})) as run:
        batches, peeked = iter(second), iter(DataLoader(Nesting()))
        next(peeked)
        for _ in run.batches(Nesting()):
            next(batches), next(iter(validation))
    lines = [each for each in capsys.readouterr().err.splitlines() if "exact" in each]
    assert [("nothing saves the script's place in" in each, "Resumable" in each) for each in lines] == [
        (True, True)
    ] * (not is_saved)


def test_an_attribute_that_reads_a_stateful_loader_is_not_taken_for_a_second_loader():
    assert reads_loader(endless(sharded()))
    assert not reads_loader(endless(StatefulDataLoader(Items(4))))
