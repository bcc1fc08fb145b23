"""Warm start: a template process that has imported the libraries, and ranks that are forked from it."""
