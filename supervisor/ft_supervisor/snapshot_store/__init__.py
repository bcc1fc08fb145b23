"""The state that a launcher keeps in memory for its ranks, lends to other nodes, and puts on disk as it exits."""
