"""Reads what a Trainer has logged for TensorBoard."""


def chart_in(folder):
    """Return every event's tag, step and value, as they lie in the files."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [each for path in sorted(folder.iterdir()) for each in LegacyEventFileLoader(str(path)).Load()]
    points = [(value.tag, each.step, value.simple_value) for each in events for value in each.summary.value]
    return [each for each in points if not each[0].endswith(("runtime", "_second"))]
