"""Which settings trained which steps, and which changes a resumed run may make."""

import dataclasses
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tfa_ext.environments.atari.protocol import EMULATORS
from tfa_ext.errors import ConfigError
from tfa_ext.run_folder.migrations import FORMER_DIGEST

_OF_THE_COMMAND = ("train_eval.root_dir", "train_eval.dry_run")
# These change the weights by rounding at most. The budget only decides how many steps follow.
_OPERATIONAL = (
    *("train_eval.num_environment_steps", "train_eval.num_threads", "train_eval.num_devices"),
    *("train_eval.*_interval_*", "train_eval.keep_checkpoints", "train_eval.memory_limit_gb"),
    *("train_eval.stall_timeout_secs", "load_environment.num_*", "*.chunk_size"),
    "train_eval.device",
)
_OF_AN_EVALUATION = (
    "train_eval.eval_greedy",
    "train_eval.eval_env_*",
    "train_eval.max_eval_episode_steps",
    "eval_task.*",
)
_EVALUATING = (*_OF_AN_EVALUATION, "train_eval.num_eval_episodes", "train_eval.eval_on_*")
_OF_THE_TASK = (
    *("load_environment.env_kwargs", "load_environment.wrappers", "load_environment.backend"),
    *("load_environment.max_episode_steps", "load_environment.action_repeat"),
    *("load_environment.reset_options", "AtariProtocol.*", "task.*"),
)
_OF_THE_FIRST_WEIGHTS = ("train_eval.init_from", "*.initial_log_std", "*.value_gain")
_OF_THE_WARM_UP = ("*.warm_up_steps",)
# With another value of these, the weights would mean something else.
_OF_THE_NETWORK = (
    *("ActorCriticNetwork.*", "Preprocessing.*", "NetworkPair.*", "StandardizedPixels.*"),
    *("DqnNetwork.*", "DqnAgent.head", "DqnAgent.value_range", "WorldModel.*"),
)
_OF_THE_RUN = ("train_eval.algorithm", "train_eval.env_name", "train_eval.random_seed")
# Two objects that were made alike can differ in their digests, so these refuse nothing.
_OBJECTS = ("object.*",)
_BACKEND = "load_environment.backend"
_TASKS = ("task.", "eval_task.")
_CHECKS = ("Preprocessing.read_as",)  # a stored run may need it to go on


class Setup(NamedTuple):
    """What a run trains with.

    Attributes:
        settings: The text of each setting's value, by its gin name. A Python object is described
            under `object.<name>`.
        task: `EnvironmentInfo.task`, if it is known.
        eval_task: The same of the evaluations, if they have an environment of their own.
        spaces: What the network's inputs and outputs mean, if that is known.
    """

    settings: dict[str, str]
    task: dict[str, str] | None = None
    eval_task: dict[str, str] | None = None
    spaces: dict[str, str] | None = None


class Difference:
    """How one setup differs from an earlier one. A part of the task is named `task.<key>`."""

    def __init__(self, before: Setup, now: Setup) -> None:
        self._now = _named(now, before)
        self._before = _with_todays_digests(_named(before, now), self._now)
        # Another setting that only one has belongs to a part that some changed setting chose.
        self.names = [
            name
            for name in sorted(self._before.keys() | self._now.keys())
            if (name.startswith(_TASKS) or (name in self._before and name in self._now))
            and _plain(self._before.get(name)) != _plain(self._now.get(name))
        ]

    @property
    def of_the_task(self) -> list[str]:
        return self._among(_OF_THE_TASK, self._emulators)

    @property
    def of_the_scores(self) -> list[str]:
        """Those after which a score cannot be compared with an earlier one."""
        return self._among((*_OF_THE_TASK, *_OF_AN_EVALUATION), self._emulators)

    @property
    def of_evaluating(self) -> list[str]:
        return self._among(_EVALUATING)

    @property
    def of_the_network(self) -> list[str]:
        """Those that give the same weights another meaning."""
        return self._among(_OF_THE_NETWORK, (*_OF_THE_FIRST_WEIGHTS, *_OF_THE_WARM_UP, *_CHECKS))

    @property
    def makes_another_run(self) -> bool:
        return bool(self.of_the_network or self._among(_OF_THE_RUN))

    @property
    def _emulators(self) -> tuple[str, ...]:
        """Atari's all play the same game."""
        backends = {each.get(_BACKEND) for each in (self._before, self._now)}
        return (_BACKEND,) if backends <= set(map(repr, ("gymnasium", *EMULATORS))) else ()

    def lines(self, names: list[str]) -> list[str]:
        return [
            f"{name} was {self._before.get(name, 'not set')} and is now "
            f"{self._now.get(name, 'not set')}."
            for name in names
        ]

    def refuse_unused(self, env_steps: int, budget: int) -> None:
        """Raises for a change that a run at `env_steps` would record and never use."""
        early = self._among(_OF_THE_FIRST_WEIGHTS + (_OF_THE_WARM_UP if env_steps else ()))
        if early:
            raise self._refusal("is past its start, where these would act", early, "Leave them out")
        training = self._among(("*",), (*_OPERATIONAL, *_EVALUATING, *_CHECKS, *_OBJECTS))
        if training and env_steps >= budget:
            cause = f"has spent its budget at {env_steps:,} steps, so these would train none"
            raise self._refusal(cause, training, "Raise --num_environment_steps to go on with them")

    def record(self, env_steps: int) -> dict[str, Any]:
        """An entry of `History.changes`."""
        names = sorted({*self.names, *(self._before.keys() ^ self._now.keys())})
        return {
            "env_steps": env_steps,
            "before": {name: self._before.get(name) for name in names},
            "after": {name: self._now.get(name) for name in names},
        }

    def _among(self, patterns: tuple[str, ...], but_not: tuple[str, ...] = ()) -> list[str]:
        return [x for x in self.names if _matches(x, patterns) and not _matches(x, but_not)]

    def _refusal(self, cause: str, names: list[str], fix: str) -> ConfigError:
        listed = "".join(f"  {line}\n" for line in self.lines(names))
        return ConfigError(
            f"The run in this folder {cause}:\n{listed}{fix}, or choose a new --root_dir.", *names
        )


@dataclasses.dataclass
class History:
    """A run's record. A resumed run's new setup enters it only once the run has used it.

    Attributes:
        setup: That of the newest steps.
        changes: For each resumption that changed anything, the `env_steps` from which it applied,
            and the text of each changed value `before` and `after`.
    """

    setup: Setup
    changes: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def adopt(self, setup: Setup, env_steps: int, has_begun: bool) -> None:
        """A setup that took no step, not even of a warm-up, leaves no trace."""
        difference = Difference(self.setup, setup)
        if difference.names and has_begun:
            self.changes.append(difference.record(env_steps))
        self.setup = setup


def _named(setup: Setup, other: Setup) -> dict[str, str]:
    """Leaves out macros, whose values show in the settings that use them."""
    named = {x: text for x, text in setup.settings.items() if "." in x}
    if setup.task is not None and other.task is not None:
        named |= {f"task.{key}": text for key, text in setup.task.items()}
    choices = [f"train_eval.eval_env_{x}" for x in ("name", "kwargs", "reset_options")]
    is_same_choice = all(setup.settings.get(x) == other.settings.get(x) for x in choices)
    if setup.eval_task and other.eval_task and is_same_choice:  # else those settings say it all
        named |= {f"eval_task.{key}": text for key, text in setup.eval_task.items()}
    return {name: text for name, text in named.items() if name not in _OF_THE_COMMAND}


def _with_todays_digests(before: dict[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """A digest of code as it was once compiled cannot be made again, so it is taken on trust."""
    for name in [name for name, text in before.items() if text.endswith(FORMER_DIGEST)]:
        if before[name] == now.get(name):
            continue
        is_of_source = re.search(r"[# ]s[\da-f]{7}$", now.get(name, ""))
        before[name] = now[name] if is_of_source else before[name].removesuffix(FORMER_DIGEST)
    return before


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    unscoped = name if name.startswith(_TASKS) else name.rpartition("/")[2]
    return any(fnmatchcase(unscoped, pattern) for pattern in patterns)


def _plain(text: str | None) -> object:
    """A list and a tuple of the same values are the same setting, and so are 1 and 1.0."""
    if text is None:
        return None
    try:
        return float(text) if text != "nan" else text
    except ValueError:
        return text.replace("[", "(").replace("]", ")").replace(",)", ")")
