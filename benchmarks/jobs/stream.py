"""Reads a shuffled Hugging Face stream under `Run`, and prints as JSON how long resumes at two of its samples take."""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import torch
from torch.utils.data import DataLoader

import ft_worker as ft

BATCH, SHARDS, COMPARED = 100, 4, 200  # the last are batches after a resume

parser = argparse.ArgumentParser()
parser.add_argument("source", choices=["dataset", "parquet", "json"])
parser.add_argument("--buffer", type=int)
parser.add_argument("--format")
parser.add_argument("--samples", type=int, nargs=2)
parser.add_argument("--rounds", type=int)
given = parser.parse_args()


def write(folder):
    """Return a function that makes the stream."""
    size = given.samples[-1] + 2 * COMPARED * BATCH + 2 * given.buffer
    table = pa.table({"id": range(size), "text": [f"this is the text of row {each}" for each in range(size)]})
    rows, files = datasets.Dataset(table), [str(folder / f"{each}.{given.source}") for each in range(SHARDS)]
    if given.source == "dataset":
        return lambda: rows.to_iterable_dataset(SHARDS)
    for number, file in enumerate(files):
        shard = rows.shard(SHARDS, number)
        shard.to_json(file) if given.source == "json" else pyarrow.parquet.write_table(shard.data.table, file, 10_000)
    return lambda: datasets.load_dataset(given.source, data_files=files, split="train", streaming=True)


def steps(folder, stream):
    """Yield the run and each batch's ids. The first is the time at which the run is entered."""
    loader = DataLoader(stream.shuffle(seed=1, buffer_size=given.buffer).with_format(given.format), BATCH)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    yield time.perf_counter()
    with ft.Run(folder, {"optimizer": optimizer}, save_every=None) as run:
        for batch in run.batches(loader):
            optimizer.step()
            yield run, batch["id"].tolist()


with tempfile.TemporaryDirectory() as temporary:
    root, ids, found = Path(temporary), [], []
    make_stream = write(root)
    for run, batch in itertools.islice(
        steps(root / "run", make_stream()), 1, 1 + given.samples[-1] // BATCH + COMPARED
    ):
        ids.append(batch)
        if len(ids) * BATCH in given.samples:
            saved = run.save(wait=True)
            shutil.copytree(saved, root / str(len(ids) * BATCH) / saved.name)
    for number, sample in itertools.product(range(given.rounds), given.samples):
        resumed = steps(shutil.copytree(root / str(sample), root / f"{sample}-{number}"), make_stream())
        began, after = next(resumed), [next(resumed)[1]]
        seconds = time.perf_counter() - began
        after += [batch for _, batch in itertools.islice(resumed, COMPARED - 1)]
        resumed.close()
        found.append([seconds, after == ids[sample // BATCH :][:COMPARED]])
    print(json.dumps(found))
