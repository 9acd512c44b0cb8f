"""What environments, storage and networks agree on about an observation's spec."""

import re
from typing import Any

ACTION_MASK = "action_mask"
"""In a dict observation, the key of a flat 0/1 vector that marks the allowed actions."""

MAX_CATEGORIES = 2**20
"""The most inputs that the one-hot code of a field may have, and the most choices of action."""

MIN_IMAGE_SIDE = 36
"""The Nature CNN's convolutions need this many pixels. Anything smaller is a grid."""


def is_image(spec: Any) -> bool:
    """Whether a leaf spec is uint8 `[H, W, C]` and large enough for the Nature CNN."""
    return len(spec.shape) == 3 and spec.dtype == "uint8" and min(spec.shape[:2]) >= MIN_IMAGE_SIDE


def one_hot_name(name: str) -> str:
    """Names an int64 leaf of rank 2 or more that holds categories. Smaller ones always do."""
    return f"{name}_onehot"


def has_one_hot_name(spec: Any) -> bool:
    return bool(re.search(r"_onehot(_stack\d+)?$", spec.name or ""))


def stacked_name(name: str, depth: int) -> str:
    """Names a leaf whose last axis holds `depth` frames, oldest first, zeros before a reset.

    The depth travels in the name because a name survives every spec conversion in TF-Agents.
    """
    return f"{name}_stack{depth}" if depth > 1 else name


def stack_depth(spec: Any) -> int:
    """The number of frames in a leaf's last axis. See `stacked_name`."""
    match = re.search(r"_stack(\d+)$", spec.name or "")
    return int(match[1]) if match else 1


def field_name(spec: Any) -> str:
    """A leaf's name without its depth."""
    return re.sub(r"_stack\d+$", "", spec.name)
