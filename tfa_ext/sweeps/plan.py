"""What a sweep runs: its settings, its trials' gin files, and where each run goes."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfa_ext.configuration import statements
from tfa_ext.configuration.statements import Assignment, Statement
from tfa_ext.sweeps.space import Choices, Space

ALGORITHM = "train_eval.algorithm"
FOLDER_ID = "folder_id"
GIN_FILES = "--gin_file"
Values = dict[str, str]  # one trial's algorithm and varied settings, in gin's syntax


class Kind(NamedTuple):
    """The runs on one environment of the trials that have these values, as a rehearsal saw them."""

    values: Values
    environment: str
    idle: frozenset[str]  # the names that have no effect
    defaults: Mapping[str, str]  # the text of each setting that the user left open
    kept: Mapping[str, str] = {}  # those that were otherwise when the sweep began, as they were


@dataclasses.dataclass(frozen=True)
class Plan:
    """A trial is one algorithm with one value of each setting. It runs every environment and seed.

    `varied` says which names of `space` each algorithm takes. `file_statements` are those of
    `gin_files` and all that they include, read once, so that no edit reaches a sweep under way.
    """

    varied: Mapping[str, Sequence[str]]
    space: Space
    environments: Sequence[str]
    seeds: Sequence[int]
    gin_files: Sequence[str]
    gin_params: Sequence[str]
    overrides: Mapping[str, Mapping[str, Any]]  # the flags' `train_eval` settings, by algorithm
    file_statements: Sequence[Statement] = ()
    kinds: Sequence[Kind] = ()
    objective: str | None = None  # the metric that ranks trials, if not the return

    @property
    def runs(self) -> list[tuple[str, int]]:
        """Of one trial. Every environment comes before any second seed."""
        return [(name, seed) for seed in self.seeds for name in self.environments]

    def num_combinations(self) -> int | None:
        """None if some setting is a range, which makes the sweep a search."""
        if not all(isinstance(values, Choices) for values in self.space.values()):
            return None
        counts = {name: len(values.examples) for name, values in self.space.items()}
        return sum(math.prod(counts[name] for name in names) for names in self.varied.values())

    def choices(self, name: str) -> Sequence[str]:
        return tuple(map(repr, self.varied)) if name == ALGORITHM else self.space[name].examples

    def combinations(self, algorithm: str, names: Sequence[str]) -> list[Values]:
        return [
            {ALGORITHM: repr(algorithm), **dict(zip(names, texts, strict=True))}
            for texts in itertools.product(*map(self.choices, names))
        ]

    def grid(self) -> list[Values]:
        """Every trial of a sweep that is no search. Those that would train alike are one."""
        every = (each for item in self.varied.items() for each in self.combinations(*item))
        return list({tuple(each.items()): each for each in map(self.in_effect, every)}.values())

    def suggest(self, trial: Any) -> Values:
        """Asks an Optuna trial."""
        values = {ALGORITHM: trial.suggest_categorical(ALGORITHM, self.choices(ALGORITHM))}
        names = self.varied[algorithm_of(values)]
        return self.in_effect(values | {x: self.space[x].suggest(trial, x) for x in names})

    def in_effect(self, values: Values) -> Values:
        """Without the settings that none of the trial's runs would use."""
        idle = self._idle(values, self.environments)
        return {name: text for name, text in values.items() if name not in idle}

    def gin_text(self, values: Values, environments: Sequence[str]) -> str:
        """What a trial uses on these environments, without the seed. A single one is named."""
        settings, kept = dict(self.overrides[algorithm_of(values)]), {}
        if len(environments) == 1:
            settings["env_name"] = environments[0]
            kept = next((dict(each.kept) for each in self._kinds(values, environments)), {})
        last = [
            *(f"train_eval.{name} = {value!r}" for name, value in settings.items()),
            *(f"{name} = {text}" for name, text in (kept | values).items()),
        ]
        idle = self._idle(values, environments)
        return "".join(
            f"{each.text}\n"
            for each in [*self.file_statements, *self.param_statements(), *_parse(last)]
            if not (isinstance(each, Assignment) and each.name in idle)
        )

    def param_statements(self) -> list[Statement]:
        return _parse(self.gin_params)

    def identity(self) -> dict[str, Any]:
        """What must stay as it is for trials to be comparable. It is the same on every machine."""
        return {
            "the algorithms": list(self.varied),
            "--vary": sorted(f"{name}={values}" for name, values in self.space.items()),
            "--env_name": list(self.environments),
            "--seeds": list(self.seeds),
            GIN_FILES: [each.text for each in self.file_statements],
            "--gin_param": [each.text for each in self.param_statements()],
            "the other flags": {k: v for each in self.overrides.values() for k, v in each.items()}
            | ({"objective": self.objective} if self.objective else {}),
        }

    def environment_folder(self, environment: str) -> str:
        """Below its trial's folder."""
        names = [re.sub(r"[^\w-]+", "-", name) for name in self.environments]
        index = self.environments.index(environment)
        is_clear = [name.lower() for name in names].count(names[index].lower()) == 1
        return names[index] if is_clear else f"{names[index]}-{index + 1}"

    def _kinds(self, values: Values, environments: Sequence[str]) -> list[Kind]:
        """A name that `values` leaves out has no effect, so any value of it matches."""
        return [
            each
            for each in self.kinds
            if each.environment in environments
            and all(values.get(name, text) == text for name, text in each.values.items())
        ]

    def _idle(self, values: Values, environments: Sequence[str]) -> frozenset[str]:
        return idle_in_all(self._kinds(values, environments))


def idle_in_all(kinds: Sequence[Kind]) -> frozenset[str]:
    return frozenset.intersection(*(each.idle for each in kinds)) if kinds else frozenset()


def algorithm_of(values: Values) -> str:
    return values[ALGORITHM].strip("'")


def describe(values: Values) -> str:
    settings = [f"{name} = {text}" for name, text in values.items() if name != ALGORITHM]
    return ", ".join([algorithm_of(values), *settings])


def _parse(texts: Sequence[str]) -> list[Statement]:
    return [
        each
        for text in texts
        for each in statements.parse(text.strip(), f"gin_param `{text}`", is_file=False)
    ]
