"""Seeding of the generators that a machine with no GPU lacks."""

import json

import torch

from ft_worker.startup import seeding


def test_cudas_generators_are_seeded_before_what_the_script_sets(monkeypatch):
    devices = [torch.Generator(), torch.Generator()]
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", devices)
    monkeypatch.setattr(torch.cuda, "_queued_calls", queued := [])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    seeds = []
    for name in ("7/0", "7/1", "7/0"):
        monkeypatch.setattr(seeding, "_name", name)
        with torch.random.fork_rng(devices=[]):
            seeding._seed_torch(torch)
        queued.pop()[0]()
        seeds.append(json.dumps([each.initial_seed() for each in devices]))
    assert seeds[0] == seeds[2] != seeds[1] and devices[0].initial_seed() != devices[1].initial_seed()
