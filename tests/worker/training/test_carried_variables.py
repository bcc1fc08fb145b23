"""Which of a loop's variables are named, since a resume would reset them."""

import textwrap

import pytest

from ft_worker.training.carried_variables import carried_at


@pytest.mark.parametrize(
    ("before", "body", "names"),
    [
        ("", "loss = model(x, y)\nx, y = get_batch()", ["x", "y"]),
        ("", "x, y = ahead\nahead = get_batch()\nloss_fn(model(x), y).backward()", ["ahead"]),
        ("", "if (loss := evaluate()) < best:\n best = loss", ["best"]),
        ("", "out, hidden = model(get(), state=hidden)\nhidden = hidden.detach()", ["hidden"]),
        ("", "rate = get_rate(count)\ncount += 1", ["count"]),
        ('rate = config["lr"]', 'rate *= 0.99\ngroup["lr"] = rate', ["rate"]),
        ("", "x, y = get_batch()\nloss = model(x, y)", []),
        ("", "total += loss.item()\nmean = round(total / 2)\nprint(f'{total}')\nlog({'loss': total})", []),
        ("", "for micro in range(2):\n loss = f(micro)\nif loss > 5: break", []),
        ("", "sizes = [len(each) for each in f(step)]\nfor each in sizes:\n y = f(each)", []),
        ("", "count += 1\nif count % 4 == 0:\n optimizer.step()", []),
        ("", "model = model.train()\nloss = evaluate(model)", []),
        ("began = time.time()", "now = time.time()\nspeed = f(now - began)\nbegan = now", []),
        ("count = run.step", "rate = get_rate(count)\ncount += 1", []),
        ('best = kept["best"]', 'if loss < best:\n best = kept["best"] = loss', []),
        ('best = kept.get("best", 9)', "if loss < best:\n best = loss\nkept.update(best=best)", []),
    ],
)
def test_a_variable_is_named_if_it_is_carried_and_may_bear_on_the_training(before, body, names):
    assert carried_at(f"{before}\nfor step in progress_bar:\n{textwrap.indent(body, ' ')}", 2) == names


def test_the_loop_of_epochs_counts_too_and_the_scripts_other_loops_do_not():
    source = """
for seed in seeds:
    if is_first: is_first = False
    for epoch in run.epochs(3):
        total = 0
        for batch in run.batches(loader):
            total += train(batch)
        scheduler.step(total)
        if (loss := validate()) < best:
            best = loss
"""
    assert carried_at(source, 6) == ["best", "total"]
    assert carried_at(source, 3) == carried_at("for (", 1) == []
