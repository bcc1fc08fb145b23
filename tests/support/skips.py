"""Gives the trainings of the test's own process some skips, as earlier rollbacks would."""

from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.training.session import Session


def plan_skips(monkeypatch, counts):
    """`counts` has the batches to skip after each step."""
    rollbacks = [Rollback("manual", step + 1, step, count) for step, count in sorted(counts.items())]
    monkeypatch.setattr(Session, "rollbacks", rollbacks)
