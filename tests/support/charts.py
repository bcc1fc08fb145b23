"""Reads what a framework has logged for TensorBoard."""


def chart_in(folder):
    """Return every event's tag, step and value, as they lie in the files."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = [[*LegacyEventFileLoader(str(path)).Load()] for path in folder.glob("events.*")]
    files.sort(key=lambda events: events[0].wall_time)  # within one second, their names sort "10" before "9"
    events = [each for file in files for each in file]
    points = [(value.tag, each.step, value.simple_value) for each in events for value in each.summary.value]
    return [each for each in points if not each[0].endswith(("runtime", "_second"))]
