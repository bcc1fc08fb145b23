"""The probe calls CUDA only on the rank's own GPU, since a call on another makes a context there. CUDA is faked."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from ft_worker import torch_private
from ft_worker.probe.waits import WaitTimer

OWN = 5


@pytest.fixture
def cuda(monkeypatch):
    """Return the fake's state: `used` has each device that was current during a call."""
    state = SimpleNamespace(current=0, used=set())

    @contextlib.contextmanager
    def device(each):
        before, state.current = state.current, each.index
        yield
        state.current = before

    def call(result):
        return lambda *_, **__: state.used.add(state.current) or result

    event = SimpleNamespace(record=call(None), query=call(True), elapsed_time=call(250.0))
    fakes = {"device": device, "Event": lambda **_: event, "is_current_stream_capturing": call(False)}
    fakes |= {"is_initialized": lambda: True, "device_count": lambda: 8}
    for name, fake in (fakes | {"set_device": lambda each: setattr(state, "current", each)}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda each: each == OWN, raising=False)
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", call("{}"), raising=False)
    return state


def test_a_wait_is_timed_on_the_models_device(cuda, monkeypatch):
    monkeypatch.setattr(torch_private, "on_default_group", lambda _: None)
    timer = WaitTimer(is_for_nccl=True)
    for mark in timer._marks_for(None, torch.device("cuda", OWN)):
        mark()
    assert (timer.take(), cuda.used) == (0.25, {OWN})


def test_nccls_entries_are_read_on_a_device_that_has_a_context(cuda, monkeypatch):
    backends = [(SimpleNamespace(group_name="0"), SimpleNamespace(name=lambda: "nccl"))]
    monkeypatch.setattr(torch_private, "_backends", lambda: backends)
    assert (torch_private.flight_records(with_entries=True)["nccl"], cuda.used) == ({"begun": {"0": 0}}, {OWN})
