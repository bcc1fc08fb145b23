"""Progress: what each rank saves beside the script's state, so that it can go on from the same step, batch and draw.

The keys are stored in checkpoints. `upgrade` is the one place that knows what earlier releases stored.
"""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

from ft_worker.data.loader import SavedLoader
from ft_worker.state import tree
from ft_worker.training.second_loaders import SavedLoaders
from ft_worker.training.skips import SavedSkips


class DdpProgress(TypedDict):
    order: list[int]  # of the parameters, as their gradients came in the first backward pass
    passes: int  # backward passes that all-reduced, counted up to two
    syncs: bool  # DDP's `require_forward_param_sync`


class ReplicaProgress(TypedDict):
    equal_at: int | None  # the step of the last comparison that found no corruption
    are_alike: list[bool]  # whether the weights still count as replicas, and whether their optimizer state does


class _OptionalProgress(TypedDict, total=False):
    replicas: ReplicaProgress  # from `Session`
    started_loaders: list[str]  # from `Run`: the keys of the loaders whose persistent workers have drawn their seed
    save_seconds: float  # from `Session`: how long the checkpoint before took, for the next launch to go by
    skips: SavedSkips  # from `Loops`
    trained_on: list[str]  # from `Run`: what the latest loops that have made a step took their batches from
    groups: str  # from `Session`: the parameters of each of the optimizers' groups, if the training has changed those
    unfrozen: list[int]  # from `Session`: the weights that train, and that DDP does not all-reduce
    schedulers: tuple[list[str], list[int]]  # from `Run`: their names in the state, and the outermost ones' steps
    freezing: list[list[bytes]]  # from `Run`: the layers that the training has frozen or unfrozen
    spikes: str  # from `Session`: the history by which `--ft-on-spike` judges a step
    second_loaders: SavedLoaders | None  # from `Loops`
    lightning: dict[str, Any]
    transformers: dict[str, Any]


class Progress(_OptionalProgress):
    # From `Session`:
    step: int
    monitor: dict[str, object]  # the calculated timeouts
    buckets: list[DdpProgress] | None  # None in format 1
    identity: str
    finished_by: str | None  # the launch in which the script left its loops early, if it did
    is_final: bool  # saved as the session finished
    saved_at: float  # when the last checkpoint was begun, by `time.monotonic`
    # From `Loops`:
    position: tuple[int, int, int, int]
    rng: dict[str, Any]
    bookmark: str | None  # how the pass over the loader began
    cursor: str  # where in that pass the sampler or the loader is
    loaders: dict[str, SavedLoader]
    global_batch: tuple[int, int, int] | None
    # Only from `Run`:
    streams_at: dict[str, tuple[list[int], str]]  # the random generators at the latest epoch's start and loop's end
    data: str  # the fingerprints of datasets that were made after `Run` was entered
    unnamed: str  # the state of schedulers and scalers that the script has left out of its own


def upgrade(saved: Mapping[str, Any]) -> Progress:
    """Return progress of any format as the newest has it."""
    progress = {
        **dict.fromkeys(("identity", "cursor", "data", "unnamed"), ""),
        "buckets": None,
        "is_final": False,
        "saved_at": 0.0,
        "global_batch": None,
        "streams_at": {},
        **saved,
    }
    if "loaders" not in saved:  # format 1 knew of one loader, and kept its generator among the global ones

        def generators_in(rng: Mapping[str, object]) -> list[object]:
            return [] if rng["loader"] is None else [rng["loader"]]

        stage, epoch = saved["position"][:2]
        progress["loaders"] = {f"{stage}/0": {"generators": generators_in(saved["rng"])}} if epoch else {}
        if begin := saved["bookmark"]:
            progress["bookmark"] = tree.as_text(begin | {"generators": generators_in(begin["first_rng"])})
    return cast(Progress, progress)
