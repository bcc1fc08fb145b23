"""What `ftctl`'s commands share in writing to a terminal."""

from rich.console import Console

from ft_supervisor.text import printable


def console_for(*, stderr: bool = False) -> Console:
    """Return one that takes text as it is, and does not wrap lines for a file or a pipe."""
    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not console.is_terminal:
        console.width = 10_000
    return console


def say(line: str, style: str = "") -> None:
    console_for().print(one_line(line), style=style, soft_wrap=True)


def one_line(text: object) -> str:
    """Text from a job must not move the cursor or start a line."""
    return printable(str(text)).replace("\n", "\\n")


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"
