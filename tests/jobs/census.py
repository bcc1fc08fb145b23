"""A launcher that counts what it holds: once a rank has made `ready-ATTEMPT`, it writes that to `counted-ATTEMPT`."""

import gc
import os
import types
from pathlib import Path

_AFTER_TIMERS = 0.6  # those that earlier attempts have set come before it, and let go of what they hold


def size_of(root):
    """Count the references that lead from it, short of code and modules."""
    seen, waiting, count = {}, [root], 0
    while waiting:
        count += 1
        if id(each := waiting.pop()) not in seen and not isinstance(each, type | types.ModuleType | types.FrameType):
            seen[id(each)] = each
            is_function = isinstance(each, types.FunctionType)
            waiting += [each.__closure__, each.__defaults__] if is_function else gc.get_referents(each)
    return count


def main():
    from ft_supervisor import launcher
    from ft_supervisor.agent.job import Job
    from ft_supervisor.events.schema import StandbysReady

    def count_when_ready(job, node, attempt):
        if os.path.exists(f"ready-{attempt}"):
            node.loop.after(_AFTER_TIMERS, lambda: Path(f"counted-{attempt}").write_text(str(size_of(job))))
        elif node.log.attempt == attempt:
            node.loop.after(0.05, lambda: count_when_ready(job, node, attempt))

    class Watched(Job):
        def __init__(self, node, *rest):
            super().__init__(node, *rest)
            node.log.handlers.append(
                lambda each: isinstance(each, StandbysReady) and count_when_ready(self, node, each.attempt)
            )

    launcher.Job = Watched
    launcher.main()


if __name__ == "__main__":
    main()
