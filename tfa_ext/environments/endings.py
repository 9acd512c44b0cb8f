"""The numbers in the last `info` of an episode."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfa_ext import specs
from tfa_ext.environments import secrets

Numbers = dict[str, float]
_MOST_NESTING = 4


def numbers_in(info: Any) -> Numbers:
    """Each finite single number or switch. Those in inner dicts are named `outer/inner`."""
    return dict(_numbers(info, "", _MOST_NESTING))


def safe_name(key: str) -> str:
    """A key as a run's files may hold it: without secrets, and valid as UTF-8."""
    return secrets.hide(key).encode(errors="backslashreplace").decode()


def _numbers(info: Any, prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items() if isinstance(info, Mapping) and depth else ():
        if key == specs.ACTION_MASK or str(key).startswith("tfa_ext."):
            continue
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, bool | int | float) and abs(value) < 1e300:  # which NaN is not
            yield f"{prefix}{key}", float(value)
        else:
            yield from _numbers(value, f"{prefix}{key}/", depth - 1)
