"""`RankMonitorClient`, against NVIDIA's."""

import argparse
import dataclasses
import importlib
import inspect
import json
import signal

import pytest

import ft_worker as ft
from ft_worker.adapters.nvidia import client as under_their_name
from ft_worker.monitor import heartbeat
from ft_worker.monitor.config import FaultToleranceConfig


@pytest.fixture
def nvrx():
    return importlib.import_module("nvidia_resiliency_ext.fault_tolerance")


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(heartbeat, "monotonic", lambda: now[0])
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def advance(seconds):
        now[0] += seconds

    return advance


@pytest.fixture
def client():
    client = ft.RankMonitorClient()
    yield client
    client.shutdown_workload_monitoring()


@pytest.mark.nvrx
@pytest.mark.slow
def test_it_has_nvidias_methods_with_their_arguments(nvrx):
    for name, theirs in inspect.getmembers(nvrx.RankMonitorClient, inspect.isfunction):
        if not name.startswith("_"):
            expected = [(each.name, each.default) for each in inspect.signature(theirs).parameters.values()]
            ours = inspect.signature(getattr(ft.RankMonitorClient, name)).parameters.values()
            assert [(each.name, each.default) for each in ours][: len(expected)] == expected


@pytest.mark.nvrx
@pytest.mark.slow
def test_it_has_nvidias_attributes(client, nvrx):
    assert [name for name in vars(nvrx.RankMonitorClient()) if name[0] != "_" and not hasattr(client, name)] == []


def test_the_spellings_and_the_state_of_release_0_2(clock, client):
    client.load_state_dict({"current_timeouts": {"initial": 30.0, "subsequent": 20.0, "were_calculated": True}})
    client.init_workload_monitoring()
    assert client.timeouts.are_valid
    assert client.loaded_timeouts.subsequent == 20
    for _ in range(2):
        assert not client.timeouts_calc.can_get_timeouts()
        clock(2)
        client.send_heartbeat()
    assert client.timeouts_calc.can_get_timeouts()
    assert client.calculate_and_set_timeouts()
    assert (client.timeouts.initial, client.timeouts.subsequent, client.rank_info.rank) == (20, 15, 0)


@pytest.mark.nvrx
@pytest.mark.slow
def test_our_config_and_nvidias_read_each_others_files_and_the_same_arguments(tmp_path, nvrx):
    if not hasattr(nvrx.FaultToleranceConfig, "to_yaml_file"):
        pytest.skip("release 0.7.1 has dropped the YAML file")
    path = tmp_path / "ft.yaml"
    given = {"rank_heartbeat_timeout": None, "rank_termination_signal": "sigterm", "log_level": "dbg", "other": 1}
    arguments = argparse.Namespace(ft_cfg_path=path, ft_safety_factor=2.0, ft_rank_section_timeouts="a:1, b:none")
    for writer in (nvrx.FaultToleranceConfig, FaultToleranceConfig):
        writer.from_kwargs(**given).to_yaml_file(path)
        theirs, ours = nvrx.FaultToleranceConfig.from_args(arguments), FaultToleranceConfig.from_args(arguments)
        assert dataclasses.asdict(theirs).items() <= dataclasses.asdict(ours).items()
        assert (ours.rank_termination_signal, ours.rank_section_timeouts) == (signal.SIGTERM, {"a": 1, "b": None})
    path.write_text("jobs:\n- fault_tolerance: {rank_heartbeat_timeout: 5m, other: 1}")
    assert FaultToleranceConfig.from_yaml_file(path).rank_heartbeat_timeout == 300
    with pytest.raises(ValueError, match="other"):
        FaultToleranceConfig.from_yaml_file(path, ignore_not_recognized=False)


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


@pytest.mark.nvrx
@pytest.mark.slow
def test_calculated_timeouts_survive_json_and_load_in_nvidias_client_too(clock, client, nvrx):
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
    assert theirs.loaded_hb_timeouts == nvrx.data.HeartbeatTimeouts(15, 15, True)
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


@pytest.mark.parametrize("release", [(0, 4), (0, 5), None])
def test_under_nvidias_name_a_section_out_of_order_raises_only_where_their_client_would(monkeypatch, caplog, release):
    monkeypatch.setattr(under_their_name, "_RELEASE", release)
    client = under_their_name.RankMonitorClient()
    with pytest.raises(ft.RankMonitorClientError, match="not initialized"):
        client.start_section("other")
    client.cfg.rank_section_timeouts = {"step": 5}
    client.init_workload_monitoring()
    for action in (client.end_section, client.start_section, client.start_section, client.end_section):
        action("other")
    assert (client.heartbeat_writer.open_sections, caplog.messages) == ({}, [])
    if release == (0, 4):
        with pytest.raises(ft.RankMonitorClientError, match="'step' is not open"):
            client.end_section("step")
    else:
        client.end_section("step")
        assert caplog.messages == ["section 'step' is not open, so the call is skipped."]
    client.shutdown_workload_monitoring()
