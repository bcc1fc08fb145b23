"""Passes events on to one of torch elastic's event handlers, for `--event-log-handler`."""

import json
from collections.abc import Callable

from torch.distributed.elastic import events

from ft_supervisor.errors import BadInput
from ft_supervisor.events.schema import Event, to_record


def handler(destination: str) -> Callable[[Event], None]:
    try:
        events.get_logging_handler(destination)
    except KeyError:
        raise BadInput(f"--event-log-handler: torch has no handler {destination!r}; did you mean console?") from None

    def pass_on(event: Event) -> None:
        flat = {
            key: value if isinstance(value, str | int | float | None) else json.dumps(value)
            for key, value in to_record(event).items()
        }
        name = f"ft_launcher.{flat['kind']}"
        events.record(events.Event(name, events.EventSource.AGENT, int(event.time * 1000), flat), destination)

    return pass_on
