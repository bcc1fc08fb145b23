"""Streams as training scripts make them. `READS` counts the rows that this process has passed through `count`."""

import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import IterableDataset

READS = [0]
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def count(_row):
    READS[0] += 1
    return {}


def rows(size=96, shards=4, first=0):
    return datasets.Dataset.from_dict({"id": range(first, first + size)}).to_iterable_dataset(shards)


def in_files(folder, kind, size=96, files=2, rows_in_table=7):
    paths = [folder / f"{number}.{kind}" for number in range(files)]
    for number, path in enumerate(paths):
        ids = range(number * size // files, (number + 1) * size // files)
        if kind == "parquet":
            pyarrow.parquet.write_table(pa.table({"id": ids}), path, row_group_size=rows_in_table)
        else:
            path.write_text("".join(json.dumps({"id": each}) + "\n" for each in ids))
    options = {"chunksize": 11 * rows_in_table} if kind == "json" else {}
    options |= {"data_files": list(map(str, paths)), "cache_dir": str(folder / "cache")}
    return datasets.load_dataset(kind, split="train", streaming=True, **options)


def doubled(batch):
    return {"id": [each + half for each in map(int, batch["id"]) for half in (0, 1000)][1:]}


def generated(parts):
    yield from ({"id": 20 * part + each} for part in parts for each in range(20))


class Packed(IterableDataset):
    """Packs the rows of some Hugging Face streams, one after the other. What is left over goes into the next pass."""

    def __init__(self, *sources, loops=False):
        self.sources, self.loops, self.pending, self.current = sources, loops, [], 0

    def __iter__(self):
        while True:
            while self.current < len(self.sources):
                yield from self.full_rows()
                for row in self.sources[self.current]:
                    self.pending += [int(row["id"])] * (1 + int(row["id"]) % 8)
                    yield from self.full_rows()
                self.current += 1
            self.current = 0
            if not self.loops:
                return

    def full_rows(self):
        while len(self.pending) >= 5:
            row, self.pending = self.pending[:5], self.pending[5:]
            yield {"id": torch.tensor(row)}

    def set_epoch(self, epoch):
        # Persistent workers share the epoch, and would race with this as they loop in the batches that they prefetch.
        for each in () if self.loops else self.sources:
            each.set_epoch(epoch)

    def state_dict(self):
        return [each.state_dict() for each in self.sources], list(self.pending), self.current

    def load_state_dict(self, state):
        for source, each in zip(self.sources, state[0], strict=True):
            source.load_state_dict(each)
        self.pending, self.current = list(state[1]), state[2]


def interleaved(**options):
    return datasets.interleave_datasets([rows(40).shuffle(1, buffer_size=6), rows(28, first=500)], **options)


PIPELINES = {
    "shuffle": lambda _: rows().shuffle(1, buffer_size=16),
    "shuffle as tensors": lambda _: rows().shuffle(1, buffer_size=16).with_format("torch"),
    "shards by node": lambda _: split_dataset_by_node(rows(192), 1, 2).shuffle(1, buffer_size=9).with_format("torch"),
    "rows by node": lambda _: split_dataset_by_node(rows(288).shuffle(1, buffer_size=16), 1, 3).with_format("torch"),
    "map before shuffle": lambda _: rows().map(doubled, batched=True, batch_size=5).shuffle(1, buffer_size=16),
    "map after shuffle": lambda _: rows().shuffle(1, buffer_size=16).map(doubled, batched=True, batch_size=5),
    "filter": lambda _: (
        rows().filter(lambda row: row["id"] % 3).shuffle(1, buffer_size=8).filter(lambda row: row["id"] % 5)
    ),
    "indices": lambda _: (
        rows().shuffle(1, buffer_size=8).map(lambda row, at: {"id": row["id"] + 1000 * at}, with_indices=True)
    ),
    "random map": lambda _: rows().shuffle(1, buffer_size=8).map(lambda row: {"id": row["id"] + random.random()}),
    "two shuffles": lambda _: rows().shuffle(1, buffer_size=20).shuffle(2, buffer_size=6).with_format("numpy"),
    "generator": lambda _: datasets.IterableDataset.from_generator(generated, gen_kwargs={"parts": [0, 1, 2]}).shuffle(
        1, buffer_size=8
    ),
    "interleave": lambda _: interleaved(stopping_strategy="all_exhausted"),
    "interleave at random": lambda _: interleaved(probabilities=[0.3, 0.7], seed=3).shuffle(1, buffer_size=8),
    "concatenate": lambda _: datasets.concatenate_datasets([rows(40), rows(40, first=500)]).shuffle(1, buffer_size=8),
    "repeat and skip and take": lambda _: rows(40).shuffle(1, buffer_size=8).repeat(3).skip(5).take(100),
    "parquet": lambda folder: in_files(folder, "parquet").shuffle(1, buffer_size=16).with_format("torch"),
    "json lines": lambda folder: in_files(folder, "json").shuffle(1, buffer_size=16),
    "json lines in order": lambda folder: in_files(folder, "json").with_format("torch"),
    "packed": lambda _: Packed(rows(50).shuffle(1, buffer_size=8), rows(30, first=500)),
    "packed and looping": lambda _: Packed(rows(24).shuffle(1, buffer_size=8), loops=True),
}
