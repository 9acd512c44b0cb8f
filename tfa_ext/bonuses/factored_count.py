"""An episodic bonus for pixels and grids, which counts the parts of a frame and not the whole."""

import math
from collections.abc import Sequence

import gin
import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.typing.types import NestedArray, NestedTensorSpec

from tfa_ext import errors, specs
from tfa_ext.bonuses.base import Bonus
from tfa_ext.networks.encoder import is_categorical
from tfa_ext.supervision.memory.usage import require_memory

_FOCUS = "FactoredCountBonus.focus"
_NEW_SCENE = 0.12  # the share of its blocks in which a frame must differ from every known scene


@gin.configurable(module="tfa_ext")
class FactoredCountBonus(Bonus):
    """Pays for the rarest feature of a frame that is new to this episode.

    A feature is a block of the newest frame together with its grey level, or a cell of a grid
    of categories together with its content. The bonus is 1 / n ** power, where n episodes have seen
    it. Its return ends with the episode.

    Args:
        coefficient: The weight of the intrinsic advantage.
        extrinsic_coefficient: The weight of the extrinsic advantage.
        gamma: The discount of the intrinsic return.
        block: The height and width of a block, in pixels.
        levels: The grey levels that a block's mean is reduced to.
        stages: Each positive reward begins a new stage of the episode, with counts of its own and
            nothing seen yet, so that the way back with a key is new. Later ones share the last.
        focus: The indices of the only cells of a grid that count by their position. The others
            count as one place, so that a thing pays once, and not again in each cell of the view
            that it passes through. With None, every cell counts by its position.
        scenes: How many screens, such as a game's rooms, may have features of their own. With 1,
            a place that the agent has crossed in one room is not new in the next.
        power: How fast the bonus falls with the count. With 1, what every episode sees pays next
            to nothing, so things that move by themselves do not distract the agent.
    """

    title = "count bonus"

    def __init__(
        self,
        *,
        coefficient: float = 1.0,
        extrinsic_coefficient: float = 2.0,
        gamma: float = 0.99,
        block: Sequence[int] = (3, 4),
        levels: int = 8,
        stages: int = 16,
        focus: Sequence[Sequence[int]] | None = None,
        scenes: int = 1,
        power: float = 0.5,
    ) -> None:
        super().__init__(
            coefficient=coefficient,
            extrinsic_coefficient=extrinsic_coefficient,
            gamma=gamma,
            episodic=True,
        )
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise errors.refuse("FactoredCountBonus.block", block, "(height, width) in pixels")
        self._block = tuple(errors.check_int("FactoredCountBonus.block", side) for side in block)
        self._levels = errors.check_int("FactoredCountBonus.levels", levels, 2)
        if self._levels > 256:
            raise errors.refuse("FactoredCountBonus.levels", levels, "at most 256")
        self._stages = errors.check_int("FactoredCountBonus.stages", stages)
        self._focus = None if focus is None else _check_focus(focus)
        self._scenes = errors.check_int("FactoredCountBonus.scenes", scenes)
        self._power = errors.check_float("FactoredCountBonus.power", power, low_open=True)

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
            8 * self._stages * size,
            f"Counting {size:,} features",
            "Lower FactoredCountBonus.stages, or use FirstVisitBonus.",
            "FactoredCountBonus.stages",
        )
        self.counts = np.zeros((self._stages, size), np.int64)

    def _measure_grid(self, leaf: tensor_spec.BoundedTensorSpec) -> int:
        """Returns the number of features."""
        if self._scenes > 1:
            wanted = "1 for a grid, since it is for images"
            raise errors.refuse("FactoredCountBonus.scenes", self._scenes, wanted)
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
        if self._scenes > 1:
            self.scene_levels = np.zeros((self._scenes, blocks), np.uint8)  # of its first frame
            self.scenes_seen = np.zeros((), np.int64)
        return self._scenes * blocks * self._levels

    def reset(self) -> np.ndarray:
        return np.zeros((), [("stage", np.int64), ("seen", bool, self.counts.shape[1])])

    def visit(self, observation: NestedArray, memory: np.ndarray | None) -> np.ndarray:
        assert memory is not None
        leaf = tf.nest.flatten(observation)[self._leaf]
        features = self._cells(leaf) if self._is_grid else self._features(leaf)
        rows, blocks = np.nonzero(~np.take_along_axis(memory["seen"], features, 1))
        size = self.counts.shape[1]  # cells that share a place can show one feature twice
        rows, new = np.divmod(np.unique(rows * size + features[rows, blocks]), size)
        stages = memory["stage"][rows]
        memory["seen"][rows, new] = True
        np.add.at(self.counts, (stages, new), 1)
        bonus = np.zeros(len(memory))
        np.maximum.at(bonus, rows, self.counts[stages, new] ** -self._power)
        return bonus

    def metrics(self) -> dict[str, float]:
        return {
            "first_visit_share": self._episodes.paid_share,
            "features_seen": float(np.count_nonzero(self.counts)),
        } | ({"scenes_seen": float(self.scenes_seen)} if self._scenes > 1 else {})

    def _hear(self, reward: np.ndarray, memory: np.ndarray | None) -> None:
        assert memory is not None
        for row in np.flatnonzero((reward > 0) & (memory["stage"] < self._stages - 1)):
            memory["stage"][row] += 1
            memory["seen"][row] = False

    def _cells(self, grids: np.ndarray) -> np.ndarray:
        """`[n, cells]`: the number of each cell's feature."""
        cells = grids.reshape(len(grids), grids.shape[1] * grids.shape[2], -1)
        contents = np.moveaxis(cells[..., -len(self._codes) :] - self._lowest, 2, 0)
        codes = np.ravel_multi_index(tuple(contents), tuple(self._codes))
        return codes + self._codes.prod() * np.array(self._places)

    def _features(self, images: np.ndarray) -> np.ndarray:
        """`[n, blocks]`: the number of each block's feature. A remainder at an edge is left out."""
        (rows, columns), (height, width) = self._grid, self._block
        newest = images[:, : rows * height, : columns * width, -self._channels :]
        # Sums of slices, since NumPy is slow to reduce over short axes.
        bands = sum(newest[:, start::height].astype(np.int32) for start in range(height))
        totals = sum(np.asarray(bands)[:, :, start::width] for start in range(width))
        levels = np.reshape(totals * self._levels // (256 * height * width), (len(images), -1))
        places = np.arange(levels.shape[1])
        if self._scenes > 1:
            places = places + len(places) * self._scenes_of(levels.astype(np.uint8))[:, None]
        return levels + self._levels * places

    def _scenes_of(self, levels: np.ndarray) -> np.ndarray:
        """`[n]`: the nearest scene to each frame. One that is far from all begins another."""
        while True:
            known = int(self.scenes_seen)
            unlike = np.count_nonzero(levels[:, None] != self.scene_levels[:known], 2)
            is_far = (unlike > _NEW_SCENE * levels.shape[1]).all(1)
            if known == self._scenes or not is_far.any():
                return unlike.argmin(1)
            self.scene_levels[known] = levels[is_far.argmax()]
            self.scenes_seen += 1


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
