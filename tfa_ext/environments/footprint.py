"""Estimates the memory of a batch of environments from one copy."""

import dataclasses
import math
from collections.abc import Mapping

import psutil

from tfa_ext.environments import group
from tfa_ext.environments import layout as layout_lib
from tfa_ext.environments import recipe as recipe_lib
from tfa_ext.supervision import phases

_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes that a batch takes: once, for each environment, and for each worker or thread."""

    fixed: int
    per_env: int
    per_worker: int
    num_workers: int

    def resident_bytes(self, num_envs: int) -> int:
        workers = min(self.num_workers, num_envs)
        return self.fixed + num_envs * self.per_env + workers * self.per_worker


def probe(
    recipe: recipe_lib.Recipe, seeds: Mapping[int, int], num_workers: int, num_threads: int
) -> tuple[layout_lib.Layout, Footprint]:
    """Builds and closes one environment, and returns its layout and what it cost."""
    if recipe.atari is not None and recipe.is_native_atari:
        from tfa_ext.environments import atari_vector

        layout = atari_vector.describe(recipe.atari, recipe.preprocessing)
        return layout, Footprint(4 * _MIB, int(1.4 * _MIB) + _buffers(layout), _MIB, num_threads)
    recipe.import_code()
    before = psutil.Process().memory_info().rss
    running = group.Group(recipe.make, seeds, recipe.preprocessing, phases.poll)
    grown = max(psutil.Process().memory_info().rss - before, 2**16)
    running.close()
    return running.layout, Footprint(_MIB, grown + _buffers(running.layout), 60 * _MIB, num_workers)


def _buffers(layout: layout_lib.Layout) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize * (3 * x.depth + 1) for x in layout.leaves)
