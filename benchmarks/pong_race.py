"""Gives our PPO and Stable-Baselines3's half an hour each on Pong, with sticky actions.

Run it on an idle machine. A finished side is kept; delete benchmarks/results/pong_race.json to
measure again.
"""

import argparse
import tempfile
import time
from pathlib import Path

import harness
from matplotlib.figure import Figure

from tfa_ext.reporting import run_files
from tfa_ext.reporting.charts import COLOURS

SECS, TARGET, SEED = 1800, 15, 11
_SECS_BETWEEN_POINTS = 20
OURS = harness.ours(
    "rnd/fast_atari.gin",
    *(f"--random_seed={SEED}", "--num_eval_episodes=0"),
    "AtariProtocol.sticky_action_probability=0.25",
    "AtariProtocol.noop_max=0",
    "AtariProtocol.max_episode_frames=18000",
)

Curve = dict[str, list[float]]


def race(command: list[str], folder: Path) -> Curve:
    """The newest training return, by the seconds since the launch."""
    curve: Curve = {"secs": [], "steps": [], "return": []}
    launched, process = time.monotonic(), harness.start(command, folder)
    try:
        for secs in range(_SECS_BETWEEN_POINTS, SECS + 1, _SECS_BETWEEN_POINTS):
            time.sleep(launched + secs - time.monotonic())
            if process.poll() is not None:
                raise RuntimeError(f"{command} ended early:\n{harness.end_of_log(folder)}")
            records = run_files.read_metrics(folder)
            for steps, score in run_files.points(records, run_files.TRAINING_RETURN)[-1:]:
                for key, value in zip(curve, (secs, steps, round(score, 2)), strict=True):
                    curve[key].append(value)
    finally:
        process.terminate()
        process.wait()
    return curve


def table(curves: dict[str, Curve]) -> str:
    rows = []
    for name, curve in curves.items():
        points = zip(curve["secs"], curve["return"], strict=True)
        minutes = next((f"{secs / 60:.0f}" for secs, score in points if score >= TARGET), "never")
        rows.append([name, f"{curve['steps'][-1]:,}", f"{curve['return'][-1]:+.1f}", minutes])
    return harness.table(["Agent", "Steps", "Final return", f"Minutes to +{TARGET}"], rows)


def draw(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure((6, 3), layout="constrained")
    axes = figure.add_subplot(xlim=(0, SECS / 60), xlabel="Minutes", ylabel="Return on Pong")
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=False):
        axes.plot([secs / 60 for secs in curve["secs"]], curve["return"], color=colour, label=name)
    axes.axhline(TARGET, color="#777", linestyle=":", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=harness.PEERS)
    options = parser.parse_args()
    commands = {
        "Our PPO": OURS,
        "Stable-Baselines3": harness.sb3(options.peers, "zoo_pong", "10000000", f"--seed={SEED}"),
    }
    results = harness.Results("pong_race")
    for name, command in commands.items():
        if name not in results:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = race(command, Path(folder, "run"))
    curves, picture = {name: results[name] for name in commands}, "pictures/pong_race.png"
    draw(curves, harness.ROOT / "docs" / picture)
    text = f"![Training return by the clock]({picture})\n\n{table(curves)}"
    harness.publish("results.md", "pong_race", text)


if __name__ == "__main__":
    main()
