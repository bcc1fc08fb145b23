"""Keeps text from a job from acting on a terminal."""


def printable(text: str) -> str:
    """Spell out control characters, but for line ends and tabs."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
