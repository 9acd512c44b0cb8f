"""What a sweep runs: its settings, its trials' gin files, and where each run goes."""

import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from tfa_ext import algorithms
from tfa_ext.configuration import files
from tfa_ext.sweeps.space import Choices, Space

ALGORITHM = "train_eval.algorithm"
Values = dict[str, str]  # one trial's algorithm and varied settings, in gin's syntax


@dataclasses.dataclass(frozen=True)
class Plan:
    """A trial is one algorithm with one value of each setting. It runs every environment and seed.

    `varied` says which names of `space` each algorithm takes.
    """

    varied: Mapping[str, Sequence[str]]
    space: Space
    environments: Sequence[str]
    seeds: Sequence[int]
    gin_files: Sequence[str]
    gin_params: Sequence[str]
    overrides: Mapping[str, Mapping[str, Any]]  # the flags' `train_eval` settings, by algorithm

    @property
    def runs(self) -> list[tuple[str, int]]:
        """Of one trial. Every environment comes before any second seed."""
        return [(name, seed) for seed in self.seeds for name in self.environments]

    def grid_size(self) -> int | None:
        """None if some setting is a range, which makes the sweep a search."""
        if not all(isinstance(values, Choices) for values in self.space.values()):
            return None
        counts = {name: len(values.examples) for name, values in self.space.items()}
        return sum(math.prod(counts[name] for name in names) for names in self.varied.values())

    def grid(self) -> list[Values]:
        """Every trial of a sweep that is no search."""
        return [
            {ALGORITHM: repr(algorithm), **dict(zip(names, texts, strict=True))}
            for algorithm, names in self.varied.items()
            for texts in itertools.product(*(self.space[name].examples for name in names))
        ]

    def suggest(self, trial: Any) -> Values:
        """Asks an Optuna trial, which gives the same answer each time."""
        values = {ALGORITHM: Choices(tuple(map(repr, self.varied))).suggest(trial, ALGORITHM)}
        names = self.varied[algorithm_of(values)]
        return values | {name: self.space[name].suggest(trial, name) for name in names}

    def included(self, algorithm: str) -> list[str]:
        """The gin files that were given, or else any preset of the one game that is played."""
        if self.gin_files or len(self.environments) != 1:
            return [files.label(files.find(name)) for name in self.gin_files]
        games = algorithms.TABLE[algorithm].games
        return [preset for game, preset in games.items() if game in self.environments[0]]

    def gin_text(self, values: Values) -> str:
        """All of a trial's settings but the seed, and the environment if there are several."""
        algorithm = algorithm_of(values)
        settings = dict(self.overrides[algorithm])
        if len(self.environments) == 1:
            settings["env_name"] = self.environments[0]
        lines = [
            *(f"include {name!r}" for name in self.included(algorithm)),
            *(text.strip() for text in self.gin_params),
            *(f"train_eval.{name} = {value!r}" for name, value in settings.items()),
            *(f"{name} = {text}" for name, text in values.items()),
        ]
        return "\n".join(lines) + "\n"

    def identity(self) -> dict[str, Any]:
        """What must stay as it is for trials to be comparable. It is the same on every machine."""
        paths = map(files.find, self.gin_files)
        return {
            "the algorithms": list(self.varied),
            "--vary": sorted(f"{name}={values}" for name, values in self.space.items()),
            "--env_name": list(self.environments),
            "--seeds": list(self.seeds),
            "--gin_file": [
                files.label(path)
                if files.is_preset(path)
                else f"a file with checksum {zlib.crc32(files.read_text(path).encode()):08x}"
                for path in paths
            ],
            "--gin_param": list(self.gin_params),
            "the other flags": {k: v for each in self.overrides.values() for k, v in each.items()},
        }

    def run_folder(self, environment: str, seed: int) -> str:
        """Below its trial's folder."""
        names = [re.sub(r"[^\w-]+", "-", name) for name in self.environments]
        index = self.environments.index(environment)
        is_clear = [name.lower() for name in names].count(names[index].lower()) == 1
        return f"{names[index]}{'' if is_clear else f'-{index + 1}'}/seed-{seed}"


def algorithm_of(values: Values) -> str:
    return values[ALGORITHM].strip("'")


def describe(values: Values) -> str:
    settings = [f"{name} = {text}" for name, text in values.items() if name != ALGORITHM]
    return ", ".join([algorithm_of(values), *settings])
