"""Watches the ranks for failures, hangs and stragglers. It gathers the facts on which `policy` decides."""
