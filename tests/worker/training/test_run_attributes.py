"""`Run` saves what training changes in a module beside its `state_dict`, and names what it cannot."""

import itertools
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import ft_worker as ft
from ft_worker import torch_private
from ft_worker.checkpoint.reader import open_checkpoint
from ft_worker.protocol import client

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def unnoticed(monkeypatch):
    monkeypatch.setattr(client, "_noticed", set())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.wrapper, self.scale = textwrap.TextWrapper(width=1), 1.0

    def forward(self, x):
        return self.body(x)[0] * self.wrapper.width * self.scale


def train(folder, until=4, before=lambda net: None, in_step=lambda net, step: None):
    torch.manual_seed(0)
    net = Net()
    model = before(net) or net
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    with ft.Run(folder, {"model": model, "optimizer": optimizer}) as run:
        for step in run.steps(until):
            in_step(net, step)
            optimizer.zero_grad()
            model(torch.randn(3, 2)).square().sum().backward()
            optimizer.step()
    return net


def weights(net):
    return [each.tolist() for each in net.state_dict().values()]


def test_a_librarys_object_comes_back_and_an_unchanged_setting_is_the_scripts(tmp_path):
    def widen(net, _):
        net.wrapper.width += 1

    train(tmp_path / "parts", 2, in_step=widen)
    net = train(tmp_path / "parts", before=lambda net: setattr(net.wrapper, "tabsize", 3), in_step=widen)
    assert (net.wrapper.width, net.wrapper.tabsize) == (5, 3)
    assert sorted(ft.load_checkpoint(tmp_path / "parts")) == ["model", "optimizer"]
    assert weights(net) == weights(train(tmp_path / "whole", in_step=widen))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change", [lambda layer: layer, nn.utils.spectral_norm, nn.utils.weight_norm, torch.jit.script]
)
@pytest.mark.long
def test_an_ordinary_model_gets_no_further_part_and_no_warning(tmp_path, capsys, change):
    for until in 2, 4:
        train(tmp_path, until, before=lambda net: net.body.__setitem__(0, change(net.body[0])))
    assert "ft_attributes" not in open_checkpoint(tmp_path, None).read_rank_file(0)["state"]
    assert "exact" not in capsys.readouterr().err


def test_what_cannot_be_saved_is_named_at_the_first_start_and_at_the_resume(tmp_path, capsys):
    def count(net, _):
        net.counter = itertools.count()

    train(tmp_path, 2, in_step=count)
    assert "Net.counter holds a count, which cannot be saved" in capsys.readouterr().err
    train(tmp_path, in_step=count)
    assert "may not be exact: Net.counter holds a count, which could not be saved" in capsys.readouterr().err


@pytest.mark.long
def test_a_hook_that_is_registered_in_a_step_is_named(tmp_path, capsys):
    def wrap(net):
        wrappers.append(DistributedDataParallel(net))
        return wrappers[0]

    wrappers = []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(tmp_path, 2, wrap, lambda _, step: step == 1 and wrappers[0].register_comm_hook(None, fp16_compress_hook))
    finally:
        dist.destroy_process_group()
    assert "a communication hook has been registered during the training" in capsys.readouterr().err


def compile_body(net):
    net.body = torch.compile(net.body, backend="eager")


@pytest.mark.long
@pytest.mark.parametrize("first, second", [(compile_body, lambda net: None), (lambda net: None, compile_body)])
def test_state_loads_whether_or_not_a_layer_is_compiled(tmp_path, first, second):
    train(tmp_path / "parts", 2, before=first)
    assert weights(train(tmp_path / "parts", before=second)) == weights(train(tmp_path / "whole"))


@pytest.mark.long
def test_a_layer_that_a_step_has_compiled_is_compiled_again_unless_the_program_has_changed(
    tmp_path, capsys, monkeypatch
):
    def compile_once(net, step):
        if step == 0:
            net.body[0].compile(backend="aot_eager", dynamic=True)
            compile_body(net)

    for until in 1, 2, 3:
        net = train(tmp_path, until, in_step=compile_once)
        (call,) = torch_private.compiled_calls(net.modules())
        assert torch_private.compile_options(call) == {"backend": "aot_eager", "dynamic": True}
        assert torch_private.compile_options(net.body) == {"backend": "eager", "dynamic": None}
    assert "exact" not in capsys.readouterr().err
    assert "body.0.weight" in ft.load_checkpoint(tmp_path)["model"]
    monkeypatch.setattr("sys.argv", ["train.py", "--no-compile"])
    assert type(train(tmp_path).body) is nn.Sequential
    assert "model.body had been compiled, and the script has not compiled it again" in capsys.readouterr().err


@pytest.mark.long
def test_inductors_options_are_kept():
    options = torch_private.compile_options(torch.compile(nn.ReLU(), mode="reduce-overhead"))
    assert options == {"backend": "inductor", "dynamic": None, "options": {"triton.cudagraphs": True}}
    assert torch_private.compile_options(torch.compile(nn.ReLU(), **options)) == options
    assert torch_private.compile_options(torch.compile(nn.ReLU(), backend=lambda graph, _: graph)) is None
