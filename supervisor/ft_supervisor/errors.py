"""Errors."""


class BadInput(Exception):
    """The job cannot start as described. The text is one line that names the cause."""
