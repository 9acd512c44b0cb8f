"""The table that a sweep ends with."""

from collections.abc import Sequence

from tfa_ext.reporting.tables import number
from tfa_ext.sweeps import plan as plans
from tfa_ext.sweeps.study import Outcome


def table(outcomes: Sequence[Outcome], environments: Sequence[str]) -> str:
    """`outcomes` are in the order of their rank."""
    apart = environments if len(environments) > 1 else ()
    rows = [["Rank", "Trial", "Score", *apart, "Settings"]]
    for rank, each in enumerate(outcomes, 1):
        if each.score is None:
            cells = ["", str(each.number), each.state, *([""] * len(apart))]
        else:
            scores = (each.score, *(each.scores[name] for name in apart))
            cells = [str(rank), str(each.number), *map(number, scores)]
        rows.append([*cells, plans.describe(each.values)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows]
    lines += ["The score averages the environments on a signed logarithmic scale."] * bool(apart)
    lines += [f"Trial {each.number} failed on {each.cause}" for each in outcomes if each.cause]
    if any(each.cause for each in outcomes):
        lines.append("The same command tries each failed trial again, from its checkpoints.")
    return "\n".join(lines)
