"""What `--vary` says: the settings of a sweep, and the values that each may take."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from tfa_ext.configuration import statements
from tfa_ext.configuration.statements import Assignment
from tfa_ext.errors import ConfigError

_FORMS = (
    "Write Name.setting=[1e-3, 3e-4] for a list of values as gin takes them, or a range as "
    "Name.setting=log(1e-4, 1e-2), linear(0.9, 0.99) or integers(2, 10)."
)
_NUMBERS = re.compile(r"[-+\d.e, ()\[\]]+")
_SET_BY_THE_SWEEP = {
    "algorithm": "Name several, as in `tfa-ext sweep rnd,acktr`.",
    "env_name": "Give several as --env_name=CartPole-v1,Acrobot-v1.",
    "random_seed": "Give several as --seeds=1,2,3.",
    "root_dir": "Each run gets a folder below --root_dir.",
    "num_threads": "--jobs decides each run's share of the cores.",
    "memory_limit_gb": "--jobs decides each run's share of the memory.",
    "dry_run": "Give --dry_run.",
}


@dataclasses.dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]  # each value in gin's syntax

    def __str__(self) -> str:
        return f"[{', '.join(self.texts)}]"

    @property
    def examples(self) -> Sequence[str]:
        return self.texts

    @property
    def can_switch_parts(self) -> bool:
        """Whether the value may decide which other settings a run uses. Sizes and rates do not."""
        return not all(text not in ("0", "0.0") and _NUMBERS.fullmatch(text) for text in self.texts)

    def suggest(self, trial: Any, name: str) -> str:
        return trial.suggest_categorical(name, self.texts)


@dataclasses.dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float
    can_switch_parts = False

    def __str__(self) -> str:
        return f"{self.kind}({self.low!r}, {self.high!r})"

    @property
    def examples(self) -> Sequence[str]:
        return repr(self.low), repr(self.high)

    def suggest(self, trial: Any, name: str) -> str:
        if self.kind == "integers":
            return str(trial.suggest_int(name, int(self.low), int(self.high)))
        value = trial.suggest_float(name, self.low, self.high, log=self.kind == "log")
        # Few enough digits to read in a legend, and enough to cut the range into a hundred parts.
        size = max(abs(self.low), abs(self.high))
        digits = 3 + max(0, round(math.log10(size / (self.high - self.low))))
        return repr(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


Space = dict[str, Choices | Range]


def parse(flags: Sequence[str]) -> Space:
    space: Space = {}
    for flag in flags:
        name, _, text = (part.strip() for part in flag.partition("="))
        owner, _, argument = name.rpartition(".")
        if owner.endswith("train_eval") and argument in _SET_BY_THE_SWEEP:
            raise ConfigError(f"{name} cannot be varied. {_SET_BY_THE_SWEEP[argument]}")
        if name in space:
            raise ConfigError(f"{name} is varied twice. Put all its values in one list.")
        try:
            if not re.fullmatch(r"[\w./]+", name):
                raise ValueError("it does not start with a setting's name")
            space[name] = _values(text)
        except ValueError as error:
            raise ConfigError(f"Cannot read --vary={flag!r}: {error}. {_FORMS}") from error
    return space


def _values(text: str) -> Choices | Range:
    kind, rest = re.fullmatch(r"(log|linear|integers|)(.*)", text, re.S).groups()  # type: ignore[union-attr]
    try:
        parsed = statements.parse(f"values = {rest}", "--vary")
    except ConfigError as error:
        raise ValueError("gin does not understand it") from error
    values: Any = (
        parsed[0].value if len(parsed) == 1 and isinstance(parsed[0], Assignment) else None
    )
    if not isinstance(values, tuple if kind else list) or not values:
        raise ValueError("it gives neither a list nor a range")
    if not kind:
        texts = tuple(map(repr, values))
        if len(set(texts)) < len(texts):
            raise ValueError("a value stands twice")
        return Choices(texts)
    number_types = (int,) if kind == "integers" else (int, float)
    if len(values) != 2 or not all(type(end) in number_types for end in values):
        raise ValueError(f"{kind} takes two {'whole ' * (kind == 'integers')}numbers")
    low, high = values
    if not (0 if kind == "log" else -math.inf) < low < high < math.inf:
        raise ValueError("the ends must rise, and for log be above 0")
    return Range(kind, low, high)
