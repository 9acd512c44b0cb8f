"""Runs the comparisons in docs/results.md, and writes its tables and plots.

Repeat a command to resume it. To measure again, delete the claim's file in
benchmarks/results/learning and the folder of runs.

    python benchmarks/learning.py [CLAIM ...] [--only WORD]
    python benchmarks/learning.py --gin_file mine.gin other.gin --seeds 1 2 3 --threshold 200
"""

import argparse
from pathlib import Path

import harness
from evidence import clock, plots, runner, tables
from evidence.claims import CLAIMS
from evidence.tasks import Arm, Task, jobs_of


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = [*CLAIMS, "clock"]
    parser.add_argument("claims", nargs="*", help=f"of {', '.join(known)}; by default all")
    runner.add_arguments(parser)
    own = parser.add_argument_group("your own configurations, in place of the claims")
    own.add_argument("--gin_file", nargs="+", help="each is one side of the comparison")
    own.add_argument("--algorithm", choices=["rnd", "acktr"], help="if the files do not say")
    own.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    own.add_argument("--threshold", type=float, default=0.0)
    options = parser.parse_args()
    if unknown := set(options.claims) - set(known):
        parser.error(f"There is no claim {unknown.pop()!r}. Choose from {', '.join(known)}.")
    options.claims = options.claims or known
    return options


def compare_own(options: argparse.Namespace, trainer: runner.Runner) -> None:
    bindings = (f"train_eval.algorithm={options.algorithm!r}",) if options.algorithm else ()
    arms = {file: Arm((file,), bindings) for file in options.gin_file}
    task = Task("Yours", arms, options.threshold, episodes=None, seeds=tuple(options.seeds))
    results, picture = harness.Results("own", options.runs), options.runs / "own.png"
    trainer.run(jobs_of(task), results)
    done = tables.finished([task], results)
    plots.draw(done, picture)
    print(f"{tables.table(done)}\nThe curves are in {picture} and {results.path}.")


def check_claim(claim: str, only: str, trainer: runner.Runner) -> None:
    results = harness.Results(f"learning/{claim}")
    trainer.run(
        [job for task in CLAIMS[claim] for job in jobs_of(task) if only in job.name], results
    )
    done = tables.finished(CLAIMS[claim], results)
    text = tables.table(done)
    if done and claim != "presets":
        picture = Path("pictures", f"{claim}.png")
        plots.draw(done, harness.ROOT / "docs" / picture)
        text = f"![Learning curves of the table below]({picture.as_posix()})\n\n{text}"
    harness.publish("results.md", claim, text)


def main() -> None:
    options = parse()
    if options.gin_file:
        compare_own(options, runner.Runner(options.runs, options.peers, options.jobs))
        return
    for claim in options.claims:
        if claim == "clock":
            done = tables.finished(CLAIMS["ppo"], harness.Results("learning/ppo"))
            text = clock.table(done, options.peers, harness.Results("learning/clock"))
            harness.publish("results.md", claim, text)
        else:
            trainer = runner.Runner(options.runs / claim, options.peers, options.jobs)
            check_claim(claim, options.only, trainer)


if __name__ == "__main__":
    main()
