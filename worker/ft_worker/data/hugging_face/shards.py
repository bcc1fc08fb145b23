"""Lets a Hugging Face stream begin in the middle of a shard, without reading the tables before that.

This works for parquet files, JSON lines and `to_iterable_dataset`. Other shards are read from their start as before.
"""

import copy
import functools
import io
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from ft_worker.data.hugging_face import PREFIX

_KEY = f"{PREFIX}table"  # how many tables and rows of the shard come before the table that is being read
_Tables = Iterator[tuple[object, Any]]


def patch(module: Any) -> None:
    kind = module.ArrowExamplesIterable
    plain_init = kind._init_state_dict

    def init_state(source: Any) -> object:
        (state := plain_init(source))[_KEY] = None
        return state

    kind._init_state_dict = init_state
    kind.__iter__, kind._iter_arrow = _seeking(kind.__iter__), _seeking(kind._iter_arrow)


def _seeking(plain: Callable[[Any], Iterator[object]]) -> Callable[[Any], Iterator[object]]:
    def iterate(source: Any) -> Iterator[object]:
        if source._state_dict:
            source = copy.copy(source)
            source.generate_tables_fn = functools.partial(_tables, source.generate_tables_fn, source._state_dict)
        yield from plain(source)

    return iterate


def _tables(generate: Any, state: dict[str, Any], /, **shard: Any) -> _Tables:
    tables, rows = (state["shard_example_idx"] and state.get(_KEY)) or (0, 0)
    seek = _SEEKS.get((getattr(generate, "__qualname__", ""), *sorted(shard))) if rows else None
    if rest := seek and seek(generate, shard, tables, rows):
        yield None, range(rows)  # of a table that it passes over, Hugging Face asks only the length
    else:
        tables, rows, rest = 0, 0, generate(**shard)
    for key, table in rest:
        state[_KEY] = tables, rows
        yield key, table
        tables, rows = tables + 1, rows + len(table)


def _in_dataset(generate: Any, shard: dict[str, Any], _tables: int, rows: int) -> _Tables | None:
    (dataset,) = shard["shards"]
    rest: _Tables = generate(**shard | {"shards": [dataset.select(range(rows, len(dataset)), new_fingerprint="rest")]})
    return rest


def _in_parquet(generate: Any, shard: dict[str, Any], _tables: int, rows: int) -> _Tables | None:
    import pyarrow.parquet

    builder, (path,), (groups,) = copy.copy(generate.__self__), shard["files"], shard["row_groups_list"]
    if builder.config.filters is not None:  # the file does not say how many rows of a group pass
        return None
    with generate.__globals__.get("open", open)(path, "rb") as file:  # Hugging Face's own, which also opens URLs
        metadata = pyarrow.parquet.read_metadata(file)
    groups = list(range(metadata.num_row_groups) if groups is None else groups)
    sizes = [metadata.row_group(each).num_rows for each in groups]
    builder.config = copy.copy(builder.config)
    builder.config.batch_size = builder.config.batch_size or sizes[0]  # by default, that of the first group it reads
    while rows >= sizes[0]:
        rows, groups = rows - sizes.pop(0), groups[1:]
    tables = generate.__func__(builder, files=[path], row_groups_list=[tuple(groups)])
    return itertools.islice(tables, rows // builder.config.batch_size, None)


def _in_json_lines(generate: Any, shard: dict[str, Any], tables: int, _rows: int) -> _Tables | None:
    """Each table is made of a fixed number of bytes, and the rest of the line in which those end."""
    function, builder = generate.__func__, generate.__self__
    if sum(1 for files in shard["files_iterables"] for _ in files) != 1:
        return None

    def open_after_tables(*arguments: object, **options: object) -> object:
        file = function.__globals__.get("open", open)(*arguments, **options)
        for _ in range(tables):
            if file.seekable():
                file.seek(builder.config.chunksize, io.SEEK_CUR)
            else:
                file.read(builder.config.chunksize)
            file.readline()
        return file

    names = function.__globals__ | {"open": open_after_tables}
    seeking = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    rest: _Tables = seeking(builder, **shard)
    return rest


# By the function that reads a shard and the names of its arguments, which differ in releases that read in another way.
_SEEKS = {
    ("Dataset._generate_tables_from_shards", "batch_size", "shards"): _in_dataset,
    ("Parquet._generate_tables", "files", "row_groups_list"): _in_parquet,
    ("Json._generate_tables", "base_files", "files_iterables", "original_files"): _in_json_lines,
}
