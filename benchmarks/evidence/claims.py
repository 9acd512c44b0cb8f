"""What is compared with what."""

import dataclasses
from typing import NamedTuple

import harness

from evidence.tasks import Arm, Task, preset


def without_rnd(arm: Arm) -> Arm:
    return arm.also("RndPpoAgent.use_rnd=False")


def rnd_against_ppo(name: str, *bindings: str) -> dict[str, Arm]:
    arm = preset(name, *bindings)
    return {"RND-PPO": arm, "PPO": without_rnd(arm)}


def deep_sea(size: int, steps: int, name: str, episodes_per_rollout: int) -> Task:
    arms = rnd_against_ppo(
        name,
        f"load_environment.env_kwargs={{'size': {size}}}",
        f"train_eval.rollout_length={episodes_per_rollout * (size + 1)}",
    )
    return Task(f"Deep Sea {size}", arms, 0.9, steps, steps // 20, episodes=1)


def ppo_against_sb3(name: str) -> dict[str, Arm]:
    return {"Our PPO": without_rnd(preset(name)), "Stable-Baselines3": Arm()}


def race(name: str, threshold: float, steps: int, interval: int) -> Task:
    """A task whose runs end at the threshold. Its arms come from the search."""
    return Task(name, {}, threshold, steps, interval, episodes=10, stops_at_threshold=True)


class Search(NamedTuple):
    task: Task
    agent: str
    arm: Arm
    settings: list[str]

    @property
    def name(self) -> str:
        return f"{self.task.name}, {self.agent}"


def searches(task: Task, name: str, lengths: tuple[int, int], greedy: bool = False) -> list[Search]:
    """Three values of what sets the size of a step, at each of two rollout lengths.

    For ACKTR that is the damping: on small networks, steps seldom reach the trust region's edge.
    Only continuous tasks are `greedy`: the likeliest discrete action of a policy that has learnt
    next to nothing can balance a pole by luck.
    """
    acktr = preset(name, f"train_eval.eval_greedy={greedy}")
    a2c = acktr._replace(gin_files=(*acktr.gin_files, "acktr/a2c.gin"))
    return [
        Search(
            task,
            agent,
            arm,
            [
                f"train_eval.rollout_length={length}, {setting}={size * factor:.2g}"
                for factor in (1, 3, 1 / 3)
                for length in lengths
            ],
        )
        for agent, arm, setting, size in (
            ("ACKTR", acktr.also("Kfac.kl_clip=0.03"), "Kfac.damping", 0.03),
            ("A2C", a2c, "tfa_ext.RMSprop.learning_rate", 2e-3),
        )
    ]


KFAC_SEARCHES = [
    *searches(race("CartPole-v1", 475, 200_000, 4096), "acktr/cartpole", (32, 8)),
    *searches(race("Acrobot-v1", -100, 200_000, 4096), "acktr/acrobot", (32, 8)),
    *searches(race("LunarLander-v3", 200, 1_000_000, 20_480), "acktr/lunar_lander", (64, 16)),
    *searches(race("Pendulum-v1", -250, 400_000, 8000), "acktr/continuous", (200, 25), greedy=True),
    *searches(
        race("InvertedDoublePendulum-v5", 9100, 400_000, 8000),
        "acktr/mujoco",
        (200, 25),
        greedy=True,
    ),
]
PONG = Task(
    "Pong",
    {
        "ACKTR": preset("acktr/atari"),
        "A2C": Arm(  # the rollout of OpenAI Baselines' A2C
            ("acktr/atari.gin", "acktr/a2c.gin"),
            ("train_eval.num_parallel_environments=16", "train_eval.rollout_length=5"),
            algorithm="acktr",
        ),
    },
    threshold=15,
    episodes=0,
    seeds=(11,),
    stops_at_threshold=True,
    stops_after=2_200_000,
)
MONTEZUMA = preset("rnd/montezuma")
CONTROL = MONTEZUMA._replace(num_seeds=3)


def tuned_tasks() -> list[Task]:
    """The tasks for which `tuning.py` has found both agents' settings."""
    winners, tasks = harness.Results("tuning/winners"), {}
    for search in KFAC_SEARCHES:
        if search.name in winners:
            task = tasks.setdefault(search.task.name, dataclasses.replace(search.task, arms={}))
            task.arms[search.agent] = search.arm.also(*winners[search.name])
    return [task for task in tasks.values() if len(task.arms) == 2]


def check(name: str, agent: str, file: str, threshold: float) -> Task:
    return Task(name, {agent: preset(file)}, threshold, episodes=50, seeds=(11, 12, 13))


CLAIMS = {
    "presets": [
        check("CartPole-v1", "RND-PPO", "rnd/cartpole", 475),
        check("Pendulum-v1", "RND-PPO", "rnd/continuous", -250),
        check("CartPole-v1", "ACKTR", "acktr/cartpole", 475),
        check("Acrobot-v1", "ACKTR", "acktr/acrobot", -100),
        check("Pendulum-v1", "ACKTR", "acktr/continuous", -250),
    ],
    "memory": [
        Task(
            "HiddenCue-v0",
            {
                "GRU": preset("rnd/hidden_cue"),
                "Feed-forward": preset("rnd/hidden_cue", "RndPpoAgent.use_rnns=False"),
            },
            threshold=0.9,
            interval=1536,
            episodes=200,
            seeds=(16, 17, 18, 19, 20),
        )
    ],
    "ppo": [
        Task("CartPole-v1", ppo_against_sb3("rnd/cartpole"), 475, 100_000, 4096),
        Task("Acrobot-v1", ppo_against_sb3("rnd/acrobot"), -100, 200_000, 8192),
        Task("LunarLander-v3", ppo_against_sb3("rnd/lunar_lander"), 200, 1_000_000, 49_152),
        Task("Pendulum-v1", ppo_against_sb3("rnd/pendulum"), -250, 100_000, 4096),
    ],
    "kfac": [*tuned_tasks(), PONG],
    "rnd": [
        deep_sea(10, 60_000, "rnd/deep_sea", 2),
        deep_sea(20, 490_000, "rnd/deep_sea", 2),
        deep_sea(30, 1_400_000, "rnd/deep_sea_large", 1),
        deep_sea(40, 2_000_000, "rnd/deep_sea_large", 1),
        Task("MountainCar-v0", rnd_against_ppo("rnd/mountain_car"), -150, 300_000, 20_480),
        Task(
            "MountainCar, paid at the flag",
            rnd_against_ppo(
                "rnd/mountain_car",
                "load_environment.wrappers=['evidence.wrappers.RewardOnlyAtGoal']",
            ),
            threshold=0.9,
            steps=150_000,
            interval=10_240,
        ),
        Task("MiniGrid-MultiRoom-N4-S5-v1", rnd_against_ppo("rnd/multi_room"), 0.5, episodes=0),
        Task("MiniGrid-KeyCorridorS3R2-v0", rnd_against_ppo("rnd/minigrid"), 0.5, episodes=0),
    ],
    "montezuma": [
        Task(
            "Montezuma's Revenge",
            {
                "The preset": MONTEZUMA,
                "No bonus": without_rnd(CONTROL),
                "RND alone": CONTROL._replace(num_seeds=1).also(
                    "RndBonus.pool=2", "RndPpoAgent.bonus=@RndBonus()"
                ),
                "Raw pixels": CONTROL.also("RndPpoAgent.pixels=None"),
            },
            threshold=250,
            steps=750_000,
            episodes=0,
            replays=10,
        )
    ],
}
