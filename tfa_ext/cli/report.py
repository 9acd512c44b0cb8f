"""`tfa-ext report`."""

import argparse
import math
from pathlib import Path

from tfa_ext import console, errors
from tfa_ext.reporting import charts, comparison, page, paper, stored_runs, tables
from tfa_ext.reporting.scores import Scores, score_groups


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "tfa-ext report",
        description="Compares runs. Those that differ only in seed and environment are one group.",
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="DIR", help="run folders, or folders that hold them")
    add("--output", type=Path, default=Path("report.html"), help="an .html, .csv or .pdf file")
    add(
        "--metric",
        help="the score: eval_return (the default), episode_return, or a number from info, such "
        "as eval_info/is_success; with a minus in front, the lowest is the best",
    )
    add(
        "--threshold",
        action="append",
        default=[],
        metavar="[ENV=]RETURN",
        help="repeatable; by default the one that Gymnasium registers",
    )
    add(
        "--scale",
        action="append",
        default=[],
        metavar="[ENV=]LOW,HIGH",
        help="repeatable; the returns that count as 0 and 1 across environments",
    )
    add(
        "--name",
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="repeatable; what to call the runs in that folder",
    )
    add(
        "--pool_objects",
        action="store_true",
        help="take Python objects that runs did not describe to be the same",
    )
    options = parser.parse_args(arguments)
    output = options.output.expanduser()
    if (kind := output.suffix.lower()) not in (".html", ".htm", ".csv", ".pdf"):
        raise errors.refuse("--output", str(output), "an .html, .csv or .pdf file")
    thresholds = _by_environment("--threshold", options.threshold, 1, "CartPole-v1=475")
    scales = _by_environment("--scale", options.scale, 2, "CartPole-v1=20,500, the lower first")

    roots = [root.expanduser() for root in options.runs]
    runs = stored_runs.read_runs(roots, options.pool_objects, options.metric)
    scores = score_groups(
        comparison.group_runs(runs, dict(map(_named_folder, options.name))),
        options.metric,
        {name: value for name, (value,) in thresholds.items()},
        {name: (low, high) for name, (low, high) in scales.items()},
    )
    for name in scores.without_score:
        console.say(f"{name} has no score, since it has logged none.")
    content = _render(scores, kind)
    try:
        output.write_bytes(content)
    except OSError as error:
        message = f"Cannot write {output}: {error.strerror}. Set --output."
        raise errors.ConfigError(message) from error
    console.say(f"Wrote {output}.")
    return 0


def _named_folder(text: str) -> tuple[Path, str]:
    name, _, folder = text.partition("=")
    if not (name.strip() and folder):
        raise errors.refuse("--name", text, "something like Baseline=runs/first")
    return Path(folder).expanduser().resolve(), name.strip()


def _render(scores: Scores, kind: str) -> bytes:
    if kind == ".csv":
        return tables.as_csv(scores)
    with charts.style():
        return paper.render(scores) if kind == ".pdf" else page.render(scores)


def _by_environment(
    flag: str, texts: list[str], count: int, example: str
) -> dict[str, list[float]]:
    """Reads `count` rising numbers from each text. Those for every environment come under ''."""
    found = {}
    for text in texts:
        name, _, rest = text.rpartition("=")
        refusal = errors.refuse(flag, text, f"something like {example}")
        try:
            found[name] = numbers = [float(each) for each in rest.split(",")]
        except ValueError as error:
            raise refusal from error
        is_rising = sorted(set(numbers)) == numbers
        if len(numbers) != count or not is_rising or not all(map(math.isfinite, numbers)):
            raise refusal
    return found
