"""The comparisons that show whether K-FAC pays, and the searches that tune their rivals."""

import dataclasses
from typing import NamedTuple

import harness

from evidence.tasks import Arm, Task, untuned, without_rnd

ACKTR, A2C = "ACKTR", "Our A2C"
EACH_UPDATE = "train_eval.log_interval_steps=1"  # so that the KL of each is known
_SEARCH_STEPS = 150_000
_CONTROL = {  # the threshold, the budget, and about what a random policy gets
    "Acrobot-v1": (-100, 100_000, -500),
    "LunarLander-v3": (200, 400_000, -180),
    "Pendulum-v1": (-250, 150_000, -1230),
    "LunarLanderContinuous-v3": (100, 300_000, -210),
    "BipedalWalker-v3": (100, 400_000, -100),
    "Hopper-v5": (1500, 300_000, 20),
    "Walker2d-v5": (1500, 300_000, 0),
    "HalfCheetah-v5": (1500, 300_000, -280),
}
RANDOM_RETURNS = {name: own[2] for name, own in _CONTROL.items()}
_DISCRETE = ("Acrobot-v1", "LunarLander-v3")
_RACES = {  # the threshold and the budget
    "HalfCheetah-v5": (1000, 400_000),
    "Hopper-v5": (1000, 400_000),
    "MiniGrid-DoorKey-8x8-v0": (0.8, 600_000),
    "MiniGrid-KeyCorridorS3R2-v0": (0.7, 600_000),
}
_RATES = {"Adam": "tfa_ext.Adam.learning_rate", "K-FAC": "Kfac.learning_rate"}
PONG = Task(
    "Pong",
    {ACKTR: untuned("PongNoFrameskip-v4", EACH_UPDATE, algorithm="acktr")},
    threshold=18,
    shows_kl=True,
    episodes=0,
    steps=995_328,  # with the warm-up, under a million
    seeds=(12, 13, 14),
    stops_at_threshold=True,
)


class Search(NamedTuple):
    """Each of `settings` is added to the one arm of each task. Its bindings have commas between."""

    name: str
    tasks: list[Task]
    settings: list[str]


def _a2c(name: str) -> Arm:
    return untuned(name, algorithm="acktr").under("acktr/a2c.gin")


def _ppo(name: str, optimizer: str) -> Arm:
    """The mazes need the bonus."""
    arm = untuned(name, *["RndPpoAgent.optimizer=@Kfac"] * (optimizer == "K-FAC"))
    is_maze = name.startswith("MiniGrid")
    return arm.also("load_environment.backend='envpool'") if is_maze else without_rnd(arm)


def _race(name: str, arms: dict[str, Arm]) -> Task:
    return Task(name, arms, *_RACES[name], episodes=0, stops_at_threshold=True)


def _search_for_a2c(kind: str, *names: str) -> Search:
    """For continuous actions, these are the tasks and the budget that ACKTR was tuned on."""
    tasks = [Task(x, {A2C: _a2c(x)}, _CONTROL[x][0], _SEARCH_STEPS, episodes=0) for x in names]
    settings = [
        f"train_eval.rollout_length={length}, tfa_ext.RMSprop.learning_rate={rate}"
        for length in (8, 32)
        for rate in (7e-4, 2e-3, 6e-3)
    ]
    return Search(f"A2C, {kind}", tasks, settings)


SEARCHES = [
    _search_for_a2c("discrete", "LunarLander-v3"),
    _search_for_a2c("continuous", "LunarLanderContinuous-v3", "Hopper-v5", "HalfCheetah-v5"),
    *(
        Search(
            f"PPO with {optimizer}, {name}",
            [_race(name, {optimizer: _ppo(name, optimizer)})],
            [f"{setting}={rate}" for rate in (1e-3, 3e-3, 3e-4)],
        )
        for name in _RACES
        for optimizer, setting in _RATES.items()
    ),
]


def acktr_tasks() -> list[Task]:
    winners, tasks = harness.Results("tuning/winners"), []
    for name, (threshold, steps, _) in _CONTROL.items():
        arms = {
            ACKTR: untuned(name, EACH_UPDATE, algorithm="acktr"),
            "Our PPO": without_rnd(untuned(name)),
        }
        if tuned := winners.get(f"A2C, {'discrete' if name in _DISCRETE else 'continuous'}"):
            arms[A2C] = _a2c(name).also(*tuned)
        tasks.append(
            Task(name, arms, threshold, steps, episodes=0, seeds=(11, 12, 13), shows_kl=True)
        )
    return tasks


def ppo_tasks() -> list[Task]:
    """With the optimisers for which `tuning.py` has found a rate."""
    winners, tasks = harness.Results("tuning/winners"), []
    for name in _RACES:
        tuned = {x: winners.get(f"PPO with {x}, {name}") for x in _RATES}
        arms = {x: _ppo(name, x).also(*rate) for x, rate in tuned.items() if rate}
        tasks.append(dataclasses.replace(_race(name, arms), name=name.removeprefix("MiniGrid-")))
    return tasks
