"""`tfa-ext evaluate`."""

import argparse
from pathlib import Path
from typing import Any

from tfa_ext import console, errors
from tfa_ext.cli import process
from tfa_ext.reporting import run_files
from tfa_ext.supervision.process.supervisor import run_supervised
from tfa_ext.supervision.watch import watch


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "tfa-ext evaluate",
        description="Plays runs' policies and baselines on the same seeds, and compares them.",
    )
    add = parser.add_argument
    add("runs", nargs="*", metavar="DIR", help="run folders; the first is compared with the others")
    add("--root_dir", action="append", default=[], help="a run folder, as training takes it")
    add(
        "--baseline",
        action="append",
        default=[],
        help="random, or module:function for a function of the observation; repeatable",
    )
    add("--policy", choices=("best", "latest"), default="best")
    add("--actions", choices=("greedy", "sample"), help="default: as the run did")
    add("--num_eval_episodes", type=int, help="default: 10 for one policy, and 30 for several")
    add("--random_seed", type=int, default=0)
    add("--trace", help="a .csv file for each step's observation, action, reward and info")
    add("--video", help="an .mp4 file for the first episode")
    add(
        "--gin_param",
        action="append",
        default=[],
        help="a binding or an import, on top of the saved configuration; repeatable",
    )
    options = parser.parse_intermixed_args(arguments)

    if not (runs := [*options.root_dir, *options.runs]):
        parser.error("give a run folder")
    roots = [Path(each).expanduser().absolute() for each in runs]
    for root in roots:
        run_files.check_is_run(root)
    count = options.num_eval_episodes
    choices = {
        "baselines": options.baseline,
        "num_eval_episodes": count
        if count is None
        else errors.check_int("--num_eval_episodes", count),
        "random_seed": errors.check_int("--random_seed", options.random_seed, 0),
        "policy": options.policy,
        "greedy": options.actions and options.actions == "greedy",
        "trace": run_files.output_path("--trace", options.trace, ".csv"),
        "video": run_files.output_path("--video", options.video, ".mp4"),
        "gin_param": options.gin_param,
    }
    console.say(f"Evaluating {', '.join(runs)}. Loading TensorFlow...")
    return run_supervised(_evaluate, runs, roots, choices)


def _evaluate(runs: list[str], roots: list[Path], choices: dict[str, Any]) -> int:
    with process.runs_hidden(roots):
        process.load_package()
    from tfa_ext.training.play import evaluate

    with watch():
        console.say(str(evaluate(*runs, **choices)))
    return 0
