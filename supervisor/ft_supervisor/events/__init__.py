"""The event log, and the views of it."""
