"""Chooses a drill's faults."""

import random
from collections.abc import Sequence

from ft_supervisor.config.faults import RANDOM_KINDS
from ft_worker.protocol.messages import Injection


def plan(
    count: int, seed: int, steps: int, ranks: Sequence[int], saves: Sequence[int], can_freeze: bool
) -> list[Injection]:
    """Return faults in different steps: a kill in the second half, and each other kind before any comes again."""
    generator = random.Random(seed)
    kill = Injection("kill", generator.choice(ranks), step=generator.randint(steps // 2 + 1, steps))
    others = [Injection(kind) for kind in RANDOM_KINDS if kind != "kill" and (can_freeze or kind != "freeze")]
    save = int(generator.random() * len(saves))  # one draw however many there are, which depends on timing
    in_save = [Injection("kill", 0, step=saves[save], during_save=True)] if saves else []
    kinds = generator.sample(others + in_save, len(others + in_save)) + generator.choices([*others, kill], k=count)
    free = generator.sample([step for step in range(1, steps + 1) if step != kill.step], count - 1)
    faults = [
        each if each.during_save else each._replace(rank=generator.choice(ranks), step=step)
        for each, step in zip(kinds, free, strict=False)
    ]
    return sorted([kill, *faults], key=lambda each: each.step or 0)
