"""`tfa-ext evaluate`."""

import argparse
import os
from pathlib import Path
from typing import Any

from tfa_ext import console, errors
from tfa_ext.cli import process
from tfa_ext.reporting import run_files
from tfa_ext.supervision.process.supervisor import run_supervised


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("tfa-ext evaluate", description="Replays a run's policy.")
    folder = parser.add_mutually_exclusive_group(required=True)
    folder.add_argument("run", nargs="?", type=Path, metavar="DIR", help="the run folder")
    folder.add_argument("--root_dir", type=Path, help="the same, as the training commands take it")
    parser.add_argument("--policy", choices=("best", "latest"), default="best")
    parser.add_argument("--actions", choices=("greedy", "sample"), help="default: as the run did")
    parser.add_argument("--num_eval_episodes", type=int, default=10)
    parser.add_argument("--random_seed", type=int, default=0)
    parser.add_argument("--video", type=Path, help="an .mp4 file for the first episode")
    parser.add_argument(
        "--gin_param",
        action="append",
        default=[],
        help="a binding or an import, on top of the saved configuration; repeatable",
    )
    options = parser.parse_args(arguments)

    root = (options.run or options.root_dir).expanduser().absolute()
    run_files.check_is_run(root)
    count = errors.check_int("--num_eval_episodes", options.num_eval_episodes)
    seed = errors.check_int("--random_seed", options.random_seed, 0)
    video = options.video and options.video.expanduser().absolute()
    if video and (video.suffix != ".mp4" or not os.access(video.parent, os.W_OK)):
        raise errors.refuse("--video", str(video), "an .mp4 file in a folder that you can write to")
    greedy = options.actions and options.actions == "greedy"
    console.say(f"Evaluating {root}. Loading TensorFlow...")
    choices = (options.policy, greedy, count, seed, video, options.gin_param)
    return run_supervised(_evaluate, root, *choices)


def _evaluate(root: Path, *choices: Any) -> int:
    with process.runs_hidden([root]):
        process.load_package()
    from tfa_ext.training.play import replay

    replay(root, *choices)
    return 0
