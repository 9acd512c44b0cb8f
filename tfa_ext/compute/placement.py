"""The one place that decides what XLA compiles and how large a chunk is, for each device."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfa_ext.networks.footprint import Footprint

# Of weights × samples, what one call gets through in about a second. A signal waits for its end.
_WORK_IN_ONE_CALL = {"host": 1e10, "accelerator": 1e12}
_CHUNK_BYTES = {"host": 192 * 2**20, "accelerator": 8 * 2**30}
_MOST_SAMPLES = {"host": 4096, "accelerator": 32768}
_MOST_IMAGES_ON_HOST = 256  # larger chunks take more memory and are no faster


@dataclasses.dataclass(frozen=True)
class Placement:
    """None of it changes a result by more than rounding.

    Attributes:
        chunk_size: The samples that are floats at once.
        accelerator: The device that a rollout is copied to, unless that stays on the host.
        compiles_networks: Whether XLA compiles their passes, and whole stages of an update.
        compiles_steps: Whether it compiles the optimisers' steps. Its compiler takes memory.
        most_fused: The most samples for which a stage is one call.
    """

    chunk_size: int = 256
    accelerator: str | None = None
    compiles_networks: bool = False
    compiles_steps: bool = True
    most_fused: float = 0

    def within(self, chunk_size: int, has_room: bool) -> "Placement":
        """What is left of it under a memory plan, which may have no room for the compiler."""
        compiles_steps = has_room or self.compiles_networks
        return dataclasses.replace(self, chunk_size=chunk_size, compiles_steps=compiles_steps)


def choose(
    costs: Sequence[Footprint],
    weights: Sequence[tf.Variable],
    passes: int,
    has_image: bool,
    is_distributed: bool,
    chunk_size: int | None,
) -> Placement:
    """For networks that cost this much for each sample, on the device that has their `weights`.

    On a CPU, oneDNN convolves faster than XLA does.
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
        accelerator=None if is_host or is_distributed else device,
        compiles_networks=(is_dense or not is_host) and not is_distributed,
        most_fused=_WORK_IN_ONE_CALL[kind] / max(work, 1),
    )
