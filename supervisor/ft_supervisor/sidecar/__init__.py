"""A process beside the launcher that serves the metrics and runs the event command, so that neither can delay it."""
