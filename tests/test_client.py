"""`RankMonitorClient`, against NVIDIA's."""

import inspect
import json

import pytest
from nvidia_resiliency_ext import fault_tolerance as nvrx
from nvidia_resiliency_ext.fault_tolerance import data as nvrx_data

import ft_worker as ft
from ft_worker.monitor import pulse


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(pulse, "monotonic", lambda: now[0])
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def advance(seconds):
        now[0] += seconds

    return advance


@pytest.fixture
def client():
    client = ft.RankMonitorClient()
    yield client
    client.shutdown_workload_monitoring()


def test_it_has_nvidias_methods_with_their_arguments():
    for name, theirs in inspect.getmembers(nvrx.RankMonitorClient, inspect.isfunction):
        if not name.startswith("_"):
            expected = [(each.name, each.default) for each in inspect.signature(theirs).parameters.values()]
            ours = inspect.signature(getattr(ft.RankMonitorClient, name)).parameters.values()
            assert [(each.name, each.default) for each in ours][: len(expected)] == expected


def test_a_timeout_is_the_longest_gap_times_the_factor_averaged_with_the_last(clock, client):
    client.init_workload_monitoring()
    assert client.calculate_and_set_hb_timeouts(skip_if_not_ready=True) is False
    for gap in (10, 1, 2, 1):
        clock(gap)
        client.send_heartbeat()
    assert client.calculate_and_set_hb_timeouts() is True
    assert (client.hb_timeouts.initial, client.hb_timeouts.subsequent) == (50, 10)
    clock(4)
    client.send_heartbeat()
    client.calculate_and_set_hb_timeouts()
    assert client.hb_timeouts.subsequent == 15


def test_calculated_timeouts_survive_json_and_load_in_nvidias_client_too(clock, client):
    client.init_workload_monitoring()
    for _ in range(2):
        clock(1)
        client.start_section("step")
        clock(2)
        client.end_all_sections()
        client.send_heartbeat()
    client.calculate_and_set_hb_timeouts()
    client.calculate_and_set_section_timeouts(["step"])
    state = json.loads(json.dumps(client.state_dict()))
    later, theirs = ft.RankMonitorClient(), nvrx.RankMonitorClient()
    later.load_state_dict(state)
    assert (later.section_timeouts.section, later.section_timeouts.out_of_section) == ({"step": 10}, 5)
    assert later.state_dict() == state
    theirs.load_state_dict(state)
    assert theirs.loaded_hb_timeouts == nvrx_data.HeartbeatTimeouts(15, 15, True)
    assert theirs.loaded_section_timeouts.section == {"step": 10}


def test_use_out_of_order_gets_a_clear_error(client):
    with pytest.raises(ft.RankMonitorClientError, match="not initialized"):
        client.send_heartbeat()
    client.init_workload_monitoring()
    client.start_section("a")
    for misuse, cause in {
        client.init_workload_monitoring: "already initialized",
        lambda: client.start_section("a"): "already open",
        lambda: client.end_section("b"): "not open",
        client.calculate_and_set_hb_timeouts: "fewer than two heartbeats",
        lambda: client.load_state_dict({"current_timeouts": {"heartbeat": {"initial": -1}}}): "not a timeout",
    }.items():
        with pytest.raises(ft.RankMonitorClientError, match=cause):
            misuse()
