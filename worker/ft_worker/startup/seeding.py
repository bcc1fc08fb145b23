"""Seeds the global random generators before the script runs, from the attempt's seed and this process's name.

A name tells a process from all others of its attempt, and comes again in a restart. A rank's is its number. A process
that comes from a rank is named by what it runs, and by how many have run that before it. One that starts during
training has no name and is left unseeded, or each restart would repeat the draws of the first steps.
"""

import contextlib
import functools
import os
import random
import sys
from _thread import get_ident
from collections import Counter
from collections.abc import Callable
from types import ModuleType

from ft_worker import active_session
from ft_worker.protocol import client, env_vars
from ft_worker.startup.import_callbacks import when_imported
from ft_worker.startup.source_hooks import BOOT

_name: str | None = None
_started = Counter[str]()  # children, by their function
_starting: dict[int, str | None] = {}  # the name of the child that a thread is starting


def install() -> None:
    """Seed a new interpreter. A child of `multiprocessing` gets its name from its parent."""
    program, name = _program(), None
    if not program.startswith("from multiprocessing."):
        ranks = ",".join(os.environ.get(key, "") for key in ("RANK", "LOCAL_RANK"))
        with contextlib.suppress(OSError):  # with no launcher in reach, the generators stay unseeded
            reply, _ = client.request({"kind": "name_process", "program": f"{os.path.basename(program)[:200]} {ranks}"})
            name = reply["name"]
    begin(name)


def begin(name: str | None) -> None:
    _seed_as(name and f"{env_vars.seed()}/{name}")
    os.register_at_fork(after_in_child=_after_fork)
    when_imported("multiprocessing.process", _name_children)
    when_imported("multiprocessing.spawn", _pass_names_on)


def save() -> Callable[[], None]:
    """Return what makes a fork draw, and name its children, as this process is about to."""
    name, started, state = _name, _started.copy(), random.getstate()

    def restore() -> None:
        _set_name(name)
        _started.update(started)
        random.setstate(state)

    return restore


def _program() -> str:
    """Return the script, the module or the code that Python was told to run."""
    program = sys.orig_argv[-len(sys.argv)] if getattr(sys, "argv", None) else ""
    return sys.argv[1] if program == BOOT else program


def _seed_as(name: str | None) -> None:
    _set_name(name)
    when_imported("numpy.random", _seed_numpy)
    when_imported("torch", _seed_torch)


def _after_fork() -> None:
    """Reseed what Python would have seeded at random: `random`, and libraries imported later. A fork keeps the rest."""
    _set_name(_starting.get(get_ident()))
    _starting.clear()


def _set_name(name: str | None) -> None:
    global _name
    _name = name
    _started.clear()
    if _name:
        random.seed(_name)


def _bits(generator: str, count: int) -> int:
    return random.Random(f"{_name}/{generator}").getrandbits(count)


def _seed_numpy(numpy_random: ModuleType) -> None:
    if _name:
        numpy_random.seed([_bits(f"numpy {word}", 32) for word in range(2)])


def _seed_torch(torch: ModuleType) -> None:
    def seed_devices() -> None:
        for index, generator in enumerate(torch.cuda.default_generators if _name else ()):
            generator.manual_seed(_bits(f"cuda {index}", 53))

    if _name:
        torch.default_generator.manual_seed(_bits("torch", 53))
        if torch.backends.cuda.is_built():
            from ft_worker import torch_private

            torch_private.when_cuda_starts(seed_devices)


def _name_children(process: ModuleType) -> None:
    plain = process.BaseProcess.start

    @functools.wraps(plain)
    def start(self: object) -> None:
        if _name and active_session.session is None:
            function = getattr(getattr(self, "_target", None), "__qualname__", type(self).__qualname__)
            _started[function] += 1
            _starting[get_ident()] = f"{_name}/{function} {_started[function]}"
        try:
            plain(self)
        finally:
            _starting.pop(get_ident(), None)

    process.BaseProcess.start = start


def _pass_names_on(spawn: ModuleType) -> None:
    """`prepare` runs in the child before the top of the script does."""
    plain_data, plain_prepare = spawn.get_preparation_data, spawn.prepare

    def get_preparation_data(name: str) -> dict[str, object]:
        return {**plain_data(name), __name__: _starting.get(get_ident())}

    def prepare(data: dict[str, str | None]) -> None:
        _seed_as(data.get(__name__))
        plain_prepare(data)

    vars(spawn).update(get_preparation_data=get_preparation_data, prepare=prepare)
