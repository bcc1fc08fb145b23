"""Digests tell replicas from tensors that only look like them."""

import torch

from ft_worker.state.placement import Replicas


def test_one_changed_element_of_a_large_parameter_tells_it_from_a_replica():
    replicas = Replicas([weight := torch.ones(1 << 23, dtype=torch.bfloat16)], [])
    before, weight[1_234_567] = replicas.digests(), 2
    assert replicas.digests() != before
