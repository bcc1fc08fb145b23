"""Gives each `trainer.train()` of a script that knows nothing of `ft_launcher` heartbeats, and resume if it can."""

import contextlib
import functools
import inspect
from typing import Any

from ft_worker.adapters import places
from ft_worker.adapters.claim import Claim
from ft_worker.adapters.start import start_of
from ft_worker.adapters.transformers import support
from ft_worker.adapters.transformers.saves import Saves
from ft_worker.adapters.transformers.training import Training
from ft_worker.adapters.transformers.watch import watching
from ft_worker.probe import current


def adapt(kind: Any) -> None:
    plain, signature = kind.train, inspect.signature(kind.train)

    @functools.wraps(plain)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if current.session is not None or (place := places.in_run_folder("transformers", "train")) is None:
            return plain(trainer, *args, **kwargs)
        call = signature.bind(trainer, *args, **kwargs)
        with places.inside_fit(), watching(trainer) as monitor, contextlib.ExitStack() as undo:
            if problem := support.problem_with(trainer, is_trial=call.arguments.get("trial") is not None):
                support.go_on_unsaved(monitor, problem)
            else:
                saves, given = Saves(trainer, place.folder), call.arguments.get("resume_from_checkpoint")
                call.arguments["resume_from_checkpoint"] = saves.whole_start(given)
                start = start_of(trainer.model, {}, [trainer.args, trainer.model, trainer.train_dataset], [], given)
                undo.enter_context(Training(trainer, Claim(place, start, is_unasked=True), monitor, saves).attached())
            return plain(*call.args, **call.kwargs)

    kind.train = train
