"""The batched `PyEnvironment` and its specs. The only module here that imports TensorFlow."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.environments import py_environment
from tf_agents.specs import array_spec
from tf_agents.trajectories import time_step as ts

from tfa_ext import errors, specs
from tfa_ext.environments import endings, rendering, watched
from tfa_ext.environments import source as source_lib
from tfa_ext.environments.spaces import fields, stacking
from tfa_ext.environments.spaces import layout as layout_lib

_HUGE = 1e30  # Gymnasium environments often write float32's largest value for "no bound".


class BatchedEnvironment(py_environment.PyEnvironment):
    """B environments that restart on their own: the step after a LAST is a FIRST.

    A `step` is a `send` and a `recv`. Between the two, workers, Atari and EnvPool go on stepping.

    Attributes:
        protocol: One line that says what is run, where, and with what preprocessing.
        endings: By row, the numbers in the `info` of each episode that the last step ended.
        num_whole: How many rows, from the first, play whole episodes from the true start.
    """

    def __init__(self, source: source_lib.Source, num_envs: int, protocol: str) -> None:
        super().__init__()
        self.protocol, self.num_whole = protocol, num_envs
        self.endings: Mapping[int, dict[str, float]] = {}
        self._source: source_lib.Source | None = source
        self._layout = source.layout
        self._is_stepping = False
        self._safe_name = functools.lru_cache(1024)(endings.safe_name)
        self._num_envs = num_envs
        self._time_step_spec = time_step_spec(self._layout)
        self._action_spec = action_spec(self._layout)
        self._stacks = {
            position: stacking.FrameStack(leaf.depth)
            for position, leaf in enumerate(self._layout.leaves)
            if leaf.depth > 1
        }

    @property
    def batched(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return self._num_envs

    def observation_spec(self) -> Any:
        return self._time_step_spec.observation

    def action_spec(self) -> Any:
        return self._action_spec

    def time_step_spec(self) -> ts.TimeStep:
        return self._time_step_spec

    def close(self) -> None:
        source, self._source = self._source, None
        if source is not None:
            source.close()

    def stop_stacking_images(self) -> None:
        """From now on an observation has only the newest frame of each image."""
        leaves = self._layout.leaves
        images = [i for i in self._stacks if specs.is_image(_leaf_spec(leaves[i], "leaf"))]
        self._stacks = {i: stack for i, stack in self._stacks.items() if i not in images}

    def send(self, action: Any, image: np.ndarray | None = None) -> None:
        """Begins a step. A source that can do so draws its one frame straight into `image`."""
        source = self._open_source()
        if hasattr(source, "target"):
            source.target = image
        if self._is_stepping or self._current_time_step is None:
            raise errors.TrainingError("Call send() only after reset(), step() or recv().")
        source.send(self._layout.action.check(action, self._num_envs))
        self._is_stepping = True

    def recv(self) -> ts.TimeStep:
        """Finishes the step that `send` began."""
        source = self._open_source()
        if not self._is_stepping:
            raise errors.TrainingError("Call recv() once after each send().")
        self._is_stepping = False
        step = self._current_time_step = self._time_step(source.recv())
        return step

    def _reset(self) -> ts.TimeStep:
        if self._is_stepping:
            self.recv()
        return self._time_step(self._open_source().reset())

    def _step(self, action: Any) -> ts.TimeStep:
        self.send(action)
        return self.recv()

    def _open_source(self) -> source_lib.Source:
        if self._source is None:
            raise errors.TrainingError("This environment has been closed. Load a new one.")
        return self._source

    def _time_step(self, steps: source_lib.Steps) -> ts.TimeStep:
        step_type, reward, discount, frames, ended = steps
        self.endings = ended and {
            row: {self._safe_name(key): number for key, number in numbers.items()}
            for row, numbers in ended.items()
        }
        for position, stack in self._stacks.items():
            frames[position] = stack.push(frames[position], step_type == source_lib.FIRST)
        return ts.TimeStep(step_type, reward, discount, self._layout.pack(frames))


class Viewer(BatchedEnvironment):
    """A batch of one environment that can also be watched."""

    def __init__(self, source: watched.Watched, protocol: str) -> None:
        super().__init__(source, 1, protocol)
        self.source, self._env = source, source.env

    def render(self, mode: str = "rgb_array") -> np.ndarray:
        """Returns the current picture as uint8 `[H, W, 3]`, before any preprocessing."""
        errors.check_choice("mode", mode, ["rgb_array"])
        self._open_source()
        return rendering.frame_of(self._env)

    def maze_cell(self) -> tuple[int, int] | None:
        """Returns the column and row of a MiniGrid agent, or None for any other environment."""
        cell = getattr(self._env.unwrapped, "agent_pos", None)
        return None if cell is None else (int(cell[0]), int(cell[1]))

    def ram(self) -> np.ndarray | None:
        """Returns an Atari console's 128 bytes of memory, or None for any other environment."""
        ale = getattr(self._env.unwrapped, "ale", None)
        return None if ale is None else ale.getRAM()


def time_step_spec(layout: layout_lib.Layout) -> ts.TimeStep:
    """Returns the spec of one environment's time step, with a unique name for each leaf."""
    names: list[str] = []
    for leaf in layout.leaves:
        is_mask = isinstance(leaf, fields.MaskField)
        name = specs.ACTION_MASK if is_mask else _safe_name(leaf.path)
        name = specs.one_hot_name(name) if leaf.is_one_hot_grid else name
        while name in names or specs.stack_depth(array_spec.ArraySpec((), np.uint8, name)) > 1:
            name = specs.one_hot_name(name) if leaf.is_one_hot_grid else f"{name}_"
        names.append(name)
    return ts.time_step_spec(layout.pack(list(map(_leaf_spec, layout.leaves, names))))


def action_spec(layout: layout_lib.Layout) -> Any:
    """Returns the spec of one environment's action, with a unique name for each part."""
    found: dict[str, array_spec.BoundedArraySpec] = {}
    for path, part in layout.action.parts.items():
        name = _safe_name(path, "action")
        while name in found:
            name += "_"
        low, high = _compact(part.low, part.dtype), _compact(part.high, part.dtype)
        found[name] = array_spec.BoundedArraySpec(part.shape, part.dtype, low, high, name)
    return layout.action.pack(list(found.values()))


def misfit(given: tuple[Any, Any], of_training: tuple[Any, Any]) -> str | None:
    """How the specs of observations and of actions differ from those of training."""
    for part, *both in zip(("observations", "actions"), given, of_training, strict=True):
        theirs, ours = (_outline(each, part == "actions") for each in both)
        if theirs != ours:
            return f"{part} are {theirs:.300}, where training has {ours:.300}"
    return None


def _outline(spec: Any, is_action: bool) -> str:
    """A network reads an observation's bounds, unless it holds floats."""

    def describe(leaf: Any) -> str:
        ends = [np.asarray(getattr(leaf, end, None)).tolist() for end in ("minimum", "maximum")]
        matter = is_action or leaf.dtype.kind != "f"
        return f"{leaf.dtype} {leaf.shape}" + " from {} to {}".format(*ends) * matter

    return str(tf.nest.map_structure(describe, spec))


def _safe_name(path: tuple[Any, ...], start: str = "observation") -> str:
    """Returns a name that is valid for a tensor and for an input of a SavedModel."""
    name = "_".join([start, *map(str, path)]).lower()
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in name)


def _leaf_spec(leaf: fields.Field, name: str) -> array_spec.ArraySpec:
    shape, low, high = leaf.shape, _compact(leaf.low, leaf.dtype), _compact(leaf.high, leaf.dtype)
    if leaf.depth > 1:
        shape = (*shape[:-1], shape[-1] * leaf.depth)
        low, high = np.minimum(low, 0), np.maximum(high, 0)  # the padding after a reset
        low, high = (np.tile(bound, leaf.depth) if bound.ndim else bound for bound in (low, high))
    name = specs.stacked_name(name, leaf.depth)
    if np.any(low < -_HUGE) or np.any(high > _HUGE):
        return array_spec.ArraySpec(shape, leaf.dtype, name)
    return array_spec.BoundedArraySpec(shape, leaf.dtype, low, high, name)


def _compact(bound: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a scalar for a bound that is the same everywhere, as stock networks prefer."""
    if dtype.kind == "f":
        bound = bound.astype(np.float64)  # TF-Agents warns of integer bounds on a float spec.
        bound = np.where(np.abs(bound) > np.finfo(dtype).max, np.copysign(np.inf, bound), bound)
    values = np.unique(bound)
    return values.reshape(()) if len(values) == 1 else bound
