"""How a comparison is described."""

import dataclasses
from typing import NamedTuple

SEEDS = (11, 12, 13, 14, 15)  # those used for tuning are 100 and up
PEER = "sb3"


class Arm(NamedTuple):
    """One side of a comparison. The algorithm `PEER` is Stable-Baselines3's PPO."""

    gin_files: tuple[str, ...] = ()
    bindings: tuple[str, ...] = ()
    num_seeds: int | None = None  # a control may take only the first few of its task's
    algorithm: str = "rnd"

    def under(self, *gin_files: str) -> "Arm":
        return self._replace(gin_files=(*self.gin_files, *gin_files))

    def also(self, *bindings: str) -> "Arm":
        return self._replace(bindings=(*self.bindings, *bindings))


@dataclasses.dataclass(frozen=True)
class Task:
    """`steps`, `interval` and `episodes` override each arm's own settings, unless they are None."""

    name: str
    arms: dict[str, Arm]
    threshold: float
    steps: int | None = None
    interval: int | None = None  # steps between evaluations
    episodes: int | None = 16  # in an evaluation; with 0, curves show the training return
    seeds: tuple[int, ...] = SEEDS
    threads: int = 1  # fixed, because the count changes rounding, and so a seed's result
    stops_at_threshold: bool = False
    stops_after: int | None = None  # steps; unlike `steps`, it leaves the rate's schedule alone
    shows_scenes: bool = False  # how many rooms the bonus told apart in training
    shows_kl: bool = False  # against its target, for an arm that has one and logs every update
    metric: str | None = None  # of the training episodes, in the place of their return
    time_limit: int | None = None  # of a MiniGrid maze, whose curves then show the success rate
    starts_from: "Task | None" = None  # of one arm, whose run with the same seed is `init_from`


class Job(NamedTuple):
    task: Task
    arm_name: str
    seed: int

    @property
    def arm(self) -> Arm:
        return self.task.arms[self.arm_name]

    @property
    def name(self) -> str:
        return f"{self.task.name}, {self.arm_name}, seed {self.seed}"

    @property
    def starts_from(self) -> "Job | None":
        first = self.task.starts_from
        return first and Job(first, next(iter(first.arms)), self.seed)


def jobs_of(task: Task) -> list[Job]:
    arms = task.arms.items()
    return [Job(task, name, seed) for name, arm in arms for seed in task.seeds[: arm.num_seeds]]


def preset(name: str, *bindings: str) -> Arm:
    return Arm((f"{name}.gin",), bindings, algorithm=name.partition("/")[0])


def untuned(env_name: str, *bindings: str, algorithm: str = "rnd") -> Arm:
    """With no gin file."""
    return Arm((), (f"train_eval.env_name={env_name!r}", *bindings), algorithm=algorithm)


def without_rnd(arm: Arm) -> Arm:
    return arm.also("RndPpoAgent.use_rnd=False")
