"""A `sys.exit` while an exception is being handled is reported as that exception."""

import argparse
import sys

import click
import pytest
import typer

from ft_worker.protocol import exceptions


def fail():
    raise ValueError("shard 17 is corrupt")


def handling(act, cause=fail):
    try:
        cause()
    except BaseException:
        act()


def through_click(act):
    click.command()(act).main([])


def through_typer(act):
    app = typer.Typer()
    app.command()(act)
    typer.main.get_command(app).main([])


def throw(error):
    raise error


def quietly():
    raise SystemExit(1) from None


@pytest.mark.parametrize(
    ("script", "name", "code"),
    [
        (lambda: handling(lambda: sys.exit(3)), "ValueError", 3),
        (lambda: handling(lambda: sys.exit("no data")), "ValueError", 1),
        (lambda: handling(lambda: sys.exit(2), lambda: handling(lambda: sys.exit(1))), "ValueError", 2),
        (lambda: through_typer(lambda: handling(lambda: throw(typer.Exit(4)))), "ValueError", 4),
        (lambda: through_click(lambda: throw(click.ClickException("no data"))), "ClickException", 1),
        (lambda: argparse.ArgumentParser().parse_args(["--help=1"]), "ArgumentError", 2),
        (lambda: through_typer(lambda: throw(typer.Exit(4))), "SystemExit", 4),
        (lambda: through_click(lambda: throw(KeyboardInterrupt())), "SystemExit", 1),
        (lambda: handling(lambda: sys.exit(75)), "SystemExit", 75),
        (lambda: handling(quietly), "SystemExit", 1),
    ],
)
def test_an_exit_stands_for_the_exception_behind_it_and_keeps_its_code(script, name, code):
    with pytest.raises(SystemExit) as caught:
        script()
    found = exceptions.describe(caught.value, exceptions.exit_code_of(caught.value))
    assert (found["type"], found["exit_code"]) == (name, code)
    assert found["place"].endswith("in fail") == (name == "ValueError")
