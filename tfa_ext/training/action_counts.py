"""How often each action is taken, as a histogram for each of its components."""

from typing import Any

import numpy as np
import tensorflow as tf

_MOST_COMPONENTS, _MOST_BINS, _CONTINUOUS_BINS = 16, 64, 10
_OPEN = 1e30  # a bound beyond it is no bound


class ActionCounts:
    """A choice has a bin of its own unless there are very many. Unbounded numbers are left out."""

    def __init__(self, action_spec: Any) -> None:
        components = [
            (spec.name + (str(list(index)) if spec.shape not in ((), (1,)) else ""), *bins)
            for spec in tf.nest.flatten(action_spec)
            for index, bins in zip(np.ndindex(spec.shape), _bins(spec), strict=True)
        ]
        names, low, high, bins = map(np.array, zip(*components, strict=True))
        is_kept = (low > -_OPEN) & (low < high) & (high < _OPEN)
        self._kept = kept = np.flatnonzero(is_kept)[:_MOST_COMPONENTS]
        self._names, self._low, self._high, self._bins = (
            names[kept],
            low[kept],
            high[kept],
            bins[kept],
        )
        self._per_unit = self._bins / (self._high - self._low)
        self._starts = _MOST_BINS * np.arange(len(kept))
        self._counts = np.zeros(_MOST_BINS * len(kept), np.int64)

    def add(self, action: Any, rows: np.ndarray) -> None:
        """Counts these rows of a batch."""
        parts = [action] if isinstance(action, np.ndarray) else tf.nest.flatten(action)
        values = np.concatenate([x.reshape(len(rows), -1) for x in parts], 1)[rows][:, self._kept]
        places = np.minimum(np.maximum((values - self._low) * self._per_unit, 0), self._bins - 1)
        np.add.at(self._counts, self._starts + places.astype(np.int64), 1)

    def histograms(self) -> dict[str, dict[str, Any]]:
        """By component: the `counts` of equal bins from `low` to `high`."""
        columns = (self._names, self._low, self._high, self._starts, self._bins)
        return {
            name: {"low": low, "high": high, "counts": self._counts[start : start + bins].tolist()}
            for name, low, high, start, bins in zip(*(x.tolist() for x in columns), strict=True)
        }


def _bins(spec: Any) -> list[tuple[float, float, int]]:
    """Each component's lower edge, upper edge and number of bins."""
    ends = (getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf))
    pairs = zip(*(np.broadcast_to(end, spec.shape).ravel().tolist() for end in ends), strict=True)
    if spec.dtype.kind == "f":
        return [(low, high, _CONTINUOUS_BINS) for low, high in pairs]
    return [(low - 0.5, high + 0.5, min(high - low + 1, _MOST_BINS)) for low, high in pairs]
