"""The event log: its schema, its writer and reader, and what shows its events on the console and elsewhere."""
