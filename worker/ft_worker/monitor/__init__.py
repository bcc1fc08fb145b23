"""The rank's side of the rank monitor: heartbeats, sections and timeouts."""
