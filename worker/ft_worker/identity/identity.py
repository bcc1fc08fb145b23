"""A training's identity, and the check that refuses the saved state of a training with another one.

An identity is in every checkpoint. It holds no argument, path or other text of the user's, only digests of them.
"""

import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import torch

from ft_worker import distributed
from ft_worker.errors import CheckpointError
from ft_worker.identity import datasets, hyperparameters, retuning
from ft_worker.identity.datasets import Fingerprint
from ft_worker.identity.hyperparameters import Settings, format_value
from ft_worker.identity.schedules import IN_FUNCTION, Schedules
from ft_worker.protocol import client, env_vars, files
from ft_worker.protocol.client import how_to_resume_anyway
from ft_worker.startup import source
from ft_worker.state.state import State

_SCALINGS = (1, 0.5, -1, -0.5)  # powers of the number of ranks, by which scripts scale a rate
_MAX_NAMED, _MAX_RETUNED = 4, 8
_NOT_SETTINGS = {"inplace"}
_OF_A_SCHEDULE = re.compile(r"scheduler \d+|.* of (scheduler \d+|optimizer \d+, group \d+)")
_OF_A_SCHEDULER = re.compile(r"(.* of )?scheduler \d+")
_TOTAL = re.compile(r"(?!\S*warm)\S*(total|t_max|t_initial|steps|iters|epochs)", re.IGNORECASE)


class Identity(msgspec.Struct, frozen=True):
    shapes: str = ""
    layers: Settings = {}
    hyperparameters: Settings = {}
    rates: list[list[float]] = []
    schedulers: list[str] | None = None  # their kinds. None if that is not known
    data: list[Fingerprint] = []
    # A relaunch may change the fields below, and still be the same training.
    options: Settings = {}
    lengths: Settings = {}
    set_up: str = ""  # from `Schedules.as_text`
    world_size: int = 1
    command: str = ""
    source: dict[str, str] = {}
    seed: int | None = None
    launch: str | None = None
    batches: int = 0  # in an epoch, where that is known

    @classmethod
    def of(cls, state: State, schedules: Schedules, data: Iterable[object], settings: object = None) -> "Identity":
        """Call it before state is loaded. `settings` are sorted into hyperparameters and options by their names."""
        modules = [part for part in state.parts.values() if isinstance(part.owner, torch.nn.Module)]
        # FSDP1's shapes depend on the number of ranks. Loading checks them.
        weights = [each for part in modules if not part.is_gathered for each in part.owner.parameters()]
        identity = cls.of_models([part.owner for part in modules], weights, schedules, data, settings)
        for number, each in enumerate(state.optimizers):
            if (outer := state.outermost(each)) is not each:
                identity.hyperparameters[f"optimizer {number}"] = type(outer).__name__
                identity.hyperparameters[f"the optimizer inside optimizer {number}"] = type(each).__name__
        return identity

    @classmethod
    def of_models(
        cls,
        models: list[torch.nn.Module],
        weights: Iterable[torch.Tensor],
        schedules: Schedules,
        data: Iterable[object],
        settings: object,
    ) -> "Identity":
        own, options = hyperparameters.sort(settings or {})
        shapes = [tuple(each.shape) for each in weights]
        arguments = [each for each in sys.argv[1:] if not each.startswith(("--local-rank=", "--local_rank="))]
        return cls(
            f"{sum(map(math.prod, shapes))} parameters (shapes {files.digest(sorted(shapes))})" if shapes else "",
            _layers(models),
            own,
            data=[datasets.fingerprint(each) for each in data],
            options=options,
            world_size=distributed.world_size(),
            command=files.digest([os.path.basename(sys.argv[0]), *arguments]),
            source=source.digests(),
            seed=env_vars.seed(),
            launch=env_vars.launch() and files.digest(env_vars.launch()),
        ).with_schedules(schedules)

    def with_schedules(self, schedules: Schedules) -> "Identity":
        return msgspec.structs.replace(
            self,
            hyperparameters=schedules.hyperparameters | self.hyperparameters,
            rates=schedules.rates,
            schedulers=schedules.kinds if schedules.optimizers else None,
            lengths=schedules.lengths,
            set_up=schedules.as_text(),
        )

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_text(cls, text: str) -> "Identity":
        return msgspec.json.decode(text, type=cls)

    def differences(self, saved: "Identity", *, may_retune: bool = False) -> list[str]:
        """Say why this is another training than the one that made `saved`. What only one of them has does not count.

        With `may_retune`, nor do the settings of the optimizers and schedulers.
        """
        found = []
        if self.shapes and saved.shapes and self.shapes != saved.shapes:
            found.append(f"there is a size mismatch, since the model has {self.shapes}, and had {saved.shapes}")
        else:
            found += _describe_changes(self.layers, saved.layers)
        if not may_retune:
            found += [self._describe_rates(saved)] * (not self._has_rates_of(saved)) + self._describe_kinds(saved)
        ignored = [*self._scaled(saved), *(self._retuned(saved) if may_retune else ())]
        found += _describe_changes(self.hyperparameters, saved.hyperparameters, ignored)
        if problem := self.difference_in_data(saved):
            found.append(f"the data differ ({problem})")
        return found

    def difference_in_data(self, saved: "Identity") -> str | None:
        """Each saved dataset must be among these. With another number of ranks, only rank 0 has its old share."""
        is_resized = self.world_size != saved.world_size
        if not self.data or (is_resized and distributed.rank()):
            return None
        for theirs in saved.data:
            alike = datasets.most_similar(self.data, theirs)
            if all(found := [datasets.difference(ours, theirs, is_resized=is_resized) for ours in alike]):
                return found[0]
        return None

    def changes(self, saved: "Identity") -> list[str]:
        """Say how the program differs from the one that made `saved`, in ways that leave it the same training."""
        found = ["the script's arguments"] * (self.command != saved.command)
        if edited := changed_names(self.source, saved.source):
            found.append(f"the source of {', '.join(edited[:5]).replace('__main__', 'the script')}")
        return found

    def changed_settings(self, saved: "Identity") -> list[str]:
        """Return the names of those that differ. A function cannot change within a launch, but what it reads may."""
        names = changed_names(self.hyperparameters | self.lengths, saved.hyperparameters | saved.lengths)
        is_restart = self.is_of_launch(saved) and self.world_size == saved.world_size
        return [each for each in names if not (is_restart and IN_FUNCTION in each)]

    def is_of_launch(self, saved: "Identity") -> bool:
        return self.launch is not None and self.launch == saved.launch

    def retuning(self, saved: "Identity") -> list[str]:
        """Say what has changed about the optimizers and schedulers. Each change is named once, however many have it."""
        found = [self._describe_rates(saved)] * bool(self._changed_rates(saved)) + (
            kinds := self._describe_kinds(saved)
        )
        now, before = self.hyperparameters | self.lengths, saved.hyperparameters | saved.lengths
        said = {("", format_value(new), format_value(old)) for new, old in self._changed_rates(saved)}
        retuned = set(self._retuned(saved))
        for name in sorted(self.changed_settings(saved), key=lambda each: not _OF_A_SCHEDULE.fullmatch(each)):
            if not (name in retuned or name in self.lengths) or (kinds and _OF_A_SCHEDULER.fullmatch(name)):
                continue
            key = name.partition(" of ")[0] if _OF_A_SCHEDULE.fullmatch(name) else ""  # else it is the script's copy
            if (change := (key, now[name], before[name])) not in said:
                said |= {change, ("", *change[1:])}
                is_text = hyperparameters.TEXT in now[name] + before[name]
                values = f"is {_brief(now[name])}, and was {_brief(before[name])}"
                found.append(f"{name} {'has changed' if is_text else values}")
        return found

    def is_other_trial(self, saved: "Identity") -> bool:
        """Whether its retuning is more than a schedule that follows the training's length or the number of ranks."""
        if self.differences(saved) != self.differences(saved, may_retune=True):
            return True
        is_resized = (self.world_size, self.batches) != (saved.world_size, saved.batches)
        lengths = changed_names(self.lengths, saved.lengths)
        return bool(lengths) and not is_resized and not any(map(_TOTAL.match, lengths))

    def _retuned(self, saved: "Identity") -> list[str]:
        """Return the changed settings that are an optimizer's or a scheduler's, or the script's copies of those."""
        now, before = self.hyperparameters | self.lengths, saved.hyperparameters | saved.lengths
        names = changed_names(now, before)
        own = {each for each in names if _OF_A_SCHEDULE.fullmatch(each)}
        members = (zip(*(side[each].strip("()").split(", ") for side in (now, before)), strict=False) for each in own)
        values = {pair for pairs in members for pair in pairs if pair[0] not in ("True", "False")}
        values |= {(format_value(new), format_value(old)) for new, old in self._changed_rates(saved)}
        if saved.schedulers is None:  # nothing says which of the schedulers could load their state
            own = {each for each in own if not each.startswith("scheduler ")}
        others = (each for each in names if not re.fullmatch(r"(optimizer|scheduler) \d+", each))
        return [
            *own,
            *(each for each in others if hyperparameters.is_tuning(each) or (now[each], before[each]) in values),
        ]

    def _changed_rates(self, saved: "Identity") -> list[tuple[float, float]]:
        pairs = (pair for both in zip(self.rates, saved.rates, strict=False) for pair in zip(*both, strict=False))
        return [(now, before) for now, before in pairs if now != before]

    def has_schedulers_of(self, saved: "Identity") -> bool:
        return self.schedulers is None or saved.schedulers is None or self.schedulers == saved.schedulers

    def _describe_kinds(self, saved: "Identity") -> list[str]:
        now, before = (_brief(", ".join(each.schedulers or ["none"])) for each in (self, saved))
        return [f"the scheduler is {now}, and was {before}"] * (not self.has_schedulers_of(saved))

    def _describe_rates(self, saved: "Identity") -> str:
        return f"the learning rate is {_format_rates(self.rates)}, and was {_format_rates(saved.rates)}"

    def schedule_scale(self, saved: "Identity") -> float:
        """Return the factor by which a schedule has followed the length of an epoch, as `epochs * len(loader)` does."""
        if not (self.batches and saved.batches):
            return 1.0
        factor = self.batches / saved.batches
        pairs = _changed_numbers(self.lengths, saved.lengths).values()
        has_followed = any(now >= 1 and math.isclose(now, before * factor, rel_tol=0.02) for now, before in pairs)
        return factor if has_followed else 1.0

    def _has_rates_of(self, saved: "Identity") -> bool:
        return all(self._is_scaled(now, before, saved) for now, before in self._changed_rates(saved))

    def _scaled(self, saved: "Identity") -> list[str]:
        """Return the hyperparameters that follow the number of ranks, as a script's copy of its learning rate does."""
        pairs = _changed_numbers(self.hyperparameters, saved.hyperparameters)
        return [name for name, (now, before) in pairs.items() if self._is_scaled(now, before, saved)]

    def _is_scaled(self, now: float, before: float, saved: "Identity") -> bool:
        growth = self.world_size / saved.world_size
        return any(math.isclose(now, before * growth**power, rel_tol=1e-6) for power in (0, *_SCALINGS))


class IdentityCheck:
    def __init__(self, identity: Identity, schedules: Schedules, how_to_start_anew: str = "use another folder") -> None:
        self.identity, self.text = identity, identity.as_text()
        self.saved: Identity | None = None  # of the state that has passed the check. Older state has none
        self.schedules, self._how_to_start_anew = schedules, how_to_start_anew
        self.retuning: list[str] = []  # what the script has changed about its optimizers and schedulers
        self.is_put_off = False  # the state is a finished training's, which has yet to take a step with that change
        self.replaced: list[int] = []  # the places of the outermost schedulers that are of another kind than before

    @property
    def is_same_program(self) -> bool:
        return self.saved is not None and not self.identity.changes(self.saved)

    def verify(self, progress: Mapping[str, object], *, may_retune: bool = True) -> None:
        """Raise CheckpointError if another training has made the state. Only a new launch may retune a training."""
        if not (isinstance(text := progress.get("identity"), str) and text):
            return
        now, self.saved = self.identity, (saved := Identity.from_text(text))
        self.retuning, is_new_launch = now.retuning(saved), not now.is_of_launch(saved)
        differences = now.differences(saved, may_retune=may_retune and is_new_launch)
        if not (differences or may_retune) and is_new_launch and now.is_other_trial(saved):
            differences = self.retuning
        if differences:
            self.refuse_or_warn(differences, is_about_data=bool(now.difference_in_data(saved)))
        self.is_put_off = bool(self.retuning and progress.get("is_final") and not env_vars.resumes_anyway())
        if not now.has_schedulers_of(saved):
            before = dict(enumerate(saved.schedulers or ()))
            self.replaced = [at for at, each in enumerate(now.schedulers or ()) if each != before.get(at)]

    def refuse_or_warn(self, differences: list[str], *, is_about_data: bool) -> None:
        advice, seed = "", self.saved.seed if self.saved else None
        if is_about_data and seed not in (None, self.identity.seed) and client.is_supervised():
            advice = f"If the script draws or splits its data unseeded, add --ft-seed {seed}, which draws as before. "
        elif is_about_data:
            advice = "If the script draws or splits its data unseeded, give that a seed. "
        refuse_unless_resuming_anyway(
            f"it is the state of another training: {_listed(differences)}. {advice}"
            f"To start anew, {self._how_to_start_anew}. To go on regardless, {how_to_resume_anyway()}"
        )
        client.notice(f"going on as asked, although {_listed(differences)}.")

    def after_loading(self, steps_of_new: dict[int, int]) -> None:
        """Loading has replaced the settings of the optimizers and schedulers, of which the script may have new ones.

        `steps_of_new` says how often each of the `replaced` schedulers would have stepped by now.
        """
        now, saved = self.identity, self.saved
        if saved is not None and self.retuning:
            changed, is_alike = now.changed_settings(saved), now.has_schedulers_of(saved)
            earlier = retuning.Earlier(saved.set_up, saved.rates, changed, is_alike)
            retuning.retune(self.schedules, earlier, steps_of_new, now.schedule_scale(saved))

    def report_changes(self) -> None:
        if self.saved is not None and distributed.rank() == 0 and (changes := self.identity.changes(self.saved)):
            client.notice(f"changed since the state was saved: {' and '.join(changes)}. It resumes all the same.")

    def report_retuning(self, step: int) -> None:
        """Call it once it is clear that the training goes on from that step."""
        self.is_put_off = False
        if self.retuning and distributed.rank() == 0:
            client.report({"kind": "retuned", "step": step, "text": _listed(self.retuning, _MAX_RETUNED)})

    def end_without_a_step(self) -> None:
        """Refuse to hand a finished training's weights to what may be the next trial of a sweep."""
        if self.is_put_off and self.saved is not None:
            problem = f"the training had finished, so no step was taken with its new settings: {_listed(self.retuning)}"
            if self.identity.is_other_trial(self.saved) and not self.identity.is_of_launch(self.saved):
                raise CheckpointError(
                    f"{problem}. To start anew, {self._how_to_start_anew}. To train on, give it more steps or epochs. "
                    f"To take its weights regardless, {how_to_resume_anyway()}"
                )
            self.is_put_off = False
            if distributed.rank() == 0:
                client.notice(f"{problem}.")


def refuse_unless_resuming_anyway(refusal: str) -> None:
    if not env_vars.resumes_anyway():
        raise CheckpointError(refusal)


def refuse_or_warn_about_data(problem: str) -> None:
    """For a difference that shows only once the loader is read."""
    refuse_unless_resuming_anyway(f"cannot resume: {problem}. To go on regardless, {how_to_resume_anyway()}")
    client.notice(f"going on as asked, although {problem}.")


def changed_names(now: Settings, saved: Settings) -> list[str]:
    return [name for name, value in now.items() if saved.get(name, value) != value]


def _changed_numbers(now: Settings, saved: Settings) -> dict[str, tuple[float, float]]:
    return {name: (_number(now[name]), _number(saved[name])) for name in changed_names(now, saved)}


def _describe_changes(now: Settings, saved: Settings, ignored: Sequence[str] = ()) -> list[str]:
    return [
        f"{name} is {now[name]}, and was {saved[name]}" for name in changed_names(now, saved) if name not in ignored
    ]


def _layers(models: list[torch.nn.Module]) -> Settings:
    """Describe only torch's own layers, by class: wrappers may change, and the script's classes may be renamed."""
    counts, settings = Counter[str](), defaultdict[str, Counter[str]](Counter)
    kinds: dict[type, type] = {}
    for layer in (each for model in models for each in model.modules()):
        if type(layer) not in kinds:
            kinds[type(layer)] = next(each for each in type(layer).__mro__ if each.__module__.startswith("torch.nn."))
        kind = kinds[type(layer)]
        if kind.__module__.rpartition(".")[2] in ("module", "container", "distributed"):
            continue
        counts[name := "BatchNorm" if "BatchNorm" in kind.__name__ else kind.__name__] += 1
        for key in getattr(kind, "__constants__", ()):
            if key not in _NOT_SETTINGS and key in vars(layer):
                settings[f"{key} of the model's {name}"][str(vars(layer)[key])] += 1
    listed = {name: _brief(", ".join(sorted(values))) for name, values in settings.items()}
    return {"the model": _brief(", ".join(f"{count} {name}" for name, count in sorted(counts.items()))), **listed}


def _brief(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:80]}... ({files.digest(text)})"


def _format_rates(rates: list[list[float]]) -> str:
    return _brief(", ".join(dict.fromkeys(f"{rate:.8g}" for some in rates for rate in some)))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _listed(phrases: list[str], most: int = _MAX_NAMED) -> str:
    rest = len(phrases) - most
    return "; ".join(phrases[:most] + [f"and {rest} more"] * (rest > 0))
