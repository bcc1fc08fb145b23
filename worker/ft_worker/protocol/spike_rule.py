"""The value of `--ft-on-spike`, as the launcher hands it to the ranks."""

import json
import os
from collections.abc import Collection
from typing import NamedTuple

from ft_worker.protocol import env_vars

NO_EFFECT = "--ft-on-spike has no effect, since the script is resumed neither by ft.Run nor exactly by an adapter."


class SpikeRule(NamedTuple):
    back: int  # steps
    skip: int  # batches
    threshold: float = 3.0
    max: int = 10  # rollbacks in the whole training

    @classmethod
    def of_this_job(cls) -> "SpikeRule | None":
        return cls(*json.loads(text)) if (text := os.environ.get(env_vars.ON_SPIKE)) else None


def steps_to_keep(saved: Collection[int], back: int) -> list[int]:
    """Return which of the saved steps a job needs so that it can always go `back` steps, the more important first.

    They are the newest that is old enough, and the one after it, which takes its place once it is old enough too.
    """
    if not (back and saved):
        return []
    latest = max(saved) - back
    return sorted(each for each in saved if each <= latest)[-1:] + sorted(each for each in saved if each > latest)[:1]
