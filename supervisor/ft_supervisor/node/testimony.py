"""Evidence as the event log holds it."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ft_supervisor.events import stacks
from ft_supervisor.node.node import Node
from ft_supervisor.policy.blame import Error, Evidence
from ft_supervisor.policy.ledger import Ledger
from ft_supervisor.policy.orders import Verdict
from ft_supervisor.policy.sight import Sight


def fields(ranks: Sequence[Evidence], node: Node) -> dict[str, Any]:
    folder = node.spec.logs.folder
    path = None if folder == os.devnull else os.path.join(folder, stacks.FILE_NAME)
    return {"ranks": [_of_rank(each) for each in ranks], "stacks": path}


def of_fault(verdict: Verdict, culprit_node: str) -> dict[str, Any]:
    assert verdict.fault is not None
    fault, culprit, deadline = verdict.fault, verdict.fault.culprit, verdict.fault.deadline
    return {
        "cause": fault.cause,
        "diagnosis": fault.diagnosis,
        "rank": culprit.rank,
        "culprit_node": culprit_node,
        "pid": culprit.pid,
        "status": culprit.status,
        "step": culprit.step,
        "place": culprit.place,
        "is_stopped": culprit.is_stopped,
        "is_certain": fault.is_certain,
        "error": _of_error(culprit.error),
        "timeout": deadline and {"kind": deadline.kind, "limit": deadline.limit, "section": deadline.section},
        "others": [rank for first, last in verdict.others for rank in range(first, last + 1)],
    }


def of_loss(ledger: Ledger) -> dict[str, Any]:
    """Return a fault that is no rank's."""
    nodes = [card for card in ledger.seats for _ in range(card.ranks)]
    return dict.fromkeys(("rank", "pid", "status", "step", "error", "timeout")) | {
        "cause": "node_lost",
        "diagnosis": "node_lost",
        "culprit_node": ledger.lost[0].name,
        "lost_nodes": [card.name for card in ledger.lost],
        "lost_ranks": [rank for rank, card in enumerate(nodes) if card in ledger.lost],
        "place": "",
        "is_stopped": False,
        "is_certain": True,
        "others": [rank for rank, card in enumerate(nodes) if card not in ledger.lost],
    }


def _of_rank(rank: Evidence) -> dict[str, Any]:
    sight = rank.sight or Sight()
    return {
        "rank": rank.rank,
        "pid": rank.pid,
        "is_host": rank.is_host,
        "status": rank.status,
        "is_stopped": rank.is_stopped,
        "optimizer_steps": rank.optimizer_steps,
        "place": rank.place,
        "error": _of_error(rank.error),
        "waits_in": sight.waits_in,
        "pending": [asdict(each) for each in sight.pending],
        "threads": [asdict(each) for each in sight.threads],
    }


def _of_error(error: Error | None) -> dict[str, Any] | None:
    return {key: value for key, value in asdict(error).items() if key not in ("at", "is_outage")} if error else None
