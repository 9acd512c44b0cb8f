"""What is compared with what."""

import dataclasses

from evidence import kfac
from evidence.tasks import PEER, SEEDS, Arm, Task, preset, untuned, without_rnd

DEFAULT = "RND-PPO"
_CONTROL_SEEDS = 3


def with_controls(arm: Arm, *of_the_paper: str) -> dict[str, Arm]:
    control = arm._replace(num_seeds=_CONTROL_SEEDS)
    return {
        DEFAULT: arm,
        "The count alone": control.under("rnd/count.gin"),
        "The paper's RND": control.under("rnd/paper.gin").also(*of_the_paper),
    }


def sparse(env_name: str, has_controls: bool = False) -> Task:
    """With the warm-up, it takes at most 300,000 steps."""
    arm, name = untuned(f"evidence.{env_name}-v0"), env_name.partition(":")[2]
    arms = {DEFAULT: arm}
    if has_controls:
        plain = without_rnd(arm)._replace(num_seeds=_CONTROL_SEEDS)
        arms = with_controls(arm) | {"No bonus": plain}
    return Task(name, arms, 0.9, 294_912, episodes=0, stops_at_threshold=True)


def shifted(env_name: str, threshold: float, agent: str) -> Task:
    def arm(offset: int) -> Arm:
        wrappers = (
            f"load_environment.wrappers=[('evidence.offsets.Offset', {{'offset': {offset}}})]"
        )
        plain = untuned(env_name, wrappers, algorithm="acktr" if agent == "ACKTR" else "rnd")
        return without_rnd(plain) if agent == "PPO" else plain

    arms = {f"Offset {offset}": arm(offset) for offset in (-1, 0, 10)}
    options = {"seeds": SEEDS[:1], "stops_at_threshold": True, "metric": "info/score"}
    return Task(
        f"{env_name.split(':')[-1]}, {agent}", arms, threshold, episodes=0, steps=300_000, **options
    )


def fetch(name: str, steps: int, seeds: int) -> Task:
    """It needs `pip install gymnasium-robotics "mujoco<3.3"`."""
    arms = {DEFAULT: untuned(f"gymnasium_robotics:Fetch{name}-v4")}
    options = {"seeds": SEEDS[:seeds], "metric": "info/is_success"}
    return Task(f"Fetch{name}", arms, 0.9, steps, episodes=0, **options)


def deep_sea(size: int) -> Task:
    arm = untuned("DeepSea-v0", f"load_environment.env_kwargs={{'size': {size}}}")
    arms = {DEFAULT: arm, "No bonus": without_rnd(arm)._replace(num_seeds=1)}
    options = {"seeds": (11, 12, 13), "stops_at_threshold": True}
    return Task(f"Deep Sea {size}", arms, 0.9, 294_912, 10_240, episodes=1, **options)


def dense(env_name: str, threshold: float, steps: int, seeds: int = 3) -> Task:
    arms = {DEFAULT: untuned(env_name), "No bonus": without_rnd(untuned(env_name))}
    return Task(env_name, arms, threshold, steps, episodes=0, seeds=SEEDS[:seeds])


def game(name: str, threshold: float, steps: int, seeds: int = 2) -> Task:
    arms = {DEFAULT: untuned(f"ALE/{name}-v5")}
    return Task(name, arms, threshold, steps, episodes=0, seeds=SEEDS[:seeds], shows_scenes=True)


def fine_steps(name: str) -> Task:
    """500,000 of the environment's own steps. It needs `pip install dm_control shimmy`."""
    arm = untuned(f"shimmy:dm_control/{name}-v0", "load_environment.action_repeat=4")
    tuned = arm.under("rnd/fine_steps.gin")
    arms = {DEFAULT: arm, "The preset": tuned, "The preset, no bonus": without_rnd(tuned)}
    return Task(name, arms, 400, 120_832, episodes=0, seeds=SEEDS[:3])


def pretrained(env_name: str) -> Task:
    """Each seed first explores a copy of the task that has no goal."""
    task = dataclasses.replace(sparse(env_name), seeds=SEEDS[:3])
    arm = task.arms[DEFAULT]
    free = arm.also("load_environment.env_kwargs={'pays': False}")
    arms = {
        DEFAULT: arm,
        "No bonus": without_rnd(arm),
        "ACKTR, no bonus": arm._replace(algorithm="acktr"),
    }
    first = Task(task.name, {"Exploring": free}, 1, 98_304, episodes=0, seeds=task.seeds)
    return dataclasses.replace(task, arms=arms, starts_from=first)


def ppo_against_sb3(name: str) -> dict[str, Arm]:
    return {"Our PPO": without_rnd(preset(name)), "Stable-Baselines3": Arm(algorithm=PEER)}


def montezuma() -> Task:
    """The paper's bonus has the default's pooled pixels and dense networks."""
    task = game("MontezumaRevenge", 250, 745_472, seeds=5)
    arm = task.arms[DEFAULT]
    on_ale = arm.also("load_environment.backend='ale'")
    arms = {DEFAULT: arm, "The same on ALE": on_ale._replace(num_seeds=_CONTROL_SEEDS)}
    return dataclasses.replace(task, arms=arms | with_controls(arm, "RndBonus.pool='auto'"))


DEEP_SEA = preset("dqn/deep_sea")
BALL = preset("efficientzero/bouncing_ball")


def default(algorithm: str, kind: str, env_name: str, *bindings: str) -> Arm:
    return preset(f"{algorithm}/{kind}", f"train_eval.env_name={env_name!r}", *bindings)


def dqn(name: str, threshold: float, steps: int, stops_at_threshold: bool = False) -> Task:
    """With the warm-up, `steps` stays within the round number above it."""
    arms, interval = {"DQN": default("dqn", "discrete", name)}, min(steps // 10, 10_000)
    options = {"seeds": SEEDS[:3], "stops_at_threshold": stops_at_threshold}
    return Task(name, arms, threshold, steps, interval, **options)


def atari_100k(game: str, threshold: float, kind: str = "atari") -> Task:
    arms = {"DQN": default("dqn", kind, f"{game}NoFrameskip-v4")}
    return Task(game, arms, threshold, 98_944, 50_000, episodes=8, seeds=(11, 12))


def maze(name: str, time_limit: int, backend: str = "envpool") -> Task:
    arm = untuned(f"MiniGrid-{name}-v0", f"load_environment.{backend=}")
    options = {"seeds": (12, 13, 14), "time_limit": time_limit}  # 11 was used to choose yields_at
    return Task(name, {DEFAULT: arm}, 0.9, 2_994_176, episodes=0, **options)


CLAIMS = {
    "dqn": [dqn("CartPole-v1", 475, 48_896)],
    "dqn_atari": [
        atari_100k("Freeway", 25),
        atari_100k("Breakout", 20),
        atari_100k("Boxing", 9, "atari_100k"),
    ],
    "dqn_races": [
        dqn("Acrobot-v1", -100, 198_912, stops_at_threshold=True),
        dqn("LunarLander-v3", 200, 198_912, stops_at_threshold=True),
        Task(
            "Deep Sea 20",
            {"DQN with RND": DEEP_SEA, "No bonus": DEEP_SEA.also("DqnAgent.bonus=None")},
            threshold=0.9,
            steps=80_000,
            interval=2016,
            episodes=1,
            seeds=SEEDS[:3],
            stops_at_threshold=True,
        ),
    ],
    "mazes": [
        maze("DoorKey-16x16", 2560),
        maze("ObstructedMaze-1Dlh", 288),
        maze("KeyCorridorS4R3", 480),
        maze("MultiRoom-N6", 120, backend="gymnasium"),
    ],
    "efficientzero": [
        Task(
            "CartPole-v1",
            {"EfficientZero": default("efficientzero", "discrete", "CartPole-v1")},
            threshold=475,
            interval=1024,
            seeds=(11, 12, 13),
            stops_at_threshold=True,
            stops_after=18_944,
        ),
        Task(
            "BouncingBall-v0",
            {
                "EfficientZero": BALL,
                "No consistency loss": BALL.also("EfficientZeroAgent.consistency_coefficient=0.0"),
                "DQN": default(
                    "dqn", "discrete", "BouncingBall-v0", "DqnAgent.anneal_learning_rate=False"
                ),
            },
            threshold=0.4,
            interval=1024,
            episodes=200,
            seeds=(11, 12, 13),
            stops_at_threshold=True,
            stops_after=12_288,
        ),
    ],
    "acktr": kfac.acktr_tasks(),
    "acktr_pong": [kfac.PONG],
    "ppo_kfac": kfac.ppo_tasks(),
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
    "sparse": [
        sparse("sparse:PointMaze", has_controls=True),
        sparse("sparse:PixelKey"),
        sparse("held_out:Rover"),
        sparse("held_out:Switches"),
        sparse("held_out:Courier", has_controls=True),
    ],
    "offsets": [
        shifted(env_name, threshold, agent)
        for env_name, threshold in (
            ("evidence.offsets:Sign-v0", 17),
            ("evidence.offsets:Dock-v0", 35),
            ("Pendulum-v1", -250),
        )
        for agent in ("PPO", DEFAULT, "ACKTR")
    ],
    "robotics": [fetch("Reach", 94_208, seeds=3), fetch("Push", 1_994_752, seeds=1)],
    "pretraining": [pretrained("sparse:PointMaze"), pretrained("sparse:PixelKey")],
    "deep_sea": [deep_sea(20), deep_sea(30), deep_sea(40)],
    "dense": [
        dense("CartPole-v1", 475, 100_000),
        dataclasses.replace(
            dense("MountainCarContinuous-v0", 90, 100_000),
            arms={DEFAULT: untuned("MountainCarContinuous-v0")},
        ),
        dense("LunarLander-v3", 200, 500_000),
        dense("Hopper-v5", 2383, 1_000_000),
        dense("ALE/Pong-v5", 15, 2_000_000, seeds=1),
    ],
    "fine_steps": [fine_steps("cartpole-swingup_sparse"), fine_steps("pendulum-swingup")],
    "montezuma": [montezuma()],
    "montezuma_long": [game("MontezumaRevenge", 2500, 5_000_000)],
    "games": [game("Venture", 400, 2_000_000), game("Freeway", 25, 2_000_000)],
}
