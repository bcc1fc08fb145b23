"""Puts saved state, from disk or from memory, back into the script's objects, whatever number of ranks saved it."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import torch

from ft_worker.errors import CheckpointError
from ft_worker.state import tree
from ft_worker.state.placement import is_plain
from ft_worker.state.saved import Offsets, SavedTensor, Values
from ft_worker.state.state import ATTRIBUTES, State
from ft_worker.state.targets import Targets

OwnPiece = tuple[str, Offsets, torch.Tensor]  # a rank's shard, with its key
Check = Callable[[dict[str, Any]], None]  # of a rank's progress


class _RankFileOfFormat1(TypedDict):
    state: str  # the outline, as JSON
    progress: str  # the outline of what is saved beside the state, such as the step and the loops' position
    tensors: Mapping[str, Values]  # those that are the rank's own


class RankFile(_RankFileOfFormat1, total=False):
    """The content of a rank's file in a checkpoint."""

    pieces: Sequence[tuple[str, Offsets, Values]]  # each `OwnPiece`
    own_weights: list[str]  # the keys of weights in which it differs from rank 0
    lineage: str


class Source(Protocol):
    """A checkpoint, or a snapshot."""

    world_size: int

    def read_rank_file(self, rank: int) -> RankFile:
        """Its opaque tensors are the caller's. All others are only to be copied from."""

    def pieces_of(self, key: str) -> Mapping[Offsets, Values]:
        """Return those of a tensor that is in no rank's file."""

    def close(self) -> None:
        """Give back what reading has opened. It can still be read again."""


def own_file(source: Source, rank: int) -> RankFile:
    """A rank that the saving job did not have starts from the last one's."""
    return source.read_rank_file(min(rank, source.world_size - 1))


def restore(
    source: Source,
    rank: int,
    size: int,
    state: State,
    check: Check | None = None,
    own: RankFile | None = None,
    only: Collection[str] | None = None,
) -> dict[str, Any]:
    """Return this rank's progress. `own` is its file, if that has been read already.

    `check` may raise CheckpointError, before anything is loaded. After any later error the state may be half loaded.
    With `only`, the other parts stay as they are, and the source need not have them.
    """
    own = own or own_file(source, rank)
    progress = progress_in(own)
    if check is not None:
        check(progress)
    outlines = tree.items_in(json.loads(own["state"]))
    if only is None:
        state.check(outlines)
    elif missing := sorted({*only} - (outlines.keys() & state.parts.keys())):
        raise CheckpointError(
            f"it holds the state {sorted(outlines.keys() - {ATTRIBUTES})}, and {missing} is asked for"
        )
    outlines |= dict.fromkeys(state.left_out)
    outlines.setdefault(ATTRIBUTES, None)
    names = [name for name in state.parts if name in outlines and (only is None or state.is_among(name, only))]
    specs = {name: tree.specs_in(outlines[name]) for name in names}
    if source.world_size != size:
        own = own | {"pieces": []}
    if source.world_size not in (1, size):
        owners = {spec["key"]: state.parts[name].owner for name, some in specs.items() for spec in some}
        for key in (each for each in source.read_rank_file(1)["tensors"] if f"/{ATTRIBUTES}." not in f"/{each}"):
            if isinstance(owners[key], torch.optim.Optimizer) if key in owners else only is None:
                raise CheckpointError(
                    f"its {key!r} is one rank's part of a whole, so it needs the {source.world_size} ranks that saved "
                    f"it, and this job has {size}"
                )
    targets = Targets(state, source.world_size == size)
    for name, some in specs.items():
        for spec in some:
            targets.check(name, spec)
    saved = saved_tensors(source, own, [spec for some in specs.values() for spec in some])
    unread = {name: tree.join(outlines[name], lambda spec: saved[spec["key"]]) for name in specs}
    with contextlib.closing(source):
        state.restore(unread, lambda name: targets.state_dicts(name, outlines[name], saved))
    return progress


def progress_in(own: RankFile) -> dict[str, Any]:
    progress: dict[str, Any] = tree.join(json.loads(own["progress"]))
    return progress


def saved_tensors(source: Source, own: RankFile, specs: list[tree.TensorSpec]) -> dict[str, SavedTensor]:
    """Return them by key, as the rank of `own` has saved them. Its own pieces go before any other rank's."""
    own_pieces: dict[str, dict[Offsets, Values]] = {}
    for key, offsets, piece in own.get("pieces", ()):
        own_pieces.setdefault(key, {})[tuple(offsets)] = piece

    def pieces_of(key: str) -> Mapping[Offsets, Values]:
        if (whole := own["tensors"].get(key)) is not None:
            return {(0,) * len(whole.shape): whole}
        return {**source.pieces_of(key), **own_pieces.get(key, {})}

    opaque = {
        key: each for key, each in own["tensors"].items() if isinstance(each, torch.Tensor) and not is_plain(each)
    }
    return {
        spec["key"]: SavedTensor(spec, functools.partial(pieces_of, spec["key"]), opaque.get(spec["key"]))
        for spec in specs
    }
