"""All that snapshots and the rescue need to know of a device. On CUDA the CPU runs ahead of the work it has queued."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from ft_worker import torch_private

_FOR_ALL_DEVICES = 1


class Device:
    """The CPU, on which work is done when its call returns."""

    runs_ahead = False

    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    def record_event(self) -> Callable[[], bool]:
        """Return a function that says whether the work that is queued from now on may have begun."""
        return lambda: True

    def is_healthy(self) -> bool:
        """False once a communicator has failed: its abort lets queued steps run on unfinished gradients."""
        return True

    def side_stream(self) -> contextlib.AbstractContextManager[None]:
        """Run work that does not wait for what is queued, and is finished when the block ends."""
        return contextlib.nullcontext()

    def copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """Copy to host memory, on the side stream."""
        torch_private.copy_all(targets, sources)

    def pin(self, address: int, size: int) -> Callable[[], object]:
        """Make host memory quick to copy to, and return what undoes that."""
        return lambda: None


class Cuda(Device):
    runs_ahead = True

    def __init__(self, *devices: torch.device) -> None:
        self._device, self._streams = devices[0], [torch.cuda.Stream(each) for each in devices]

    def synchronize(self) -> None:
        for each in self._streams:
            torch.cuda.synchronize(each.device)

    def record_event(self) -> Callable[[], bool]:
        events = [torch.cuda.current_stream(each.device).record_event() for each in self._streams]
        return lambda: any(each.query() for each in events)

    def is_healthy(self) -> bool:
        return torch_private.nccl_error() is None

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._device), contextlib.ExitStack() as scopes:
            for each in self._streams:
                scopes.enter_context(torch.cuda.stream(each))
            yield
        for each in self._streams:
            each.synchronize()

    def copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        with self.side_stream():
            torch_private.copy_all(targets, sources)

    def pin(self, address: int, size: int) -> Callable[[], object]:
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            if int(runtime.cudaHostRegister(address, size, _FOR_ALL_DEVICES)) == 0:
                return lambda: runtime.cudaHostUnregister(address)
            with contextlib.suppress(RuntimeError):  # CUDA would report the refusal at the script's next kernel
                torch.zeros(1, device=self._device).add_(1)
        return lambda: None


def device_of(used: Iterable[torch.device]) -> Device:
    devices = [each for each in used if each.type == "cuda"]
    return Cuda(*devices) if devices else Device()
