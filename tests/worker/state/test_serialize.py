"""What is cached to make a snapshot cheap gives the same state as the real calls, whatever the script changes."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from ft_worker.state import rng, tree
from ft_worker.state.serialize import cached_state_dict, deserialize, serialize
from ft_worker.state.state import State


def as_text(value):
    data, tensors = serialize(value)
    return tree.as_text(deserialize(data, tensors.__getitem__))


def in_any_order(text):
    return json.loads(text, object_hook=lambda node: dict(node["dict"]) if "dict" in node else node)


@pytest.mark.parametrize(
    "change",
    [
        random.random,
        lambda: random.gauss(0, 1),  # every second call only uses up a number that the one before has kept
        lambda: random.seed(random.random()),
        np.random.rand,
        np.random.randn,  # the same
        lambda: torch.rand(1),
    ],
)
def test_the_cached_state_of_the_generators_follows_each_draw(change):
    cache, seen = rng.RngStateCache(), set()
    for _ in range(4):
        seen.add(text := as_text(cache.capture()))
        assert text == as_text(cache.capture()) == tree.as_text(rng.capture())
        change()
    assert len(seen) == 4


def test_cached_state_dicts_follow_the_module_and_the_optimizer():
    model, master = nn.Sequential(nn.Linear(2, 2)), torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), master])
    (state := State({"model": model, "optimizer": optimizer})).inspect()
    cached = {name: cached_state_dict(part) for name, part in state.parts.items()}

    def step():
        (model(torch.ones(2)).sum() + master.sum()).backward()
        optimizer.step()

    changes = [
        step,
        step,
        lambda: optimizer.param_groups[0].update(lr=0.5),
        lambda: optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]}),
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
        lambda: optimizer.state[master].update(count=3),
        lambda: model[0].register_buffer("mean", torch.ones(1)),
        lambda: setattr(model[0], "mean", torch.zeros(1)),
        lambda: model.append(nn.ReLU()),
    ]
    for change in [int, *changes]:
        change()
        found = as_text({name: each() for name, each in cached.items()})
        assert in_any_order(found) == in_any_order(tree.as_text(state.values()))
    assert set(state.values()["optimizer"]["parameters"]) == {2, 3}
