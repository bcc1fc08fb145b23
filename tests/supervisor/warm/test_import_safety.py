"""What an import has done to the template."""

import importlib.util
import random
import sys

import numpy
import pytest

from ft_supervisor.warm import import_safety, libraries


@pytest.mark.parametrize("count", [1, 311, 312, 313, 5000])
@pytest.mark.parametrize(("name", "module"), [("random", random), ("numpy.random", numpy.random)])
def test_what_an_import_has_drawn_is_drawn_again(name, module, count):
    def compare():
        module.seed(0)
        effects = import_safety.SideEffects()
        for _ in range(count):
            module.random()
        words, expected = effects.draws()[name], module.random()
        module.seed(0)
        import_safety.draw(name, words)
        is_drawn_again = module.random() == expected
        module.seed(1)
        return f"{is_drawn_again} {effects.draws()[name]}"

    # In a fork, since a store's client that an earlier test has left behind draws its pauses on a thread.
    assert import_safety.call_in_fork(compare) == ("True None", 0)


@pytest.mark.parametrize(("origin", "is_users"), [("<made_up>.py", False), ("/project/made_up.py", True)])
def test_a_module_that_a_library_makes_from_a_string_is_not_the_users_code(monkeypatch, origin, is_users):
    spec = importlib.util.spec_from_file_location("made_up", "/a.py")
    spec.origin = origin
    monkeypatch.setitem(sys.modules, "made_up", importlib.util.module_from_spec(spec))
    assert libraries.is_user_code("made_up") == is_users
