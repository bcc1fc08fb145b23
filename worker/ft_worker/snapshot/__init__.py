"""State in shared memory, which outlives the ranks: snapshots, records and the rescue."""
