"""Injects faults into a rank, and records what a drill compares. A job that asks for neither never imports it."""
