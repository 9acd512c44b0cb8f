"""Checks that ten minutes on Atari, with frequent evaluation and saving, leaks nothing.

    python benchmarks/soak.py rnd
    python benchmarks/soak.py acktr

`--report` reads the run folder as it is, without training.
"""

import argparse
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import harness

from tfa_ext.reporting import run_files

WARM_UP_SECS, SOAK_SECS = 120, 600
OFTEN = ("--num_eval_episodes=1", "train_eval.checkpoint_interval_secs=20")
COMMANDS = {
    "rnd": harness.ours("rnd/atari.gin", *OFTEN, "train_eval.eval_interval_steps=32768"),
    "acktr": harness.ours(
        "acktr/atari.gin",
        *OFTEN,
        "train_eval.eval_interval_steps=32768",
        "--num-timesteps=5e6",
        "--random_seed=3",
    ),
}


def train(algorithm: str, root: Path) -> None:
    process = harness.start(COMMANDS[algorithm], root)
    try:
        while process.poll() is None:
            time.sleep(5)
            for last in list(run_files.read_metrics(root))[-1:]:
                if last["wall_secs"] > SOAK_SECS:
                    return
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def summarize(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """Compares the two minutes after warm-up with the last two."""
    assert metrics[-1]["wall_secs"] >= SOAK_SECS, "the run is too short"
    soak = [m for m in metrics if m["wall_secs"] <= SOAK_SECS]
    early = [m for m in soak if 0 <= m["wall_secs"] - WARM_UP_SECS < 120]
    late = [m for m in soak if m["wall_secs"] > SOAK_SECS - 120]
    result = {
        key: [statistics.median_high(m[key] for m in part) for part in (early, late)]
        for key in ("rss_bytes", "threads", "open_files", "graph_traces")
    }
    return result | {
        "steps": soak[-1]["env_steps"],
        "evaluations": sum("eval_return" in m for m in soak),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=COMMANDS)
    parser.add_argument("--root_dir", type=Path)
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args()
    root = options.root_dir or Path("runs/soak") / options.algorithm
    if not options.report:
        train(options.algorithm, root)
    metrics, results = list(run_files.read_metrics(root)), harness.Results("soak")
    results[options.algorithm] = summarize(metrics)
    rows = [
        [
            {"rnd": "RND-PPO, Montezuma", "acktr": "ACKTR, Pong"}[name],
            f"{r['steps']:,}",
            r["evaluations"],
            f"{r['rss_bytes'][1] / r['rss_bytes'][0] - 1:+.2%}",
            *("{} → {}".format(*r[key]) for key in ("threads", "open_files", "graph_traces")),
        ]
        for name, r in results.items()
    ]
    header = ["Run", "Steps", "Evaluations", "Memory growth", "Threads", "Open files", "Graphs"]
    harness.publish("results.md", "soak", harness.table(header, rows))


if __name__ == "__main__":
    main()
