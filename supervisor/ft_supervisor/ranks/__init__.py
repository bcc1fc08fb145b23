"""The ranks of an attempt: their processes, environment and logs, and the sockets on which they reach the launcher."""
