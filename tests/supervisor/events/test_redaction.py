"""Hiding a job's arguments in the text that leaves its launcher."""

from ft_supervisor.events.redaction import Redactor


def test_what_a_stack_needs_is_not_hidden():
    redactor = Redactor(["--epochs", "100", "/data/imagenet", '{"api_key": "sesame"}'], {"MASTER_ADDR": "10.20.30.40"})
    text = "step 100: /data/imagenet is not on 10.20.30.40, for "
    assert redactor.text(text + "sesame") == text + "***"


def test_a_value_is_hidden_where_a_message_was_cut_inside_it_and_where_it_came_joined_to_its_flag():
    redactor, middle = Redactor(["--token", "abcdefghijklmnop", "-kAB12CD34"]), " and so on " * 30
    assert redactor.text(f"hijklmnop{middle}AB12CD34 abcdefghij") == f"***{middle}*** ***"
