"""The snapshots that a launcher keeps in memory for its ranks, sends to other nodes, and puts on disk as it exits."""
