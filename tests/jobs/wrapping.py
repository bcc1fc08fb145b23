"""Optimizers that wrap others, written as their popular implementations are, faults included."""

from collections import defaultdict

import torch
from torch.optim import Optimizer


class Lookahead(Optimizer):
    """It never calls `Optimizer.__init__`, and its state dict lacks the slow weights and the count."""

    def __init__(self, optimizer, period=3):
        self.optimizer, self._period, self._count = optimizer, period, 0
        self.param_groups, self.defaults, self.state = optimizer.param_groups, optimizer.defaults, defaultdict(dict)
        for each in self._parameters():
            self.state[each]["slow"] = each.detach().clone()

    def _parameters(self):
        return [each for group in self.param_groups for each in group["params"]]

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)
        self.param_groups = self.optimizer.param_groups

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self._count += 1
        for each in self._parameters() if self._count % self._period == 0 else ():
            each.data.copy_(self.state[each]["slow"].lerp_(each.data, 0.5))
        return loss


class Sam(Optimizer):
    """It inherits a state dict that lacks the inner optimizer's state. A script may call either pair of methods."""

    def __init__(self, parameters, kind, **settings):
        super().__init__(parameters, settings)
        self.base_optimizer = kind(self.param_groups, **settings)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def first_step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["old"] = each.data.clone()
            each.add_(each.grad, alpha=0.05)
        self.zero_grad()

    def second_step(self):
        for each in self.param_groups[0]["params"]:
            each.data = self.state[each]["old"]
        self.base_optimizer.step()

    def step(self, closure):
        loss = closure()
        self.first_step()
        closure()
        self.second_step()
        return loss


class Noam:
    """It is no Optimizer, and has no state dict."""

    def __init__(self, optimizer):
        self.optimizer, self._step = optimizer, 0

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self, closure):
        self._step += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self._step
        self.optimizer.step(closure)


class Several:
    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)

    def zero_grad(self):
        for each in self.optimizers:
            each.zero_grad()

    def step(self, closure):
        closure()
        for each in self.optimizers:
            each.step()


class SignsAndAdam(Optimizer):
    """It steps on the matrices itself, as Muon does, and leaves the rest to an optimizer of its own."""

    def __init__(self, parameters):
        super().__init__([each for each in parameters if each.dim() > 1], {"lr": 0.01})
        self.rest = torch.optim.Adam([each for each in parameters if each.dim() < 2], 0.01)

    def zero_grad(self):
        super().zero_grad()
        self.rest.zero_grad()

    def step(self, closure):
        self.rest.step(closure)
        for each in self.param_groups[0]["params"]:
            momentum = self.state[each].setdefault("momentum", torch.zeros_like(each)).lerp_(each.grad, 0.1)
            each.data.sub_(momentum.sign(), alpha=self.param_groups[0]["lr"])
