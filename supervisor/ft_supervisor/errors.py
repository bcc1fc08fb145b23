"""The exceptions that more than one layer of the supervisor raises or catches."""


class BadInput(Exception):
    """The job cannot start as described. The text is one line that names the cause."""
