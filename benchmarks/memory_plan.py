"""Compares the memory plan with the measured peak, and writes the table in docs/memory.md.

Delete benchmarks/results/memory_plan.json to measure again. An argument runs only the rows with it.
"""

import sys

import harness
from harness import gib, ours

PICTURES = "--env=fault_envs:Pictures-v0"
RAW = ("Preprocessing.size=None", "Preprocessing.grayscale=False")
BREAKOUT, CAPACITY = "--env=BreakoutNoFrameskip-v4", 1280
SHORT_EVAL = "train_eval.max_eval_episode_steps=200"


def sized(envs: int, length: int, rollouts: int) -> tuple[str, ...]:
    return (
        f"--num_parallel_environments={envs}",
        f"train_eval.rollout_length={length}",
        f"--num-timesteps={envs * length * rollouts}",
        SHORT_EVAL,
    )


def episodes_of(length: int) -> str:
    return f"load_environment.env_kwargs={{'shape': (210, 160, 3), 'episode_length': {length}}}"


def wrapping(agent: str) -> tuple[str, ...]:
    """Twelve times a small capacity, with few updates so that it does not take long."""
    given = (f"ReplayBuffer.capacity={CAPACITY}", f"{agent}.updates_per_step=0.03")
    return (
        *given,
        f"--num-timesteps={12 * CAPACITY}",
        "train_eval.log_interval_steps=256",
        SHORT_EVAL,
    )


CNN = harness.NATURE_RND
CONFIGS = {
    "The Montezuma preset, 32 × 64": ours("rnd/montezuma.gin", *sized(32, 64, 3)),
    "The Montezuma preset, 32 × 256": ours("rnd/montezuma.gin", *sized(32, 256, 2)),
    "The Montezuma preset with the count too, 32 × 64": ours(
        "rnd/montezuma.gin",
        "RndPpoAgent.bonus=@BonusSum()",
        "BonusSum.parts=[@FactoredCountBonus(), @RndBonus()]",
        *sized(32, 64, 2),
    ),
    "RND-PPO, CartPole, 16 × 128": ours("rnd/cartpole.gin", *sized(16, 128, 5)),
    "PPO, CartPole, 512 × 512": ours(
        "rnd/cartpole.gin", "--nouse_rnd", "--num_epochs=1", *sized(512, 512, 2)
    ),
    "RND-PPO with K-FAC, CartPole, 16 × 128": ours(
        "rnd/cartpole.gin",
        "RndPpoAgent.optimizer=@Kfac",
        *sized(16, 128, 3),
    ),
    "RND-PPO, KeyCorridor, 64 × 64": ours("rnd/minigrid.gin", *sized(64, 64, 3)),
    "RND-PPO with a GRU, Pendulum, 16 × 128": ours(
        "rnd/continuous.gin", "--use_rnns", *sized(16, 128, 3)
    ),
    "PPO, LunarLander, 4 workers": ours(
        "rnd/lunar_lander.gin", "--nouse_rnd", "load_environment.num_workers=4", *sized(16, 128, 3)
    ),
    "PPO, convolutions, 8 × 64": ours("rnd/atari.gin", *CNN, "--nouse_rnd", *sized(8, 64, 3)),
    "PPO, convolutions, 16 × 128 in one chunk": ours(
        "rnd/atari.gin",
        *CNN,
        "--nouse_rnd",
        "--num_epochs=1",
        "RndPpoAgent.num_minibatches=1",
        "RndPpoAgent.chunk_size=2048",
        *sized(16, 128, 2),
    ),
    "PPO, CartPole, layers of 1,024": ours(
        "rnd/cartpole.gin",
        "--nouse_rnd",
        "--num_epochs=1",
        "RndPpoAgent.num_minibatches=1",
        "ActorCriticNetwork.hidden_sizes=(1024, 1024)",
        *sized(32, 128, 3),
    ),
    "RND-PPO, convolutions, 16 × 128": ours("rnd/atari.gin", *CNN, *sized(16, 128, 2)),
    "RND-PPO, convolutions, 16 × 64, limit 1.5 GiB": ours(
        "rnd/atari.gin", *CNN, "train_eval.memory_limit_gb=1.5", *sized(16, 64, 2)
    ),
    "RND-PPO, the paper's 128 × 128": ours("rnd/montezuma_paper.gin", *sized(128, 128, 2)),
    "RND-PPO, 210×160 images, episodes of 10": ours(
        "rnd", PICTURES, episodes_of(10), *sized(8, 64, 3)
    ),
    "RND-PPO, 210×160 images, endless episodes": ours(
        "rnd", PICTURES, episodes_of(10**9), *sized(8, 64, 3)
    ),
    "ACKTR, Acrobot, 16 × 32": ours("acktr/acrobot.gin", *sized(16, 32, 20)),
    "ACKTR with the bonus, Atari, 16 × 20": ours(
        "acktr/atari.gin", "AcktrAgent.bonus=@RndBonus()", *sized(16, 20, 12)
    ),
    "A2C, Atari, 32 × 20": ours("acktr/a2c.gin", "--env=PongNoFrameskip-v4", *sized(32, 20, 6)),
    "ACKTR, 224×240×3 images, default preprocessing": ours("acktr", PICTURES, *sized(16, 20, 12)),
    "ACKTR, 224×240×3 images as they are, 8 × 20": ours(
        "acktr/nature_cnn.gin", PICTURES, *RAW, *sized(8, 20, 12)
    ),
    "DQN, Atari": ours("dqn", BREAKOUT, "--num-timesteps=1024", SHORT_EVAL),
    "DQN, DrQ(ε)'s preset": ours("dqn/drq_100k.gin", "--num-timesteps=128", SHORT_EVAL),
    "DQN, Data-Efficient Rainbow's preset": ours(
        "dqn/der_100k.gin", "--num-timesteps=128", SHORT_EVAL
    ),
    "DQN, Rainbow's preset, a short warm-up": ours(
        "dqn/rainbow.gin", "--num-timesteps=512", "DqnAgent.warm_up_steps=1024", SHORT_EVAL
    ),
    "EfficientZero, Atari": ours("efficientzero", BREAKOUT, "--num-timesteps=4096", SHORT_EVAL),
    "EfficientZero, the paper's preset, 2 updates": ours(
        "efficientzero/paper_100k.gin",
        *("--num_parallel_environments=1", "--num-timesteps=2", "--num_eval_episodes=0"),
        "train_eval.log_interval_steps=1",
    ),
}
WRAPPING = {
    "DQN, Atari, a small buffer": ours("dqn", BREAKOUT, *wrapping("DqnAgent")),
    "EfficientZero, Atari, a small buffer": ours(
        "efficientzero", BREAKOUT, *wrapping("EfficientZeroAgent")
    ),
}
CONFIGS |= WRAPPING
SHOWN = (  # in the docs, beside the two whose plans are the closest and the furthest
    "The Montezuma preset, 32 × 64",
    "RND-PPO, the paper's 128 × 128",
    "DQN, Atari",
    "EfficientZero, Atari",
)


def main() -> None:
    results = harness.Results("memory_plan")
    for name, command in CONFIGS.items():
        if name not in results and "".join(sys.argv[1:]) in name:
            run = harness.measure(command)
            resident = [m["rss_bytes"] for m in run.metrics if m["env_steps"] >= 2 * CAPACITY]
            growth = {"growth": resident[-1] / resident[0] - 1} if name in WRAPPING else {}
            results[name] = {"peak": run.peak_bytes, "plan": run.summary["memory_plan"], **growth}
            print(name, gib(run.peak_bytes), gib(run.summary["planned_peak_bytes"]), flush=True)
    plans = {name: sum(results[name]["plan"].values()) for name in CONFIGS if name in results}
    excess = {name: plan / results[name]["peak"] - 1 for name, plan in plans.items()}
    ends = min(excess, key=excess.__getitem__), max(excess, key=excess.__getitem__)
    rows = [[x, gib(plans[x]), gib(results[x]["peak"])] for x in plans if x in (*SHOWN, *ends)]
    growths = " and ".join(f"{results[x]['growth']:+.1%}" for x in WRAPPING if x in results)
    text = (
        f"Over {len(plans)} configurations, the plan differs from the peak by "
        f"{excess[ends[0]]:+.0%} to {excess[ends[1]]:+.0%}.\n\n"
        f"{harness.table(['Configuration', 'Plan (GiB)', 'Peak (GiB)'], rows)}\n"
        "While a small replay buffer is overwritten ten times, the memory of DQN and EfficientZero "
        f"changes by {growths}.\n"
    )
    harness.publish("memory.md", "plan", text)


if __name__ == "__main__":
    main()
