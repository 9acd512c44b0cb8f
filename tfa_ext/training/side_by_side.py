"""What several policies scored on the same seeds, and how they differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfa_ext.acting.collector import Episode
from tfa_ext.console import format_count
from tfa_ext.reporting import intervals
from tfa_ext.reporting.intervals import FEWEST_SEEDS, Estimate
from tfa_ext.reporting.run_files import INFO, is_success
from tfa_ext.training.metrics import info_columns

_IN_WORDS, _BRIEF = " (95% interval {} to {})", "  [{}, {}]"


class Comparison:
    """What `evaluate` returns. It prints as a table.

    A metric is `return`, `length` or `info/<key>`. An estimate has a `value`, and the `low` and
    `high` ends of its 95% interval, which are None with too few episodes.

    Attributes:
        seeds: The seed that each episode was reset with.
        episodes: By metric and policy, each episode's value. It is NaN where none was reported.
        means: By metric and policy, the estimate of the mean.
        differences: By metric and pair of policies, the estimate of the first minus the second.
    """

    def __init__(
        self,
        seeds: list[int],
        played: Mapping[str, Sequence[Episode]],
        pairs: Sequence[tuple[str, str]],
    ) -> None:
        episodes = [episode for each in played.values() for episode in each]
        columns = info_columns(INFO, [each.info for each in episodes])
        columns["length"] = np.array([each.length for each in episodes], float)
        columns["return"] = np.array([each.raw_return for each in episodes])
        self.seeds, self._is_alone = seeds, len(played) == 1
        self.episodes: dict[str, dict[str, np.ndarray]] = {}
        self.means: dict[str, dict[str, Estimate]] = {}
        self.differences: dict[str, dict[tuple[str, str], Estimate]] = {}
        for metric, column in columns.items():
            values = dict(zip(played, column.reshape(len(played), -1), strict=True))
            found = set(column[~np.isnan(column)].tolist())
            is_share = found == {0, 1} or (is_success(metric) and found <= {0, 1})
            mean = intervals.share if is_share else intervals.mean
            difference = intervals.difference_of_shares if is_share else intervals.mean
            self.episodes[metric] = values
            self.means[metric] = {name: mean(x) for name, x in _reported(values).items()}
            gaps = {(one, other): values[one] - values[other] for one, other in pairs}
            self.differences[metric] = {pair: difference(x) for pair, x in _reported(gaps).items()}

    def __repr__(self) -> str:
        lines = []
        for metric, means in self.means.items():
            title, first = f"Mean {metric.removeprefix(INFO)}", next(iter(means.values()))
            if self._is_alone:
                lines.append(f"{title} {plain(first.value)}{_ends(first, _IN_WORDS, 6)}")
                continue
            if np.ptp(list(self.episodes[metric].values())) == 0:
                lines.append(f"{title} {plain(first.value)} in every episode")
                continue
            rows = means | {" - ".join(pair): x for pair, x in self.differences[metric].items()}
            width = max(map(len, rows))
            lines.append(title)
            for name, each in rows.items():
                lines.append(f"  {name:<{width}}{plain(each.value, 4):>11}{_ends(each, _BRIEF, 4)}")
        if not self._is_alone:
            count = len(self.seeds)
            note = "Brackets hold 95% intervals"
            note = note if count >= FEWEST_SEEDS else f"An interval needs {FEWEST_SEEDS}"
            lines.append(f"Differences are paired over {format_count(count, 'episode')}. {note}.")
        return "\n".join(lines)


def plain(value: float, digits: int = 6) -> str:
    """With no exponent, however large it is."""
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"


def _ends(estimate: Estimate, form: str, digits: int) -> str:
    _, low, high = estimate
    return (
        "" if low is None or high is None else form.format(plain(low, digits), plain(high, digits))
    )


def _reported(values: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
    return {key: x[~np.isnan(x)] for key, x in values.items() if not np.isnan(x).all()}
