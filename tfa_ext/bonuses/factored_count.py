"""An episodic bonus for pixels and grids, which counts the parts of a frame and not the whole."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.bonuses import episodic
from tfa_ext.bonuses.base import Bonus, BonusSettings
from tfa_ext.bonuses.parts import block_levels
from tfa_ext.bonuses.screens import Screens
from tfa_ext.configuration import unused
from tfa_ext.keywords import Count, Positive, Several, configurable
from tfa_ext.networks.encoder import is_categorical
from tfa_ext.supervision.memory.usage import require_memory

_FOCUS = "FactoredCountBonus.focus"


@dataclasses.dataclass(kw_only=True)
class CountSettings(BonusSettings):
    owner = "FactoredCountBonus"
    block: Sequence[int] = (3, 4)
    levels: Several = 8
    stages: Count = 16
    focus: Sequence[Sequence[int]] | None = None
    scenes: Count = 1
    power: Positive = 0.5


@configurable(CountSettings)
class FactoredCountBonus(Bonus):
    """Pays for the rarest feature of a frame that is new to this episode.

    A feature is a block of the newest frame together with its grey level, or a cell of a grid
    of categories together with its content. The bonus is 1 / n ** power, where n episodes have seen
    it. Its return ends with the episode. docs/exploration.md explains stages, scenes and the focus.
    """

    title = "count bonus"
    _Settings = CountSettings
    _scenes: Screens | None = None

    def __init__(self, **keywords: Any) -> None:
        super().__init__(episodic=True, **keywords)
        block, levels, focus = self._settings.block, self._settings.levels, self._settings.focus
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise errors.refuse("FactoredCountBonus.block", block, "(height, width) in pixels")
        if levels > 256:
            raise errors.refuse("FactoredCountBonus.levels", levels, "at most 256")
        self._block = tuple(errors.check_int("FactoredCountBonus.block", side) for side in block)
        self._focus = None if focus is None else _check_focus(focus)

    def build(self, observation_spec: NestedTensorSpec) -> None:
        leaves = tf.nest.flatten(tensor_spec.from_spec(observation_spec))
        images = [index for index, leaf in enumerate(leaves) if specs.is_image(leaf)]
        grids = [i for i, x in enumerate(leaves) if is_categorical(x) and x.shape.rank in (2, 3)]
        if len(images or grids) != 1:
            raise errors.ConfigError(
                f"FactoredCountBonus needs one image, and the observations hold {len(images)}. "
                "Without an image it takes one grid of categories, as "
                "Preprocessing.grid_categories makes. FirstVisitBonus takes any grid or vector."
            )
        (self._leaf,), self._is_grid = images or grids, not images
        measure = self._measure_grid if self._is_grid else self._measure_image
        size = measure(leaves[self._leaf])
        require_memory(
            8 * self._settings.stages * size,
            f"Counting {size:,} features",
            "Lower FactoredCountBonus.stages, or use FirstVisitBonus.",
            "FactoredCountBonus.stages",
        )
        self.counts = np.zeros((self._settings.stages, size), np.int64)

    def _measure_grid(self, leaf: tensor_spec.BoundedTensorSpec) -> int:
        """Returns the number of features."""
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
        return (max(self._places) + 1) * math.prod(self._codes.tolist())

    def _measure_image(self, leaf: tf.TensorSpec) -> int:
        """Returns the number of features."""
        if self._focus is not None:
            raise errors.refuse(_FOCUS, self._focus, "None for an image, since it is for grids")
        height, width, channels = leaf.shape
        self._channels = channels // specs.stack_depth(leaf)
        self._grid = (height // self._block[0], width // self._block[1])
        if not all(self._grid):
            wanted = f"at most the images' ({height}, {width})"
            raise errors.refuse("FactoredCountBonus.block", self._block, wanted)
        blocks = self._grid[0] * self._grid[1] * self._channels
        if self._settings.scenes > 1:
            self._scenes = Screens(self._settings.scenes, blocks)
        return self._settings.scenes * blocks * self._settings.levels

    def reset(self) -> np.ndarray:
        return episodic.blank(self.counts.shape[1])  # its tally is the stage

    def hear(self, action: np.ndarray, reward: np.ndarray, memory: np.ndarray | None) -> None:
        assert memory is not None
        begins_stage = (reward > 0) & (memory["tally"] < self._settings.stages - 1)
        memory["tally"] += begins_stage
        memory["seen"][begins_stage] = 0

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> np.ndarray:
        assert memory is not None
        leaf = tf.nest.flatten(observation)[self._leaf]
        rows, new = episodic.note(
            memory, self._cells(leaf) if self._is_grid else self._blocks(leaf)
        )
        stages, bonus = memory["tally"][rows], np.zeros(len(memory))
        np.add.at(self.counts, (stages, new), 1)
        np.maximum.at(bonus, rows, self.counts[stages, new] ** -self._settings.power)
        return bonus

    def metrics(self) -> dict[str, float]:
        seen = {"features": self.counts} | ({"scenes": self._scenes.counts} if self._scenes else {})
        counted = {f"{name}_seen": float(np.count_nonzero(x)) for name, x in seen.items()}
        return {"first_visit_share": self._runner.paid_share} | counted

    def _cells(self, grids: np.ndarray) -> np.ndarray:
        """`[n, cells]`: the number of each cell's feature."""
        cells = grids.reshape(len(grids), grids.shape[1] * grids.shape[2], -1)
        contents = np.moveaxis(cells[..., -len(self._codes) :] - self._lowest, 2, 0)
        codes = np.ravel_multi_index(tuple(contents), tuple(self._codes))
        return codes + self._codes.prod() * np.array(self._places)

    def _blocks(self, images: np.ndarray) -> np.ndarray:
        """`[n, blocks]`: the number of each block's feature."""
        levels = block_levels(images[..., -self._channels :], self._block, self._settings.levels)
        places = np.arange(levels.shape[1])
        if self._scenes:
            places = places + len(places) * self._scenes.place(levels)[:, None]
        return levels + self._settings.levels * places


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
