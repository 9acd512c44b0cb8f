"""Counts the bytes that one update all-reduces, and predicts scaling from them.

Run speed.py first: the prediction starts from its steps/s.
"""

import tfa_ext  # selects Keras 2, so it comes before TensorFlow

# isort: split
import statistics
import tempfile
from typing import Any
from unittest import mock

import harness
import tensorflow as tf

from tfa_ext.compute.replicas import Replicas
from tfa_ext.state import size_in_bytes

WORKERS, BITS_PER_SEC = 8, (1e9, 1e10)
_NATURE = {"gin_file": ["rnd/atari.gin", "rnd/nature_cnn.gin", "rnd/paper.gin"]}
_QUARTER = ["RndBonus.warm_up_steps = 1", "RndBonus.update_proportion = 0.25"]
WORK = {  # the settings, and one worker's steps per update in the speed benchmark
    "Atari PPO": (_NATURE | {"use_rnd": False}, 4096),
    "Atari RND-PPO": (_NATURE | {"gin_param": _QUARTER}, 4096),
    "Atari ACKTR": ({"algorithm": "acktr"}, 2048),
}


def bytes_per_update(settings: dict[str, Any]) -> int:
    """The second update of a small run. The sums do not grow with the rollout."""
    sent = [0]

    def count(_: Replicas, nest: Any) -> Any:
        sent[-1] += size_in_bytes(tf.nest.flatten(nest))
        return nest

    with (
        mock.patch.object(Replicas, "sum_over_workers", count),
        tempfile.TemporaryDirectory() as root,
    ):
        tfa_ext.train_eval(
            root,
            env_name="PongNoFrameskip-v4",
            num_parallel_environments=2,
            rollout_length=8,
            num_environment_steps=32,
            log_interval_steps=1,
            num_eval_episodes=0,
            callbacks=[lambda *_: sent.append(0)],
            **settings,
        )
    return sent[1]


def main() -> None:
    rows, speeds = [], harness.Results("speed")
    for name, (settings, steps) in WORK.items():
        size = bytes_per_update(settings)
        secs = steps / statistics.median(run["steps_per_sec"] for run in speeds[name])
        ring_bits = 2 * (WORKERS - 1) / WORKERS * size * 8
        gains = [WORKERS * secs / (secs + ring_bits / rate) for rate in BITS_PER_SEC]
        rows.append([name, f"{size / 1e6:.0f} MB", *(f"{gain:.1f}×" for gain in gains)])
    header = [
        "Work",
        "All-reduced per update",
        *(f"Predicted, {WORKERS} workers, {rate / 1e9:g} Gbit/s" for rate in BITS_PER_SEC),
    ]
    harness.publish("distributed.md", "traffic", harness.table(header, rows))


if __name__ == "__main__":
    main()
