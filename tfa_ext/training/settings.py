"""The settings of the loop, under the gin name `train_eval`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gin

from tfa_ext import algorithms, errors
from tfa_ext.supervision.status import DEFAULT_STALL_TIMEOUT_SECS

DEFAULT_ENV_NAME = "LunarLander-v2"
EVAL_ENVIRONMENT = tuple(f"train_eval.eval_env_{x}" for x in ("name", "kwargs", "reset_options"))

_MINIMA = {
    "num_environment_steps": 1,
    "num_parallel_environments": 1,
    "rollout_length": 1,
    "random_seed": 0,
    "num_eval_episodes": 0,
    "log_interval_steps": 1,
    "keep_checkpoints": 2,
    "num_devices": 1,
    "search_steps": 0,
}
_OPTIONAL_COUNTS = ("eval_interval_steps", "max_eval_episode_steps", "num_threads")


@gin.configurable("train_eval", module="tfa_ext")
@dataclasses.dataclass
class Settings:
    """Each field is described in docs/configuration.md."""

    root_dir: Any = None
    algorithm: str = "rnd"
    agent: Callable[..., Any] | None = None
    env_name: Any = DEFAULT_ENV_NAME
    num_environment_steps: int = 1_000_000
    num_parallel_environments: int = 8
    rollout_length: int = 128
    random_seed: int = 0
    num_eval_episodes: int = 10
    eval_interval_steps: int | None = None
    eval_env_name: Any = None
    eval_env_kwargs: Mapping[str, Any] | None = None
    eval_env_reset_options: Mapping[str, Any] | None = None
    eval_on_training_env: bool = False
    eval_greedy: bool = True
    max_eval_episode_steps: int | None = None
    log_interval_steps: int = 2048
    checkpoint_interval_secs: float = 120.0
    keep_checkpoints: int = 3
    init_from: Any = None
    search_steps: int = 0
    route: Any = None
    memory_limit_gb: float | None = None
    stall_timeout_secs: float = DEFAULT_STALL_TIMEOUT_SECS
    num_threads: int | None = None
    device: str = "auto"
    num_devices: int = 1
    precision: str = "float32"
    dry_run: bool = False
    num_epochs: int | None = None
    use_rnd: bool | None = None
    use_rnns: bool | None = None

    def __post_init__(self) -> None:
        counts = _MINIMA | {name: 1 for name in _OPTIONAL_COUNTS if getattr(self, name) is not None}
        for name, minimum in counts.items():
            setattr(
                self, name, errors.check_int(f"train_eval.{name}", getattr(self, name), minimum)
            )
        if self.random_seed >= 2**32:
            raise errors.refuse("train_eval.random_seed", self.random_seed, "a number below 2**32")
        errors.check_choice("train_eval.algorithm", self.algorithm, algorithms.TABLE)
        if self.agent is not None and not callable(self.agent):
            wanted = "an agent's class, not an instance: @MyAgent, without brackets, in gin"
            raise errors.refuse("train_eval.agent", self.agent, wanted)
        errors.check_choice("train_eval.device", self.device, ("auto", "cpu", "gpu"))
        errors.check_choice("train_eval.precision", self.precision, ("float32", "bfloat16"))
        errors.check_bool("train_eval.eval_greedy", self.eval_greedy)
        errors.check_bool("train_eval.dry_run", self.dry_run)
        errors.check_float("train_eval.checkpoint_interval_secs", self.checkpoint_interval_secs)
        errors.check_float("train_eval.stall_timeout_secs", self.stall_timeout_secs, low_open=True)
        for name in ("eval_env_kwargs", "eval_env_reset_options"):
            if not isinstance(value := getattr(self, name), Mapping | None):
                raise errors.refuse(f"train_eval.{name}", value, "a dict such as {'size': 10}")
        sharing = "train_eval.eval_on_training_env"
        if errors.check_bool(sharing, self.eval_on_training_env) and self.evaluates_elsewhere:
            raise errors.refuse(sharing, True, "False, or leave the eval_env_* settings unset")
        if self.memory_limit_gb is not None:
            errors.check_float("train_eval.memory_limit_gb", self.memory_limit_gb, low_open=True)
        if self.root_dir is not None or not self.dry_run:
            self.root_dir = _folder("root_dir", self.root_dir)
        if self.init_from is not None:
            self.init_from = _folder("init_from", self.init_from)
        if self.route is not None:
            self.route = _folder("route", self.route, "a file, such as runs/search/route.npz")

    @property
    def uses_saved_states(self) -> bool:
        return bool(self.search_steps or self.route)

    @property
    def steps_per_rollout(self) -> int:
        return self.num_parallel_environments * self.rollout_length

    @property
    def steps_between_evaluations(self) -> int:
        usual = max(self.num_environment_steps // 10, 10 * self.steps_per_rollout)
        return self.eval_interval_steps or usual

    @property
    def evaluates_elsewhere(self) -> bool:
        own = (self.eval_env_name, self.eval_env_kwargs, self.eval_env_reset_options)
        return any(each is not None for each in own)

    @property
    def num_eval_environments(self) -> int:
        most = 0 if self.eval_on_training_env else 16
        return min(self.num_eval_episodes, self.num_parallel_environments, most)


def _folder(name: str, value: Any, wanted: str = "a folder, such as runs/first") -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise errors.refuse(f"train_eval.{name}", value, wanted)
    return Path(os.path.expanduser(value)).absolute()
