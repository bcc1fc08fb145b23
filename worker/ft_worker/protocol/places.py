"""Where in the user's own code a stack is."""

import re
from collections.abc import Sequence

Frame = tuple[str, int, str]  # file, line, function

_NOT_THE_USERS = re.compile(r"-packages/|[/<]ft_(worker|supervisor)[/,]|/lib(64)?/python3\.\d+t?/|^<frozen ")


def is_users(file: str) -> bool:
    return not _NOT_THE_USERS.search(file)


def place_in(frames: Sequence[Frame]) -> str:
    """Describe the innermost frame that is the user's, or else the innermost. They come outermost first."""
    own = [each for each in frames if is_users(each[0])]
    return "".join("{}:{} in {}".format(*each) for each in (own or frames)[-1:])
