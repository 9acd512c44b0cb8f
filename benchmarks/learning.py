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

from tfa_ext.configuration.bindings import run_bindings

CLOCKS = {"clock": "ppo", "ppo_kfac_clock": "ppo_kfac"}  # each times the arms of a claim


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = [*CLAIMS, *CLOCKS]
    parser.add_argument("claims", nargs="*", help=f"of {', '.join(known)}; by default all")
    runner.add_arguments(parser)
    parser.add_argument("--repeats", type=int, default=3, help="of each timing")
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


def algorithm_of(file: str) -> str:
    """The one that a gin file sets, which may take loading TensorFlow."""
    with run_bindings({}) as bindings:
        bindings.read_file(file)
        return bindings.get("train_eval.algorithm", "rnd")


def compare_own(options: argparse.Namespace) -> None:
    arms = {
        file: Arm((file,), algorithm=options.algorithm or algorithm_of(file))
        for file in options.gin_file
    }
    task = Task("Yours", arms, options.threshold, episodes=None, seeds=tuple(options.seeds))
    results, picture = harness.Results("own", options.runs), options.runs / "own.png"
    runner.train(jobs_of(task), results, options.runs, options)
    done = tables.finished([task], results)
    plots.draw(done, picture)
    print(f"{tables.table(done)}\nThe curves are in {picture} and {results.path}.")


def check_claim(claim: str, options: argparse.Namespace) -> None:
    results = harness.Results(f"learning/{claim}")
    jobs = [job for task in CLAIMS[claim] for job in jobs_of(task) if options.only in job.name]
    runner.train(jobs, results, options.runs / claim, options)
    done = tables.finished(CLAIMS[claim], results)
    text = tables.table(done) + (tables.interquartile_means(done) if claim == "acktr" else "")
    if done:
        picture = Path("pictures", f"{claim}.png")
        plots.draw(done, harness.ROOT / "docs" / picture)
        text = f"![Learning curves]({picture.as_posix()})\n\n{text}"
    harness.publish("results.md", claim, text)


def main() -> None:
    options = parse()
    if options.gin_file:
        compare_own(options)
        return
    for claim in options.claims:
        if timed := CLOCKS.get(claim):
            done = tables.finished(CLAIMS[timed], harness.Results(f"learning/{timed}"))
            text = clock.table(
                done, options.peers, harness.Results(f"learning/{claim}"), options.repeats
            )
            harness.publish("results.md", claim, text)
        else:
            check_claim(claim, options)


if __name__ == "__main__":
    main()
