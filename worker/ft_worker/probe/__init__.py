"""Observes a rank with no help from its script: its steps, forward passes, collectives and stacks."""
