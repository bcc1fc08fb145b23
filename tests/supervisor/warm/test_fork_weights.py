"""Only large weights that will be trained on the CPU are copied ahead, and that changes none of them."""

import torch
from torch import nn

from ft_supervisor.warm import fork_weights


def test_of_all_kinds_of_parameter_only_a_large_trained_one_is_copied_and_keeps_its_values(monkeypatch):
    monkeypatch.setattr(fork_weights, "_GPU_DRIVERS", ())
    values = torch.rand(1 << 18)
    trained = nn.Parameter(values.clone())
    others = [
        nn.Parameter(trained.detach()[5:]),  # the same memory
        nn.Parameter(values.clone(), requires_grad=False),
        nn.Parameter(values[:9].clone()),
        nn.Parameter(values.to("meta")),
        nn.Parameter(values.to_sparse()),
        nn.UninitializedParameter(),
    ]
    (pages,) = fork_weights.pages_of([trained, *others])
    assert (trained.data_ptr() in pages, pages.stop) == (True, trained.data_ptr() + trained.nbytes)
    fork_weights.copy_now([pages])
    assert torch.equal(trained, values)


def test_beside_a_gpu_nothing_is_copied(monkeypatch, tmp_path):
    monkeypatch.setattr(fork_weights, "_GPU_DRIVERS", [tmp_path])
    assert fork_weights.pages_of([nn.Parameter(torch.zeros(1 << 20))]) == []
