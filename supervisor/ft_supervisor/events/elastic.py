"""torch elastic's view of the event log, for `--event-log-handler`."""

import json
from collections.abc import Callable

from torch.distributed.elastic import events

from ft_supervisor.errors import BadInput
from ft_supervisor.events.log import Event


def handler(handler: str) -> Callable[[Event], None]:
    try:
        events.get_logging_handler(handler)
    except KeyError:
        raise BadInput(f"--event-log-handler: torch has no handler {handler!r}; did you mean console?") from None

    def record(event: Event) -> None:
        flat = {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in event.items()}
        name, milliseconds = f"ft_launcher.{event['kind']}", int(event["time"] * 1000)
        events.record(events.Event(name, events.EventSource.AGENT, milliseconds, flat), handler)

    return record
