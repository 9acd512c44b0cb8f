"""What larger rollouts, a longer run and supervision cost.

Run it on an idle machine.
"""

import json
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import harness
import psutil

from tfa_ext.supervision import phases

BASE = (4, 32)


def cost(envs: int, length: int) -> tuple[float, int]:
    """Seconds per rollout and update, and peak bytes, of RND-PPO on Atari."""
    steps = envs * length
    run = harness.measure(
        harness.ours(
            "rnd/atari.gin",
            *harness.NATURE_RND,
            f"--num_parallel_environments={envs}",
            f"--num-timesteps={max(3 * steps, 1536)}",
            "--num_eval_episodes=0",
            f"train_eval.rollout_length={length}",
            "train_eval.log_interval_steps=1",
            "RndBonus.warm_up_steps=1",
        )
    )
    return steps / run.steps_per_sec(), run.peak_bytes


def supervision() -> str:
    """CartPole has the most steps a second, so it pays the most for reporting each of them."""
    command = harness.ours(
        "rnd/cartpole.gin", "--nouse_rnd", "--num-timesteps=1e9", "--num_eval_episodes=0"
    )
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "run"
        process = harness.start(command, root)
        try:
            while "steps/s" not in Path(f"{root}.log").read_text():
                assert process.poll() is None
                time.sleep(0.2)
            supervisor = psutil.Process(process.pid)
            before = sum(supervisor.cpu_times()[:2])
            time.sleep(10)
            watching = (sum(supervisor.cpu_times()[:2]) - before) / 10
            lines = (root / "metrics.jsonl").read_text().splitlines()[1:-1]
        finally:
            process.terminate()
            process.wait()
    rate = statistics.median(json.loads(line)["steps_per_sec"] for line in lines)

    def enter_phase() -> None:
        with phases.phase("train"):
            pass

    poll = min(timeit.repeat(lambda: phases.poll(3), number=10**5)) / 10**5
    phase = min(timeit.repeat(enter_phase, number=10**4)) / 10**4
    reporting = rate * (poll * 17 / 16 + phase * 2 / 2048)  # 16 environments, rollouts of 2,048
    return (
        f"At {rate:,.0f} CartPole steps/s, supervision costs {watching + reporting:.1%}: the "
        f"supervisor takes {watching:.1%} of a core, and the trainer {reporting:.1%} of its "
        f"time to report progress ({poll * 1e9:.0f} ns a step).\n"
    )


def steadiness() -> str:
    """The command on which stable-baselines' ACKTR slowed to a halt."""
    flags = ("--env=SpaceInvadersNoFrameskip-v4", "--num-timesteps=50000")
    run = harness.measure(harness.ours("acktr", *flags))
    second, last = run.steps_per_sec(0.25, 0.5), run.steps_per_sec(0.75, 1)
    return (
        f"`tfa-ext acktr {' '.join(flags)}` runs its second quarter at {second:,.0f} steps/s and "
        f"its last at {last:,.0f}, and peaks at {harness.gib(run.peak_bytes)} GiB.\n"
    )


def main() -> None:
    _, fixed = cost(1, 4)  # next to nothing, so its peak is the memory that does not vary
    rows, base = [], None
    for envs, length in (BASE, (10 * BASE[0], BASE[1]), (BASE[0], 10 * BASE[1])):
        secs, peak = cost(envs, length)
        base = base or (secs, peak - fixed)
        variable = f"{(peak - fixed) / 2**20:.0f} MiB ({(peak - fixed) / base[1]:.1f}×)"
        rows.append([f"{envs} × {length}", f"{secs:.2f} s ({secs / base[0]:.1f}×)", variable])
    header = ["Games × rollout", "Time per iteration", "Peak above that of 1 × 4"]
    harness.publish(
        "results.md",
        "scaling",
        "\n".join([harness.table(header, rows), steadiness(), supervision()]),
    )


if __name__ == "__main__":
    main()
