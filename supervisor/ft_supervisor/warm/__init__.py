"""Warm start: a template process that has imported the libraries, and ranks forked from it."""
