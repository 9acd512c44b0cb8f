"""The one place that decides which device learns, what XLA compiles, and how large a chunk is."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfa_ext import specs
from tfa_ext.networks.footprint import Footprint

# Of weights × samples, what one call gets through in about a second. A signal waits for its end.
_WORK_IN_ONE_CALL = {"host": 1e10, "accelerator": 1e12}
_CHUNK_BYTES = {"host": 192 * 2**20, "accelerator": 8 * 2**30}
_MOST_SAMPLES = {"host": 4096, "accelerator": 32768}
_MOST_IMAGES_ON_HOST = 256  # larger chunks take more memory and are no faster
_LEAST_WEIGHTS_FOR_ACCELERATOR = 500_000


@dataclasses.dataclass(frozen=True)
class Placement:
    """None of it changes a result by more than rounding.

    Attributes:
        chunk_size: The samples that are floats at once.
        device: Where the weights are and the passes run. It is empty under a strategy.
        is_accelerator: Whether that has a memory of its own, which a rollout is copied to.
        compiles_networks: Whether XLA compiles their passes, and whole stages of an update.
        compiles_steps: Whether it compiles the optimisers' steps. Its compiler takes memory.
        most_fused: The most samples for which a stage is one call.
        is_dense: Whether the networks have no convolution.
    """

    chunk_size: int = 256
    device: str = ""
    is_accelerator: bool = False
    compiles_networks: bool = False
    compiles_steps: bool = True
    most_fused: float = 0
    is_dense: bool = False

    def within(self, chunk_size: int, has_room: bool) -> "Placement":
        """What is left of it under a memory plan, which may have no room for the compiler."""
        compiles_steps = has_room or self.compiles_networks
        return dataclasses.replace(self, chunk_size=chunk_size, compiles_steps=compiles_steps)


def gains_from_accelerator(observation_spec: Any, hidden_sizes: Sequence[int]) -> bool:
    """Decided before any network is built. A small one spends longer on calls than on sums."""
    leaves = tf.nest.flatten(observation_spec)
    widths = [sum(math.prod(leaf.shape) for leaf in leaves), *hidden_sizes]
    weights = sum(a * b for a, b in itertools.pairwise(widths))
    return weights >= _LEAST_WEIGHTS_FOR_ACCELERATOR or any(map(specs.is_image, leaves))


def choose(
    costs: Sequence[Footprint],
    weights: Sequence[tf.Variable],
    passes: int,
    has_image: bool,
    is_ours: bool,
    is_distributed: bool,
    chunk_size: int | None,
) -> Placement:
    """For networks that cost this much for each sample, on the device that has their `weights`.

    On a CPU, oneDNN convolves faster than XLA does. A convolutional network with other layers than
    ours is never compiled, since XLA lacks some of the ops that go with images.
    """
    device = weights[0].device if weights else "CPU:0"
    is_host = tf.DeviceSpec.from_string(device).device_type in ("CPU", None)
    kind = "host" if is_host else "accelerator"
    most = _MOST_IMAGES_ON_HOST if is_host and has_image else _MOST_SAMPLES[kind]
    fitting = max(16, min(_CHUNK_BYTES[kind] // max(x.bytes_per_sample for x in costs), most))
    is_dense = all(each.is_dense for each in costs)
    work = passes * sum(each.shape.num_elements() for each in weights)
    return Placement(
        chunk_size=chunk_size or 2 ** (fitting.bit_length() - 1),
        device="" if is_distributed else device,
        is_accelerator=not (is_host or is_distributed),
        compiles_networks=(is_dense or (is_ours and not is_host)) and not is_distributed,
        is_dense=is_dense,
        most_fused=_WORK_IN_ONE_CALL[kind] / max(work, 1),
    )
