"""Confidence intervals for a mean."""

import numpy as np
from numpy.typing import ArrayLike

# Student's t at 97.5%, by degrees of freedom. It is nearly linear in their reciprocal.
_T = {
    1: 12.706,
    2: 4.303,
    3: 3.182,
    4: 2.776,
    5: 2.571,
    7: 2.365,
    10: 2.228,
    20: 2.086,
    10**9: 1.96,
}


def mean_interval(samples: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean along axis 0, and the half-width of its 95% interval: NaN for a single sample."""
    values = np.asarray(samples, float)
    mean, count = values.mean(0), len(values)
    if count == 1:
        return mean, np.full_like(mean, np.nan)
    t = np.interp(-1 / (count - 1), [-1 / degrees for degrees in _T], list(_T.values()))
    return mean, t * values.std(0, ddof=1) / np.sqrt(count)
