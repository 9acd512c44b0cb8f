"""The n-step return, for NumPy's arrays and for tensors alike."""

from collections.abc import Iterable
from typing import Any


def discounted_sum(rewards: Iterable[Any], carries: Iterable[Any]) -> tuple[Any, Any]:
    """The sum of the rewards, each times all earlier carries, and the product of the carries."""
    total, weight = 0.0, 1.0
    for reward, carry in zip(rewards, carries, strict=True):
        total, weight = total + weight * reward, weight * carry
    return total, weight
