"""The count with two other kinds of feature: exact blocks or cells, and whole observations."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.trajectory import Trajectory
from tf_agents.typing.types import NestedTensorSpec

from tfa_ext import errors, keywords, specs
from tfa_ext.acting.frames import newest_frames, pieces
from tfa_ext.configuration import unused
from tfa_ext.exploration.bonus import Bonus, BonusSettings, Novelty, in_numpy
from tfa_ext.exploration.count import Count, Rule
from tfa_ext.exploration.features import Blocks, scramble
from tfa_ext.keywords import Positive, Several, configurable
from tfa_ext.networks.encoder import is_categorical, without_mask
from tfa_ext.supervision.memory.usage import require_memory

_FOCUS, _CAPACITY = "FactoredCountBonus.focus", "FirstVisitBonus.capacity"


class _CountBonus(Bonus):
    """A subclass is the `Keys` of its own `_count`. Its return ends with the episode."""

    shift = start_size = 0
    has_twins = False
    _count: Count

    def score(self, experience: Trajectory, learn: bool = True) -> Novelty:
        return self._novelty(experience, self._weights(experience, learn), learn)

    def metrics(self) -> dict[str, float]:
        return {"first_visit_share": self._count.rewarded_share}

    def memory(self, num_envs: int, length: int) -> int:
        return self._count.working_bytes(num_envs, length)

    def _weights(self, experience: Trajectory, learn: bool) -> tf.Tensor:
        return in_numpy(lambda rollout: self._weigh(rollout, learn), experience)

    def _weigh(self, rollout: Trajectory, learn: bool) -> np.ndarray:
        return self._count.weigh(rollout, self._memories, learn)


@dataclasses.dataclass(kw_only=True)
class CountSettings(BonusSettings):
    owner = "FactoredCountBonus"
    block: Sequence[int] = (3, 4)
    levels: Several = 8
    stages: keywords.Count = 16
    focus: Sequence[Sequence[int]] | None = None
    scenes: keywords.Count = 1
    power: Positive = 0.5


@configurable(CountSettings)
class FactoredCountBonus(_CountBonus):
    """Counts the blocks of one image with their grey levels, or a grid's cells with their contents.

    Each feature has an entry of its own in the table. docs/exploration.md explains the settings.
    """

    title = "count bonus"
    _Settings = CountSettings
    _blocks: Blocks | None = None

    def __init__(self, **keywords: Any) -> None:
        super().__init__(episodic=True, **keywords)
        block, levels, focus = self._settings.block, self._settings.levels, self._settings.focus
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise errors.refuse("FactoredCountBonus.block", block, "(height, width) in pixels")
        if levels > 256:
            raise errors.refuse("FactoredCountBonus.levels", levels, "at most 256")
        self._block = tuple(errors.check_int("FactoredCountBonus.block", side) for side in block)
        self._focus = None if focus is None else _check_focus(focus)
        self.has_twins = focus is not None

    def build(self, observation_spec: NestedTensorSpec) -> None:
        settings, leaves = self._settings, tf.nest.flatten(tensor_spec.from_spec(observation_spec))
        images = [index for index, leaf in enumerate(leaves) if specs.is_image(leaf)]
        grids = [i for i, x in enumerate(leaves) if is_categorical(x) and x.shape.rank in (2, 3)]
        if len(images or grids) != 1:
            raise errors.ConfigError(
                f"FactoredCountBonus needs one image, and the observations hold {len(images)}. "
                "Without an image it takes one grid of categories, as "
                "Preprocessing.grid_categories makes. FirstVisitBonus takes any grid or vector."
            )
        (self._leaf,) = images or grids
        self._spec = leaves[self._leaf]
        self.count, self.bits = self._measure_image() if images else self._measure_grid()
        require_memory(
            8 * settings.stages * self.bits,
            f"Counting {self.bits:,} features",
            "Lower FactoredCountBonus.stages, or use FirstVisitBonus.",
            "FactoredCountBonus.stages",
        )
        self.counts = np.zeros((settings.stages, self.bits), np.int64)
        rule = Rule(settings.power, settings.stages)
        self._count = Count(self, rule, self.counts, self._executor.replicas)
        self.fence = self._count.fence  # so that it is saved

    def keys(
        self, experience: Trajectory, stages: np.ndarray, starts: np.ndarray, learn: bool
    ) -> np.ndarray:
        leaf = tf.nest.flatten(experience.observation)[self._leaf]
        if self._blocks:
            levels = self._settings.levels
            rooms, level = np.divmod(
                self._blocks.codes(leaf, stages.shape, learn), np.int32(levels)
            )
            features = level + levels * (rooms * self.count + np.arange(self.count))
        else:
            cells = newest_frames(leaf, self._spec, slice(None)).reshape(
                *stages.shape, self.count, -1
            )
            codes = np.ravel_multi_index(
                tuple(np.moveaxis(cells - self._lowest, 3, 0)), self._codes
            )
            features = codes + self._codes.prod() * np.array(self._places)
        return (features + self.bits * stages[..., None]).astype(np.uint32)

    def metrics(self) -> dict[str, float]:
        rooms = {"scenes_seen": self._blocks.rooms_seen} if self._blocks and self._scenes else {}
        return super().metrics() | {"features_seen": self._count.coverage} | rooms

    def _measure_grid(self) -> tuple[int, int]:
        """Returns how many features a frame has, and how many there can be."""
        leaf = self._spec
        if self._settings.scenes > 1:
            wanted = "1 for a grid, since it is for images"
            raise errors.refuse("FactoredCountBonus.scenes", self._settings.scenes, wanted)
        unused.declare("a grid has cells", "FactoredCountBonus.block", "FactoredCountBonus.levels")
        channels = leaf.shape[2] // specs.stack_depth(leaf) if leaf.shape.rank == 3 else 1
        low, high = (
            np.broadcast_to(bound, leaf.shape).reshape(math.prod(leaf.shape[:2]), -1)[:, -channels:]
            for bound in (leaf.minimum, leaf.maximum)
        )
        self._lowest, self._codes = low.min(0), high.max(0) - low.min(0) + 1
        # Not an array, which would be saved with the run though the settings give it.
        self._places = tuple(_number_places(tuple(leaf.shape[:2]), self._focus).tolist())
        return len(self._places), (max(self._places) + 1) * math.prod(self._codes.tolist())

    def _measure_image(self) -> tuple[int, int]:
        settings, (height, width) = self._settings, self._spec.shape[:2]
        if self._focus is not None:
            raise errors.refuse(_FOCUS, self._focus, "None for an image, since it is for grids")
        if self._block[0] > height or self._block[1] > width:
            wanted = f"at most the images' ({height}, {width})"
            raise errors.refuse("FactoredCountBonus.block", self._block, wanted)
        self._blocks = Blocks(self._spec, self._block, settings.levels, settings.scenes)
        self._scenes = self._blocks.rooms
        return self._blocks.count, settings.scenes * self._blocks.count * settings.levels


@dataclasses.dataclass(kw_only=True)
class FirstVisitSettings(BonusSettings):
    owner = "FirstVisitBonus"
    resolution: Positive = 0.1
    capacity: keywords.Count = 8192


@configurable(FirstVisitSettings)
class FirstVisitBonus(_CountBonus):
    """Rewards the first visit to an observation in an episode with 1.

    An episode's memory is a Bloom filter, with 32 bits for each observation and two of them set.
    """

    title = "first visit"
    count, shift = 2, 31
    _Settings = FirstVisitSettings

    def __init__(self, **keywords: Any) -> None:
        super().__init__(episodic=True, **keywords)

    def build(self, observation_spec: NestedTensorSpec) -> None:
        leaves = tf.nest.flatten(without_mask(tensor_spec.from_spec(observation_spec)))
        if any(map(specs.is_image, leaves)):
            raise errors.ConfigError(
                "Images hardly ever repeat, so every visit would be a first one. Use "
                "FactoredCountBonus for them."
            )
        self.bits = 32 * self._settings.capacity
        require_memory(self.bits // 8, "Remembering an episode", f"Lower {_CAPACITY}.", _CAPACITY)
        size = sum(leaf.shape.num_elements() for leaf in leaves)
        self._multipliers = np.random.default_rng(0).integers(2**64, size=size, dtype=np.uint64) | 1
        self._count = Count(self, Rule(power=0), np.zeros(2, np.int64), self._executor.replicas)

    def keys(
        self, experience: Trajectory, stages: np.ndarray, starts: np.ndarray, learn: bool
    ) -> np.ndarray:
        keys: np.ndarray = np.empty(stages.shape, np.uint64)
        for times in pieces(len(keys), keys.shape[1] * len(self._multipliers)):
            parts = []
            for leaf in tf.nest.flatten(without_mask(experience.observation)):
                values = newest_frames(leaf, None, times)
                if values.dtype.kind == "f":  # adding zero makes -0.0 and 0.0 the same bits
                    cells = np.floor(values.astype(np.float64) / self._settings.resolution) + 0.0
                    values = cells.view(np.int64) ^ (cells.view(np.int64) >> 32)
                parts.append(values.reshape(*values.shape[:2], -1).astype(np.uint64))
            keys[times] = np.concatenate(parts, 2) @ self._multipliers
        return scramble((keys ^ (keys >> 32))[..., None].view(np.uint32))

    def _weigh(self, rollout: Trajectory, learn: bool) -> np.ndarray:
        weights, capacity = super()._weigh(rollout, learn), self._settings.capacity
        if self._count.longest > capacity:
            raise errors.TrainingError(
                f"An episode has seen more than {_CAPACITY} = {capacity:,} observations, so new "
                "ones would be taken for old. Raise it to the length of the longest episode, and "
                "repeat the command."
            )
        return weights


def _check_focus(focus: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(focus, tuple | list) or not all(
        isinstance(cell, tuple | list) and len(cell) == 2 for cell in focus
    ):
        raise errors.refuse(_FOCUS, focus, "a list of pairs of indices, such as [(3, 6)]")
    return tuple(tuple(errors.check_int(_FOCUS, index, 0) for index in cell) for cell in focus)


def _number_places(shape: tuple[int, ...], focus: Sequence[tuple[int, ...]] | None) -> np.ndarray:
    """`[cells]`: the place that each cell of a grid counts as."""
    if focus is None:
        return np.arange(math.prod(shape))
    places = np.zeros(shape, np.int64)
    for number, cell in enumerate(focus, 1):
        if cell[0] >= shape[0] or cell[1] >= shape[1]:
            raise errors.refuse(_FOCUS, focus, f"cells of the {shape[0]} x {shape[1]} grid")
        places[cell] = number
    return places.ravel()
