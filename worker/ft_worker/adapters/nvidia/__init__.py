"""Makes `nvidia_resiliency_ext.fault_tolerance` give our client, whether or not NVIDIA's package is installed.

The package and a few of its modules are replaced by stand-ins. A stand-in has our names, and runs the module that it
hides only when it is asked for another. So the rest of their package still finds what it imports from there, and a
script that only wants the client loads none of their code.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import FrameType, ModuleType
from typing import Any

_TOP = "nvidia_resiliency_ext"
_PACKAGE = f"{_TOP}.fault_tolerance"
_CLIENT = ("RankMonitorClient", "RankMonitorClientError")
_REQUEST = ("WorkloadAction", "WorkloadControlRequest")
_DATA = ("HeartbeatTimeouts", "SectionTimeouts", "RankInfo")
_OURS = {
    _PACKAGE: (*_CLIENT, *_REQUEST, "FaultToleranceConfig"),
    f"{_PACKAGE}.config": ("FaultToleranceConfig",),
    f"{_PACKAGE}.data": (*_DATA, *_REQUEST),
    f"{_PACKAGE}.rank_monitor_client": (*_CLIENT, *_DATA, "WorkloadControlRequest"),
}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _TOP and name not in _OURS:
            return None
        others = [each for each in sys.meta_path[sys.meta_path.index(cls) + 1 :] if hasattr(each, "find_spec")]
        theirs = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if name == _TOP and (theirs or not _is_client_wanted(sys._getframe(1))):
            return theirs
        spec = ModuleSpec(name, _StandIn(theirs), is_package=name in (_TOP, _PACKAGE))  # type: ignore[arg-type]
        if theirs is not None:
            spec.submodule_search_locations = theirs.submodule_search_locations
        return spec


def _is_client_wanted(frame: FrameType | None) -> bool:
    """Megatron-LM, for one, imports the bare package to learn whether it is installed, and must not be told that it is.

    Python finds a package before it says which module it wants from it. Only the importing code has that.
    """
    while frame is not None:
        code = frame.f_code
        is_machinery = "importlib" in code.co_filename
        names = [frame.f_locals.get("name")] if is_machinery else code.co_names
        if any(f"{name}.".startswith(f"{_PACKAGE}.") for name in names) or {_TOP, "fault_tolerance"} <= set(names):
            return True
        if code.co_name == "<module>":
            return False
        frame = frame.f_back
    return False


class _StandIn:
    def __init__(self, hidden: ModuleSpec | None) -> None:
        self._hidden = hidden
        self._loaded: ModuleType | None = None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._name, ours = module.__name__, import_module(f"{__name__}.client")
        if self._name == _TOP:
            vars(module)["__version__"] = "0.0.0"  # so that no check of the release lets code use the missing parts
            return
        names = vars(import_module("ft_worker.monitor.client")) | vars(ours)
        vars(module).update({name: names[name] for name in _OURS[self._name]})
        vars(module).update(__getattr__=self._theirs, __file__=ours.__file__)

    def _theirs(self, name: str) -> Any:
        missing = f"module {self._name!r} has no attribute {name!r}"
        # `from package import module` asks for an attribute first, and tools ask every module for special ones.
        is_submodule = self._name == _PACKAGE and name.islower()
        if name.startswith("__") or (is_submodule and not find_spec(f"{_PACKAGE}.{name}")):
            raise AttributeError(missing)
        if is_submodule:
            return import_module(f"{_PACKAGE}.{name}")
        if self._hidden is None or self._hidden.loader is None:
            raise AttributeError(f"{missing} under ft_launcher, unless nvidia-resiliency-ext is installed")
        if self._loaded is None:
            self._loaded = module_from_spec(self._hidden)
            try:
                self._hidden.loader.exec_module(self._loaded)
            except BaseException:
                self._loaded = None
                raise
        return getattr(self._loaded, name)
