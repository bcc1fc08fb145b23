"""Every private torch name that this package uses. `tests/worker/test_torch_private.py` notices when one changes.

Every rank that imports torch loads this, so it imports no more of torch than `import torch` does.
"""

import contextlib
import functools
import inspect
import itertools
import json
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

Mark = Callable[[], None]
Marks = tuple[Mark, Mark]

# The classes in a DCP `.metadata` file, which is a pickle.
DCP_METADATA_NAMES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
# The functions that `torch.save` names for a plain tensor.
TENSOR_BUILDERS = {"torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"}
# The modules that `around_cpp_builds`, `on_cache_artifact` and `around_compiling` are given, once they are imported.
CPP_BUILDER, ARTIFACT_MANAGER = "torch._inductor.cpp_builder", "torch.compiler._cache"
FRAME_COMPILER = "torch._dynamo.convert_frame"


class Switch(Protocol):
    is_on: bool


class Shards(torch.Tensor):
    """FSDP1's ShardedTensor, which raises or warns at most questions, as a meta tensor that knows its local parts."""

    parts: list[torch.Tensor]
    offsets: list[list[int]]
    original: object


class FlatSlice(NamedTuple):
    """Where FSDP1 keeps one of the script's parameters on this rank."""

    parameter: torch.Tensor  # that an optimizer steps on: the flat one, unless the script uses the original ones
    offset: int  # in that
    elements: range  # those of the script's parameter that are here
    shape: torch.Size
    group: dist.ProcessGroup | None  # over which it is sharded
    device: torch.device  # for collectives


def with_shards(value: Any) -> Any:
    """Replace the ShardedTensors in nested dicts, in place."""
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    if isinstance(value, dict):
        value.update({key: with_shards(item) for key, item in value.items()})
    elif isinstance(value, ShardedTensor):
        local, about = value.local_shards(), value.metadata()
        shards = torch.empty(about.size, dtype=about.tensor_properties.dtype, device="meta").as_subclass(Shards)
        shards.parts, shards.offsets = [each.tensor for each in local], [each.metadata.shard_offsets for each in local]
        shards.original = value
        return shards
    return value


def fsdp1_slices(model: torch.nn.Module) -> dict[str, FlatSlice]:
    """Return them by the parameters' names in a state dict."""
    from torch.distributed.fsdp._optim_utils import _get_fqn_to_fsdp_param_info

    slices = {}
    for name, about in _get_fqn_to_fsdp_param_info(model).items():
        handle, index = about.handle, about.param_indices[name]
        flat: Any = handle.flat_param
        is_here, offset, count, first, _ = flat._shard_param_infos[index]
        slices[name] = FlatSlice(
            flat._params[index] if handle._use_orig_params else flat,
            offset if is_here and not handle._use_orig_params else 0,
            range(first, first + count) if is_here else range(0),
            flat._shapes[index],
            handle.process_group if handle.uses_sharded_strategy else None,
            handle.device,
        )
    return slices


def fsdp1_size(module: torch.nn.Module) -> int | None:
    """Return over how many ranks an FSDP1 wrapper shards and replicates. Any other module gives None."""
    if not isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())):
        return None
    replicas = getattr(module, "_inter_node_pg", None)
    return int(getattr(module, "world_size", 1) * (replicas.size() if replicas else 1))


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def unwrap(part: Any) -> Any:
    """Return the module inside DDP and `torch.compile`, whose keys carry no wrapper's prefix."""
    while isinstance(part, torch.nn.Module):
        if isinstance(part, DistributedDataParallel):
            part = part.module
        elif is_compiled_wrapper(part):
            part = part._orig_mod
        else:
            break
    return part


def is_compiled_wrapper(module: torch.nn.Module | None) -> bool:
    return module is not None and "_orig_mod" in module._modules


def uncompiled_key(key: str) -> str:
    """Return the key that an entry of a state dict would have if no layer had been given to `torch.compile`."""
    return key.replace("_orig_mod.", "")


def compiled_calls(modules: Iterable[torch.nn.Module]) -> Iterator[object]:
    """Yield what `Module.compile` has made of each module that it has been called on."""
    return filter(None, map(dict.get, map(vars, modules), itertools.repeat("_compiled_call_impl")))


def is_compiled_function(value: object) -> bool:
    marks = vars(value) if inspect.isfunction(value) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def compile_options(compiled: Any) -> dict[str, Any] | None:
    """Return the arguments of `torch.compile` that decide the bits of what it has made, if they are plain values."""
    is_module = isinstance(compiled, torch.nn.Module)
    context = compiled.dynamo_ctx if is_module else inspect.getclosurevars(compiled).nonlocals.get("self")
    backend = getattr(context, "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    about = getattr(backend, "__dict__", {})
    name, options = getattr(backend, "compiler_name", None), about.get("kwargs", {"options": about.get("config")})
    values = (options.get("options") or {}).values()
    if name not in torch.compiler.list_backends(()) or not all(
        type(each) in (bool, int, float, str) for each in values
    ):
        return None
    return {"backend": name, "dynamic": about.get("dynamic"), **options}


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def pruned_names(module: torch.nn.Module) -> list[str]:
    """Return the parameters that `torch.nn.utils.prune` masks, in the order in which they are among the module's."""
    names = {getattr(each, "_tensor_name", None) for each in module._forward_pre_hooks.values()}
    return [name for key in module._parameters.keys() if (name := key.removesuffix("_orig")) in names]  # noqa: SIM118


def comm_hooks(model: torch.nn.Module) -> list[tuple[Callable[..., object], object]]:
    """Return the communication hooks of a DDP or an FSDP1 wrapper, each with its state."""
    hook = vars(model).get("_comm_hook")
    return [(hook, vars(model).get("_comm_hook_state"))] if hook else vars(model).get("_comm_hooks", [])


def write_count(tensor: torch.Tensor) -> int:
    """Return a number that rises when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler that steps first after a resume from warning that it was called before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_live_workers(loader: Any) -> bool:
    """Say whether a DataLoader's persistent workers have been started."""
    return getattr(loader, "_iterator", None) is not None


def iterator_progress(iterator: Any) -> tuple[Any, int]:
    """Return the sampler or batch sampler of a DataLoader's iterator, and how many batches that has given."""
    return getattr(iterator, "_index_sampler", None), getattr(iterator, "_num_yielded", 0)


@contextlib.contextmanager
def watching_loaders(on_fetch: Callable[[object, object, object], None]) -> Iterator[None]:
    """Call back with an iterator, the sampler's indices and the batch, at each fetch from any DataLoader.

    The indices are None where they are not known, and both are at the fetch that ends a pass.
    """
    kind: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    next_index, next_batch = kind._next_index, kind.__next__

    def note_index(iterator: Any) -> object:
        vars(iterator).setdefault("_ft_drawn", deque(maxlen=4096)).append(drawn := next_index(iterator))
        return drawn

    def note_batch(iterator: Any) -> object:
        batch = indices = None
        try:
            batch, drawn = next_batch(iterator), vars(iterator).get("_ft_drawn", ())
            prefetched = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
            if len(drawn) > prefetched and getattr(iterator, "_in_order", True):
                indices = drawn[-1 - prefetched]
            return batch
        finally:
            on_fetch(iterator, indices, batch)

    kind._next_index, kind.__next__ = note_index, note_batch
    try:
        yield
    finally:
        kind._next_index, kind.__next__ = next_index, next_batch


def has_compiled() -> bool:
    """Say whether the script has called `torch.compile`, whose code is compiled again when a module gains a hook."""
    return any(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {}).values())


def end_workers(loader: Any) -> None:
    loader._iterator._shutdown_workers()
    loader._iterator = None


def keep_iterator(loader: Any, iterator: object) -> None:
    """Have a loader with persistent workers return this in the place of its own iterator."""
    loader._iterator = iterator


def drop_iterator(loader: Any, keeps: type | None) -> None:
    """Have the loader's next pass make a new iterator, unless it has one of the class `keeps`.

    With None, a StatefulDataLoader also forgets a state that it was given.
    """
    if not isinstance(loader, DataLoader) or (keeps and isinstance(loader._iterator, keeps)):
        return
    own: Any = loader
    if hasattr(own, "next_iter_state"):
        if keeps is None:
            own.next_iter_state = None
        elif own._initial_iter_for_state_dict:  # its `state_dict` has made an iterator for the coming pass
            if not own.num_workers:
                return
            own.next_iter_state = own._iterator.state_dict()
        own._initial_iter_for_state_dict = False
    if own._iterator is not None and own.num_workers:
        end_workers(own)
    own._iterator = None


def around_fetches(stream: object, begin_pass: Callable[[], Callable[[Callable[[], object]], object]]) -> None:
    """In a worker, call `begin_pass` before each `iter(stream)`. What that returns wraps each fetch."""
    kind: Any = torch.utils.data._DatasetKind
    plain, fetchers = kind.create_fetcher, list[Any]()

    def create_fetcher(dataset_kind: int, dataset: object, *arguments: object) -> object:
        if dataset is not stream:
            return plain(dataset_kind, dataset, *arguments)
        while fetchers:
            vars(fetchers.pop()).clear()  # which closes a pass that was broken out of
        around = begin_pass()
        fetchers.append(fetcher := plain(dataset_kind, dataset, *arguments))
        fetch = fetcher.fetch
        fetcher.fetch = lambda indices: around(lambda: fetch(indices))
        return fetcher

    kind.create_fetcher = staticmethod(create_fetcher)


def set_worker_seed(worker_info: object, seed: int) -> None:
    object.__setattr__(worker_info, "seed", seed)


def draw_worker_seed(loader: Any) -> None:
    """Make the draw that `iter(loader)` makes, with or without workers."""
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def is_stock_loader(loader: Any) -> bool:
    """Say whether it takes its indices as DataLoader does."""
    names = "__iter__", "_get_iterator", "_index_sampler"
    return all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in names)


@contextlib.contextmanager
def replace_sampler(loader: Any, make_replacement: Callable[[Any], Any]) -> Iterator[Any]:
    """Have an iterator that is made or reused in this scope take its indices from a replacement, and yield that."""
    name = "batch_sampler" if loader.batch_sampler is not None else "sampler"
    original = vars(loader)[name]
    vars(loader)[name] = replacement = make_replacement(original)
    if has_live_workers(loader):
        loader._iterator._index_sampler = replacement
    try:
        yield replacement
    finally:
        vars(loader)[name] = original


class LoaderListener(Protocol):
    """Each method gets torch's own as `original`."""

    def on_iter(self, loader: Any, original: Callable[[Any], Any]) -> Any: ...
    def on_next(self, iterator: Any, original: Callable[[Any], Any]) -> Any: ...
    def on_index(self, iterator: Any, original: Callable[[Any], Any]) -> Any: ...


@contextlib.contextmanager
def listening_to_loaders(listener: LoaderListener) -> Iterator[None]:
    """In this scope, the listener begins each DataLoader's passes, and gives their batches and indices."""
    iterator, pid = torch.utils.data.dataloader._BaseDataLoaderIter, os.getpid()

    def replacement(original: Any, method: Any) -> Any:
        return functools.wraps(original)(lambda self: method(self, original) if os.getpid() == pid else original(self))

    with contextlib.ExitStack() as undo:
        methods = {"__iter__": listener.on_iter, "__next__": listener.on_next, "_next_index": listener.on_index}
        for name, method in methods.items():
            kind = DataLoader if name == "__iter__" else iterator
            undo.callback(setattr, kind, name, original := getattr(kind, name))
            setattr(kind, name, replacement(original, method))
        yield


LOADER_ITERATORS = (
    torch.utils.data.dataloader._SingleProcessDataLoaderIter,
    torch.utils.data.dataloader._MultiProcessingDataLoaderIter,
)


def is_loader_iterator(value: object) -> bool:
    """Of torch's own DataLoader, and not of a subclass that brings its own."""
    return type(value) in LOADER_ITERATORS


def dataset_of(iterator: Any) -> object:
    return iterator._dataset


def loader_parts(loader: Any) -> dict[str, Any]:
    """Return the script's objects in a DataLoader."""
    parts = {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn", "generator")}
    return parts | {"sampler": getattr(loader._index_sampler, "original", loader._index_sampler)}


def indices_drawn(iterator: Any) -> int:
    return int(getattr(iterator, "_send_idx", iterator._num_yielded))


def pass_over_workers(iterator: Any, count: int) -> None:
    """Have the next indices go to the worker that would get them after `count` more batches."""
    for _ in range(count % (iterator._num_workers or 1)):
        next(iterator._worker_queue_idx_cycle)


def indices_of(iterator: Any) -> Iterator[object]:
    """Return the indices that a DataLoader's iterator has yet to draw."""
    indices: Iterator[object] = iterator._sampler_iter
    return indices


def put_back_indices(iterator: Any, indices: list[object]) -> None:
    iterator._sampler_iter = itertools.chain(indices, iterator._sampler_iter)


def makes_stock_iterator(loader: Any) -> bool:
    return loader.__class__._get_iterator is DataLoader._get_iterator  # Accelerate's gives that of the one inside


def is_set_up(loader: Any) -> bool:
    return "_DataLoader__initialized" in vars(loader)


def copy_of_loader(loader: Any) -> Any:
    """Return a plain loader with the same parts. It keeps no persistent workers alive, and is not `is_set_up`."""
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None)
    vars(twin).pop("_DataLoader__initialized", None)
    return twin


def loader_of(iterator: Any, candidates: Iterable[Any]) -> Any:
    """Return the loader that has made the iterator, or one like it if that is gone."""
    sampler = getattr(iterator._index_sampler, "original", iterator._index_sampler)
    for each in filter(is_set_up, candidates):
        if each.dataset is iterator._dataset and each._index_sampler is sampler:
            return each
    loader = DataLoader(iterator._dataset, batch_size=None)
    names = "num_workers", "collate_fn", "drop_last", "pin_memory", "timeout", "prefetch_factor", "worker_init_fn"
    vars(loader).update({name: getattr(iterator, f"_{name}", None) for name in names})
    vars(loader)["batch_sampler" if iterator._auto_collation else "sampler"] = sampler
    loader.generator = getattr(getattr(sampler, "sampler", sampler), "generator", None)
    return loader


def begin_anew(iterator: Any, loader: Any) -> Any:
    """Make an iterator that the script holds into a new one."""
    if iterator._num_workers:
        iterator._shutdown_workers()
    iterator.__init__(loader)
    return iterator


def hand_over(iterator: Any, make_batches: Callable[[], Iterator[object]]) -> None:
    """End the iterator's workers, and have it give other batches from now on."""
    if iterator._num_workers:
        iterator._shutdown_workers()
    iterator._next_data = make_batches().__next__


def is_held_by_script(iterator: Callable[[], object], loader: Any) -> bool:
    """A loader with persistent workers keeps its iterator, so that outlives a loop that has been left."""
    is_kept = getattr(loader, "_iterator", None) is iterator()
    return iterator() is not None and (not is_kept or sys.getrefcount(iterator()) > 2)


def load_batch(loader: Any, indices: object) -> object:
    """Load it in this process."""
    arguments = loader._dataset_kind, loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
    return torch.utils.data._DatasetKind.create_fetcher(*arguments).fetch(indices)


def worker_parts() -> dict[str, Any]:
    """In a loader's worker, return its copies of the script's objects."""
    variables = _worker_variables()
    return {"dataset": variables["dataset"], "collate_fn": variables["collate_fn"], "init": variables["init_fn"]}


def around_next_fetch(around: Callable[[Callable[[], object]], object]) -> None:
    """In a loader's worker, have `around` give the next batch. It gets the means to load that."""
    if (fetcher := _worker_variables().get("fetcher")) is not None:  # or `worker_init_fn` has raised

        def fetch(indices: object) -> object:
            del fetcher.fetch
            return around(lambda: fetcher.fetch(indices))

        fetcher.fetch = fetch


def _worker_variables() -> Any:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(each for each in frames if each.f_code.co_name == "_worker_loop").f_locals


def local_shards(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the parts of a tensor that this rank holds."""
    if isinstance(tensor, Shards):
        return tensor.parts
    return [getattr(tensor, "_local_tensor", tensor)]


def shard_offsets(tensor: Any) -> list[list[int]]:
    if isinstance(tensor, Shards):
        return tensor.offsets
    return [list(each.offsets) for each in tensor.__create_chunk_list__()]


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its target. From a GPU, the copies are only queued."""
    with torch.no_grad():
        torch._foreach_copy_(targets, sources, non_blocking=True)


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Call back before any seed or state that the script sets. `manual_seed_all` would come after such a state."""
    torch.cuda._lazy_call(callback)


def save_as_pickle(value: object, file: Any) -> None:
    """Save in torch's older format, which `torch.load` reads too. A number takes a tenth of a zip file's bytes."""
    torch.save(value, file, _use_new_zipfile_serialization=False)


def dcp_place(file: str, offset: int, length: int) -> object:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def ddp_reduced_count(model: DistributedDataParallel) -> int:
    """Return the number of parameters whose gradients it all-reduces: those that were not frozen as it was made."""
    return int(model._get_ddp_logging_data()["num_parameter_tensors"])


def ddp_parameters(model: DistributedDataParallel) -> list[torch.Tensor]:
    """Return the parameters that it has not been told to ignore."""
    return list(model._module_parameters)


def _backends() -> list[tuple[Any, Any]]:
    """Return each process group with each of its backends. Another thread may be making or ending groups."""
    found = []
    for group in list(dist.distributed_c10d._world.pg_map) if dist.is_available() else ():
        with contextlib.suppress(RuntimeError, AttributeError):
            found += [(group, group._get_backend(device)) for device in group._device_types]
    return found


def nccl_error() -> str | None:
    """Return the name of the error that NCCL's watchdog has found in any group, some time before it acts on that."""
    found = set()
    for _, backend in _backends():
        with contextlib.suppress(RuntimeError, AttributeError):  # a backend that keeps no error
            found.add(backend.get_error().name)
    return next((each for each in ("COMM_ERROR", "TIMEOUT", "REMOTE_ERROR") if each in found), None)


def has_nccl_watchdog() -> bool:
    blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return blocking.lower() not in ("1", "y", "yes", "t", "true")


def longest_group_timeout() -> float:
    """Return seconds, or 0 if there is no group."""
    found = [0.0]
    for _, backend in _backends():
        with contextlib.suppress(RuntimeError, AttributeError, TypeError):  # a backend that does not show its options
            found.append(backend.options._timeout.total_seconds())
    return max(found)


def has_captured_cuda_graph() -> bool:
    has_stream = getattr(torch.cuda.graph, "default_capture_stream", None) is not None
    return has_stream or "torch._inductor.cudagraph_trees" in sys.modules


def group_size() -> int:
    """Return the size of the default group, or 0. It may be called while another thread makes or ends the group."""
    group = dist.distributed_c10d._world.default_pg if dist.is_available() else None
    return group.size() if group else 0


def collectives_begun() -> int:
    """Count the default group's collectives that this rank has called. Any thread may ask."""
    return _count_of(torch.distributed.group.WORLD)


def flight_records(with_entries: bool) -> dict[str, dict[str, Any]]:
    """Return each backend's flight recorder. "begun" is added: how many collectives each of its groups has counted."""
    begun: dict[str, dict[str, int]] = {"gloo": {}}
    for group, backend in _backends():
        begun.setdefault(backend.name(), {})[group.group_name] = _count_of(backend)
    return {name: json.loads(_flight_record(name, with_entries)) | {"begun": counts} for name, counts in begun.items()}


def _flight_record(backend: str, with_entries: bool) -> Any:
    native: Any = torch._C
    c10d = native._distributed_c10d
    options = {"includeCollectives": with_entries, "onlyActive": False}
    if backend == "gloo":
        return c10d._dump_fr_trace_json(**options)
    if "nccl" in backend and not has_nccl_watchdog():
        return "{}"  # with no watchdog nothing is counted as finished, and every rank would seem to wait
    if backend == "nccl":
        # Reading entries queries their CUDA events, and a thread that has set no device would make a context on GPU 0.
        if with_entries and torch.cuda.is_initialized():
            torch.cuda.set_device(next(filter(native._cuda_hasPrimaryContext, range(torch.cuda.device_count())), -1))
        return c10d._dump_nccl_trace_json(**options)
    try:
        return c10d._dump_fr_trace_json(backend=backend, **options)
    except TypeError:  # nccl2 and all other backends have a recorder only from torch 2.15
        return "{}"


def _count_of(group_or_backend: Any) -> int:
    try:
        return int(group_or_backend._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # a backend that keeps no count
        return 0


def on_default_group(callback: Callable[[int, str], None]) -> None:
    """Whenever this process has joined a default group, call back with its rank, and a name that all members share."""
    original = dist.distributed_c10d._update_default_pg

    @functools.wraps(original)
    def update(group: Any) -> None:
        original(group)
        if isinstance(group, dist.ProcessGroup):
            _, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
            while isinstance(store, dist.PrefixStore):
                store = store.underlying_store
            place = getattr(store, "port", getattr(store, "path", "")) if group.size() > 1 else os.getpid()
            callback(group.rank(), f"{group.size()} at {place}")

    dist.distributed_c10d._update_default_pg = update  # type: ignore[assignment]


def share_agent_store_if(is_agents: Callable[[int], bool]) -> None:
    """Have rank 0 host the store at any other port. Under an elastic launcher, torch waits there for one for ever."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    original, uses_agents = rendezvous._create_c10d_store, rendezvous._torchelastic_use_agent_store
    if hasattr(rendezvous, "_agent_store_serves"):  # newer releases go by MASTER_PORT, which the script may have set
        rendezvous._agent_store_serves = lambda _hostname, port: uses_agents() and is_agents(port)
        return

    @functools.wraps(original)
    def create(hostname: str, port: int, *arguments: Any, **options: Any) -> Any:
        rendezvous._torchelastic_use_agent_store = lambda: uses_agents() and is_agents(port)
        try:
            return original(hostname, port, *arguments, **options)
        finally:
            rendezvous._torchelastic_use_agent_store = uses_agents

    rendezvous._create_c10d_store = create


def prefix_default_store(prefix: Callable[[], str]) -> None:
    """Have each new default process group keep its keys under `prefix()`, unless that is empty."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    original = rendezvous._create_c10d_store

    @functools.wraps(original)
    def create(*arguments: Any, **options: Any) -> Any:
        store = original(*arguments, **options)
        return dist.PrefixStore(prefix(), store) if prefix() else store

    rendezvous._create_c10d_store = create


def wrap_spawned_functions(wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
    """Have a child of `mp.spawn` run its function through `wrap`."""
    spawn: Any = sys.modules["torch.multiprocessing.spawn"]
    original = spawn._wrap
    spawn._wrap = functools.wraps(original)(lambda function, *arguments: original(wrap(function), *arguments))


def state_tables(module: torch.nn.Module) -> list[Any]:
    """Return the dicts that decide what a stock module, without its children, puts in its `state_dict`."""
    return [
        module._parameters,
        module._buffers,
        module._modules,
        module._state_dict_hooks,
        module._state_dict_pre_hooks,
    ]


def has_stock_state(module: torch.nn.Module) -> bool:
    names = "state_dict", "_save_to_state_dict", "get_extra_state"
    is_stock = all(getattr(getattr(module, name), "__func__", None) is getattr(torch.nn.Module, name) for name in names)
    return is_stock and not (module._state_dict_hooks or module._state_dict_pre_hooks)


@contextlib.contextmanager
def saving_with(module: torch.nn.Module, save: Callable[[dict[str, torch.Tensor], str, bool], None]) -> Iterator[None]:
    """In this scope, `save` adds the module's own entries to a state dict. It gets that, the prefix and `keep_vars`."""
    vars(module)["_save_to_state_dict"] = save
    try:
        yield
    finally:
        del vars(module)["_save_to_state_dict"]


def has_stock_loading(model: torch.nn.Module) -> bool:
    """Say whether its `load_state_dict` runs only torch's own code."""
    code: list[object] = [model.load_state_dict]
    for each in model.modules():
        code += each._load_from_state_dict, each.set_extra_state
        code += *each._load_state_dict_pre_hooks.values(), *each._load_state_dict_post_hooks.values()
    return all(str(getattr(getattr(each, "hook", each), "__module__", "")).startswith("torch.") for each in code)


def non_persistent_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def optimizer_hook_names(optimizer: object) -> list[str]:
    """Return the attributes in which torch keeps its hooks."""
    return [each for each in vars(optimizer) if each.startswith("_optimizer_") and each.endswith("_hooks")]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether its `step` calls them. That is set up by `Optimizer.__init__`, which a subclass may skip."""
    return "_zero_grad_profile_name" in vars(optimizer)


def has_state_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks)


def on_batch(callback: Callable[[object], None]) -> None:
    """Call back with each batch that any DataLoader hands out."""
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    original = iterator.__next__

    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        callback(batch := original(self))
        return batch

    iterator.__next__ = next_batch  # type: ignore[method-assign]


def around_ddps_waits(switch: Switch, marks_for: Callable[[dist.ProcessGroup, torch.device], Marks | None]) -> None:
    """Call two functions, chosen by group and device, before and after each time that a DDP waits for other ranks."""
    ddp: Any = DistributedDataParallel
    original_init, original_sync = ddp._lazy_init, ddp._sync_buffers
    enqueue, is_compiling = torch.autograd.Variable._execution_engine.queue_callback, torch.compiler.is_compiling

    def marks_of(model: Any) -> Marks | None:
        return marks_for(model.process_group, model.device)

    def init(model: Any) -> None:
        original_init(model)
        trained = [each for each in model._module_parameters if each.requires_grad]
        if not trained or model.process_group.size() < 2 or model._use_python_reducer or not (marks := marks_of(model)):
            return
        begin, end = marks

        # DDP waits in a callback that it queues with its last gradient. Ours come just before and just after it.
        def before_ddps() -> None:
            begin()
            enqueue(end)

        def on_gradient(_: object) -> None:
            if not is_compiling() and switch.is_on:
                enqueue(before_ddps)

        # The hook goes on the autograd node, which lives as long as DDP. The script could find one on the parameter.
        with torch.enable_grad():
            torch.autograd.graph.get_gradient_edge(trained[0]).node.register_prehook(on_gradient)

    def sync(model: Any) -> None:
        if is_compiling() or not switch.is_on or not (marks := marks_of(model)):
            original_sync(model)
            return
        begin, end = marks
        begin()
        original_sync(model)
        end()

    ddp._lazy_init, ddp._sync_buffers = _as_replacement(init, original_init), _as_replacement(sync, original_sync)


def around_waits_for_work(switch: Switch, begin: Mark, end: Mark) -> None:
    """Call `begin` before and `end` after each `Work.wait`, in which Python's blocking collectives end."""
    original = dist.Work.wait

    def wait(self: Any, *arguments: Any, **options: Any) -> Any:  # by these names pybind11 knows a call to `super`
        if torch.compiler.is_compiling() or not switch.is_on:
            return original(self, *arguments, **options)
        begin()
        result = original(self, *arguments, **options)
        end()
        return result

    dist.Work.wait = _as_replacement(wait, original)  # type: ignore[method-assign]


def after_backward(callback: Callable[[object], None]) -> contextlib.AbstractContextManager[None]:
    """Call back with each root of a backward pass that is given no gradient. Passes inside another do not count."""
    original, notify, is_inside = torch.autograd.backward, _uncompiled(callback), False

    def backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **options: Any) -> None:
        nonlocal is_inside
        if torch.compiler.is_compiling() or is_inside:
            original(tensors, grad_tensors, *arguments, **options)
            return
        is_inside = True
        try:
            original(tensors, grad_tensors, *arguments, **options)
        finally:
            is_inside = False
        if grad_tensors is None:
            for each in tensors if isinstance(tensors, list | tuple) else [tensors]:
                notify(each)

    return _replaced(torch.autograd, "backward", backward)


def around_scaler_step(before: Callable[[torch.Tensor], None], after: Mark) -> contextlib.AbstractContextManager[None]:
    """Call `before` with the scale, and then `after`, each time that a `GradScaler` steps or declines to."""
    original, before, after = torch.amp.GradScaler.step, _uncompiled(before), _uncompiled(after)

    def step(self: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_enabled() or self._scale is None:
            return original(self, *arguments, **options)
        before(self._scale)
        result = original(self, *arguments, **options)
        after()
        return result

    return _replaced(torch.amp.GradScaler, "step", step)


def around_cpp_builds(module: Any, around: Callable[[Callable[[str, str], None], str, str], None]) -> None:
    """Have Inductor run each compiler through `around`, which gets the means to run one, the command and its folder."""
    original = module.run_compile_cmd
    module.run_compile_cmd = functools.wraps(original)(lambda cmd_line, cwd: around(original, cmd_line, cwd))


class CacheArtifact(NamedTuple):
    kind: str
    key: str
    serialized: bytes  # for `torch.compiler.load_cache_artifacts`


def on_cache_artifact(module: Any, callback: Callable[[CacheArtifact], None]) -> None:
    """Call back with each artifact that torch makes, or finds in its cache.

    `save_cache_artifacts` would do, but of what two calls have collected torch loads only the second's. The script's
    own call must therefore be the first, and each artifact goes through a manager of its own.
    """
    manager = module.CacheArtifactManager
    original = manager.record_artifact.__func__

    @functools.wraps(original)
    def record_artifact(cls: Any, artifact_type: str, key: str, content: Any) -> None:
        original(cls, artifact_type, key, content)
        own: Any = type("Manager", (manager,), {})
        with own.with_fresh_cache():
            original(own, artifact_type, key, content)
            if saved := own.serialize():
                callback(CacheArtifact(artifact_type, key, saved[0]))

    manager.record_artifact = classmethod(record_artifact)


class CompiledFrame:
    """A call that dynamo compiles."""

    def __init__(self, code: CodeType, arguments: dict[str, object], closure: object) -> None:
        self.code, self.arguments, self._closure = code, arguments, closure

    @property
    def profile(self) -> object:
        """What dynamo has learnt of the sizes of its arguments. It can be pickled and compared."""
        return sys.modules["torch._dynamo.pgo"].get_code_state().get(self._id())

    @profile.setter
    def profile(self, profile: object) -> None:
        if profile is not None:
            sys.modules["torch._dynamo.pgo"].get_code_state()[self._id()] = profile

    def _id(self) -> object:
        kind = sys.modules["torch._dynamo.pgo"].CodeId
        return kind.make(self.code, self._closure) if hasattr(kind, "closure_hash") else kind.make(self.code)


def around_compiling(module: Any, around: Callable[[CompiledFrame], contextlib.AbstractContextManager[None]]) -> None:
    """Unlike `on_compile_start`, this tells which frame it is, and outlasts `torch.compiler.reset`."""
    original = module._compile

    @functools.wraps(original)
    def compile_frame(code: CodeType, *arguments: Any, skip: int = 0, **options: Any) -> Any:
        _, local_values, _, closure = arguments[:4]
        with around(CompiledFrame(code, local_values, closure)):
            return original(code, *arguments, skip=skip + 1, **options)  # the frames that its logs leave out

    module._compile = compile_frame


def _as_replacement(function: Any, original: Any) -> Any:
    """The compiler leaves torch's own code alone, and must do the same with what replaces it."""
    return functools.wraps(original)(_uncompiled(function))


def _uncompiled(function: Any, *, with_callees: bool = True) -> Any:
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))
    return function


@contextlib.contextmanager
def _replaced(owner: Any, name: str, function: Any) -> Iterator[None]:
    """The compiler treats the original, which `function` calls, as it would have."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(_uncompiled(function, with_callees=False)))
    try:
        yield
    finally:
        setattr(owner, name, original)
