"""The private torch names that the two packages use still mean what they did."""

import ast
import inspect
import subprocess
import sys

import pytest
import torch
from torch.distributed.elastic.timer import FileTimerServer
from torch.numa import binding
from torch.utils.data import DataLoader

from ft_supervisor import torch_private as supervisors
from ft_worker import torch_private as workers
from support.harness import ROOT


@pytest.mark.slow
def test_the_lazy_modules_are_all_that_a_first_step_imports():
    program = f"""
import io, sys, torch, {", ".join(supervisors.LAZY_MODULES)}
before = set(sys.modules)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.ones(1)).backward()
torch.optim.AdamW(model.parameters()).step()
torch.save(model.state_dict(), io.BytesIO())
print(len(set(sys.modules) - before))
"""
    assert int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) < 20


@pytest.mark.long
def test_the_settings_that_the_compilers_imports_read_are_all_known():
    program = f"""
import torch._dynamo
from torch.utils._config_module import ConfigModule
read, plain = set(), ConfigModule.__getattr__
ConfigModule.__getattr__ = lambda module, name: read.add(name.rpartition(".")[2]) or plain(module, name)
import {", ".join(supervisors.COMPILER_MODULES)}
print(*(name for name in read if not name.startswith("__")))
"""
    read = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, text=True).stdout.split()
    assert read and set(read) <= set(supervisors.READ_BY_COMPILER_MODULES)


def test_the_supervisors_names():
    assert supervisors.device_count("cpu") >= 1
    assert {"_raw_device_count_nvml", "_raw_device_uuid_nvml"} <= set(
        inspect.getclosurevars(torch.cuda._device_count_nvml).globals
    )
    assert list(inspect.signature(binding._get_logical_cpus_to_bind_to).parameters) in (
        ["gpu_index", "numa_options"],
        ["device_index", "numa_options"],
    )
    assert list(inspect.signature(FileTimerServer._reap_worker).parameters) == ["self", "worker_pid", "signal"]


@pytest.mark.slow
def test_unwrap_finds_the_module_inside_torch_compile():
    inner = torch.nn.Linear(1, 1)
    assert workers.unwrap(torch.compile(inner, backend="eager")) is inner


def test_write_count_rises_with_a_change_in_place():
    tensor = torch.zeros(1)
    assert workers.write_count(tensor) < workers.write_count(tensor.add_(1))


def test_persistent_workers_are_seen():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert not workers.has_live_workers(loader)
    list(loader)
    assert workers.has_live_workers(loader)


@pytest.mark.parametrize("module", workers.DCP_METADATA_NAMES)
def test_the_classes_of_dcps_metadata_exist(module):
    found = vars(__import__(module, fromlist=["*"]))
    assert workers.DCP_METADATA_NAMES[module] <= set(found)


@pytest.mark.slow
def test_no_other_module_names_a_private_part_of_torch():
    for path in (*ROOT.glob("supervisor/**/*.py"), *ROOT.glob("worker/**/*.py")):
        nodes = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute | ast.ImportFrom)
        ]
        names = [ast.unparse(node).removeprefix("from ").replace(" import ", ".") for node in nodes]
        private = [
            name
            for name in names
            if name.startswith(("torch.", "dist.", "dcp.")) and "._" in name.partition("(")[0].replace(".__", "")
        ]
        assert private == [] or path.name == "torch_private.py", path
