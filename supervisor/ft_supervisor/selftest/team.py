"""Has every node of a self-test carry out each of the leader's orders. A single node is its own leader."""

import contextlib
import itertools
from typing import TypeVar

from ft_supervisor.control.actions import Failed
from ft_supervisor.errors import BadInput
from ft_supervisor.selftest.exchange import Exchange
from ft_supervisor.selftest.orders import Exit, Message, Prepare, Ready, Refusal, Report, Train
from ft_supervisor.selftest.runner import Runner

_A = TypeVar("_A", Ready, Report)


class Team:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._rounds = runner, itertools.count()
        self._exchange = Exchange(runner.rendezvous, runner.timeout) if runner.rendezvous else None
        runner.number = self._exchange.number if self._exchange else 0

    def ask(self, order: Prepare | Train, kind: type[_A]) -> list[_A]:
        """Return the answers by node. Raise BadInput if a node cannot carry the order out."""
        exchange, number = self._exchange, next(self._rounds)
        if exchange:
            exchange.send(f"order-{number}", Message(order))
        answers: list[object] = [self._runner.carry_out(order)]
        if exchange:  # once this launcher has ended, the others have one deadline left at most
            timeout = 2 * self._runner.timeout
            answers += [
                exchange.receive(f"answer-{number}", each, Message, timeout).body for each in range(1, exchange.count)
            ]
        if refusal := next((each for each in answers if isinstance(each, Refusal)), None):
            raise BadInput(refusal.reason)
        return [each for each in answers if isinstance(each, kind)]

    def dismiss(self, exit_code: int) -> None:
        if self._exchange:
            with contextlib.suppress(Failed):
                self._exchange.send(f"order-{next(self._rounds)}", Message(Exit(exit_code)))
                self._exchange.leave()

    def follow(self) -> int:
        """Return the leader's exit code."""
        assert self._exchange is not None
        while True:
            number = next(self._rounds)
            order = self._exchange.receive(f"order-{number}", 0, Message, 4 * self._runner.timeout).body
            if isinstance(order, Exit):
                self._exchange.leave()
                return order.code
            assert isinstance(order, Prepare | Train)
            self._exchange.send(f"answer-{number}", Message(self._runner.carry_out(order)))
