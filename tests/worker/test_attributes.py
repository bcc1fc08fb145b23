"""Plain attributes come back as they were, or the resume is refused."""

import collections
import copy
import datetime
import enum
import itertools
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ft_worker.adapters.extra_state import StateFilter
from ft_worker.attributes import kinds
from ft_worker.attributes.changes import model_state_members
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.errors import CheckpointError
from ft_worker.state import tree

Pair = collections.namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "WARM HOT")


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop, self.loss = nn.Linear(2, 2), nn.Dropout(0.1), nn.MSELoss()
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.best, self._private, self.outputs, self.meter = 9.0, 0, [], Meter()
        self.queue, self.counts, self.many = torch.zeros(3), np.zeros(5000), [0] * 5000
        self.settings = SimpleNamespace(token="hf_FAKE", weight=1.0, compare=lambda: None)
        self.constant, self.noise, self.spare = torch.ones(7), np.random.default_rng(1), 1
        self.warm, self.current = [0.1], [1.0]


def tracked():
    net, causes = Net(), []
    attributes = AttributeTracker(model_state_members(net), causes.append)
    attributes.add_model("net", net)
    return net, attributes, causes


def resumed(attributes, before_resume_point=lambda net: None):
    text = tree.as_text(attributes.state_dict())
    net, attributes, _ = tracked()
    attributes.load_state_dict(tree.from_text(text))
    before_resume_point(net)
    attributes.track_hook_results(is_of_epoch=False)
    attributes.load_state_dict(tree.from_text(text))
    attributes.check_restored(is_in_epoch=True)
    return net


def test_what_training_has_changed_comes_back_and_nothing_else_is_saved():
    net, attributes, causes = tracked()
    assert set(attributes.state_dict()["tables"]["net"][0]) == {"noise"}
    net.best, net._private, net.drop.p, net.layer.calls, net.settings.weight = 1.0, 2, 0.5, 3, 0.25
    net.outputs.append({"loss": net.layer(torch.ones(2)).sum()})
    net.queue.data += 1
    net.seen += 4
    net.counts[4321] = net.many[4321] = net.meter.count = 5
    net.noise.random()
    net.late = [Meter(), Pair(1, 2), Phase.HOT, datetime.timedelta(1), torch.tanh, net.layer, net.outputs, range(2)]
    net.table = collections.defaultdict(list, a=[1])
    del net.spare

    text, new = tree.as_text(attributes.state_dict()), resumed(attributes)
    assert (causes, "hf_FAKE" in text, "constant" in text) == ([], False, False)
    assert (new.best, new._private, new.drop.p, new.layer.calls) == (1.0, 2, 0.5, 3)
    assert (new.settings.weight, new.settings.token, new.settings.compare()) == (0.25, "hf_FAKE", None)
    assert new.outputs == [{"loss": net.outputs[0]["loss"]}]
    assert (new.queue.tolist(), new.seen.item(), new.noise.random()) == ([1] * 3, 4, net.noise.random())
    assert new.counts[4321] == new.many[4321] == new.meter.count == 5
    assert (type(new.late[0]), new.late[1:5], new.late[7]) == (Meter, net.late[1:5], range(2))
    assert new.late[5] is new.layer and new.late[6] is new.outputs
    assert (new.table["a"], new.table["b"], hasattr(new, "spare")) == ([1], [], False)


@pytest.mark.parametrize("normal", [1.0, 2.0])
def test_what_hooks_do_before_the_resume_point_is_undone_and_a_borrowed_list_is_left_alone(normal):
    def before_resume_point(net):
        net.current, net.best = net.warm, 0.0
        net.outputs.append(1)

    net, attributes, _ = tracked()
    net.current[0] = normal
    new = resumed(attributes, before_resume_point)
    assert (new.warm, new.current, new.best, new.outputs) == ([0.1], [normal], 9.0, [])


def test_an_object_that_a_hook_makes_again_gets_its_state_and_one_that_it_does_not_is_missed():
    def begin(net):
        net.average, net.scale, net.file = [nn.Linear(1, 1)], lambda: 2, sys.stderr

    net, attributes, causes = tracked()
    begin(net)
    attributes.track_hook_results(is_of_epoch=False)
    new = resumed(attributes, begin)
    assert (new.average[0].weight, new.scale(), causes) == (net.average[0].weight, 2, [])
    with pytest.raises(CheckpointError, match=r"Net\.average held an object that the script has not made again"):
        resumed(attributes)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("scale", lambda: 2, "Net.scale holds a function"),
        ("steps", itertools.count(), "Net.steps holds a count"),
        ("loss", nn.L1Loss(), "net.loss has become a L1Loss"),
    ],
)
def test_what_cannot_be_saved_is_named_once_and_refuses_the_resume(key, value, cause, monkeypatch):
    net, attributes, causes = tracked()
    net.best = 1.0
    setattr(net, key, value)
    with pytest.raises(CheckpointError, match=f"{cause}, which could not be saved"):
        resumed(attributes)
    monkeypatch.setenv("FT_RESUME_ANYWAY", "1")
    assert (resumed(attributes).best, causes) == (1.0, [cause])


def count_anew(net):
    net.counts = collections.defaultdict(lambda: 0.5, seen=2.0)


def test_a_copy_of_a_layer_and_a_dict_with_a_lambda_for_its_factory_are_made_again():
    net, attributes, causes = tracked()
    net.outputs.append(copy.deepcopy(net.layer).eval())
    count_anew(net)
    new = resumed(attributes)
    assert (new.outputs[0].weight.tolist(), new.outputs[0].training) == (net.layer.weight.tolist(), False)
    assert (new.counts["seen"], new.counts["unseen"], causes) == (2.0, 0.5, [])


def test_a_librarys_object_in_a_state_dict_refuses_the_resume_only_once_it_has_changed():
    _, attributes, causes = tracked()
    state_filter, state = StateFilter(attributes), {"wrapper": textwrap.TextWrapper()}
    assert state_filter.restore(state.copy, state_filter.capture(state.copy, "Printer"), "Printer") == state
    state["wrapper"] = textwrap.TextWrapper()
    assert state_filter.restore(state.copy, state_filter.capture(state.copy, "Printer"), "Printer") == state
    state["wrapper"].width += 1
    with pytest.raises(CheckpointError, match="'wrapper' in the state of Printer holds a TextWrapper, which could not"):
        state_filter.restore(state.copy, state_filter.capture(state.copy, "Printer"), "Printer")
    assert len(causes) == 1


def test_an_object_whose_state_dict_cannot_be_saved_is_named_once_it_has_changed():
    class Schedule:
        steps = 0

        def state_dict(self):
            return {"steps": self.steps, "shape": lambda step: step}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    net, causes = Net(), []
    net.schedule = Schedule()
    attributes = AttributeTracker(model_state_members(net), causes.append)
    attributes.add_model("net", net)
    assert not attributes.state_dict()["lost"]

    net.schedule.steps += 1

    assert [attributes.state_dict()["lost"]] == causes == ["Net.schedule holds a Schedule"]


def test_an_iterator_is_a_problem_from_the_start():
    (net := Net()).batches = itertools.cycle([1, 2])
    (attributes := AttributeTracker([], print)).add_model("net", net)
    assert attributes.problem() == "Net.batches is an iterator"


def test_a_long_history_keeps_its_shared_entries_and_leaves_out_secrets(monkeypatch):
    monkeypatch.setattr(kinds, "_given_texts", lambda: {"hf_FAKE": "--login"})
    net, attributes, _ = tracked()
    net.outputs += [{"step": step, "loss": torch.tensor(step / 7), "pair": (step, ["a"])} for step in range(3000)]
    net.outputs[1100]["meter"], net.outputs[1600]["queue"] = net.meter, net.queue
    net.outputs[2100]["token"] = "hf_FAKE"
    net.best, net.worst, net.warm = net.outputs[7], net.outputs[700], net.outputs[2999]["pair"][1]
    net.by_step = {step: [step / 7] for step in range(700)}
    net.current = net.by_step[600]
    text = tree.as_text(attributes.state_dict())
    assert 0 < text.count('"frozen"') < 1500  # most tuples are in runs
    assert "hf_FAKE" not in text
    back = resumed(attributes)
    assert back.best is back.outputs[7] and back.worst is back.outputs[700] and back.current is back.by_step[600]
    assert back.warm is back.outputs[2999]["pair"][1]
    assert back.outputs[1100].pop("meter") is back.meter and back.outputs[1600].pop("queue") is back.queue
    del net.outputs[1100]["meter"], net.outputs[1600]["queue"], net.outputs[2100]["token"], back.outputs[2100]["token"]
    assert (back.outputs, back.by_step) == (net.outputs, net.by_step)
