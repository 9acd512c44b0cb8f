"""Kills one run fifty times at random moments, and checks each resumption.

The run saves after every rollout, so many kills land inside a save. They alternate between the
supervisor, the trainer and both.
"""

import json
import random
import tempfile
import time
from pathlib import Path

import harness
import psutil

from tfa_ext.reporting import run_files

KILLS, ROLLOUT = 50, 512
COMMAND = harness.ours(
    "acktr/cartpole.gin",
    "--num-timesteps=1e9",
    "--num_eval_episodes=1",
    "--num_parallel_environments=16",
    f"train_eval.rollout_length={ROLLOUT // 16}",
    "train_eval.checkpoint_interval_secs=0",
    "train_eval.log_interval_steps=1",
    "train_eval.eval_interval_steps=2048",
    "train_eval.max_eval_episode_steps=20",
)


def kill_once(root: Path, rng: random.Random, victims: slice, early: bool) -> bool:
    """Returns whether the kill landed inside a save."""
    process, log = harness.start(COMMAND, root), Path(f"{root}.log")
    try:
        sign = "Environment " if early else "steps/s"
        give_up = time.monotonic() + 300
        while sign not in log.read_text():
            assert process.poll() is None and time.monotonic() < give_up, log.read_text()
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 1))
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        for victim in family[victims][::-1]:
            victim.kill()
        process.wait(10)
        while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family):
            assert time.monotonic() < give_up, "a child outlived the run"
            time.sleep(0.02)
    finally:
        process.kill()
    assert "Warning" not in log.read_text() and "Traceback" not in log.read_text(), log.read_text()
    return any(root.rglob(".*.partial")) or any(root.glob(".*.old"))


def check_metrics(root: Path) -> int:
    """Every rollout must be logged exactly once. Returns the step count."""
    steps = [record["env_steps"] for record in run_files.read_metrics(root)]
    assert steps == [ROLLOUT * (i + 1) for i in range(len(steps))], steps
    return ROLLOUT * len(steps)


def main() -> None:
    rng, during_save = random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "run"
        for count in range(KILLS):
            victims = (slice(1), slice(1, 2), slice(2))[count % 3]
            during_save += kill_once(root, rng, victims, early=count % 5 == 0)
            print(f"kill {count + 1}: {check_metrics(root):,} steps", flush=True)
        budget = check_metrics(root) + 2 * ROLLOUT
        last = harness.measure([*COMMAND, f"--num-timesteps={budget}"], root)
        assert check_metrics(root) == budget and last.summary["status"] == "finished"
        for line in (root / run_files.METRICS).read_text().splitlines():
            json.loads(line)
    text = (
        f"{KILLS} SIGKILLs, {during_save} of them inside a save, were each followed by a clean "
        f"resumption. The run's {len(last.metrics):,} metric lines have no gap and no repeat.\n"
    )
    harness.publish("results.md", "kills", text)


if __name__ == "__main__":
    main()
