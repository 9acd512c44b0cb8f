"""Loads any Gymnasium environment as a batched TF-Agents `PyEnvironment`."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gin

from tfa_ext import errors
from tfa_ext.configuration import unused
from tfa_ext.console import format_count
from tfa_ext.environments import definition as definition_lib
from tfa_ext.environments import (
    envpool_families,
    footprint,
    identity,
    in_process,
    notices,
    source,
    vector_env,
    vector_source,
    watched,
)
from tfa_ext.environments.atari.protocol import AtariProtocol, refuse_overruled
from tfa_ext.environments.spaces import fields
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.environments.spaces.preprocessing import Preprocessing
from tfa_ext.environments.workers import pool
from tfa_ext.supervision import phases
from tfa_ext.supervision.memory import limits

if TYPE_CHECKING:
    from tf_agents.trajectories.time_step import TimeStep

    from tfa_ext.environments import batched

__all__ = [
    "AtariProtocol",
    "EnvironmentInfo",
    "Preprocessing",
    "inspect_environment",
    "load_environment",
    "load_viewer",
]

_WORKERS = "load_environment.num_workers"
_ONE_FOR_EACH = sys.maxsize  # workers, as an AsyncVectorEnv has


@gin.configurable(module="tfa_ext")
def load_environment(
    env_name: definition_lib.EnvName,
    num_envs: int = 1,
    seed: int | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    max_episode_steps: int | None = None,
    num_workers: int | str = 0,
    num_threads: int | None = None,
    first_index: int = 0,
    preprocessing: Preprocessing | None = None,
    atari_protocol: AtariProtocol | None = None,
    backend: str = "gymnasium",
    action_repeat: int = 1,
    reset_options: Mapping[str, Any] | None = None,
) -> "batched.BatchedEnvironment":
    """Returns `num_envs` copies of an environment as one batched `PyEnvironment`.

    Args:
        env_name: A Gymnasium id, `module:Id`, or a function that returns one `gymnasium.Env` or
            one unbatched `PyEnvironment`. With a parameter `num_envs`, it returns a `VectorEnv`.
        num_envs: The batch size.
        seed: With its index, decides each environment's random stream. None is unrepeatable.
        env_kwargs: Keyword arguments for the environment's constructor.
        wrappers: Applied in order, before preprocessing. Each is a Gymnasium wrapper, its full
            name as a string, or a pair of either and a dict of keyword arguments.
        max_episode_steps: Agent steps after which an episode is truncated. None keeps the id's.
        num_workers: Processes to spread the environments over. 0 steps them in this process, and
            'auto' starts one for each CPU that this process may use.
        num_threads: Threads for Atari and EnvPool. None means one for each such CPU.
        first_index: The index of the first environment, when this batch is part of a larger one.
        preprocessing: None means `Preprocessing()`, as configured by gin.
        atari_protocol: None means `AtariProtocol()`, as configured by gin.
        backend: 'envpool' steps the same task in EnvPool, for the ids that it is offered for.
            'vector' and 'single' say whether an id's own vector entry point is used. 'console',
            'cuda' and 'ale' choose Atari's emulator.
        action_repeat: The environment's steps for each agent step. Their rewards add up.
        reset_options: The `options` of every reset.
    """
    num_envs = errors.check_int("load_environment.num_envs", num_envs)
    seeds = _seeds(seed, first_index, num_envs)
    rules = (max_episode_steps, preprocessing, atari_protocol, backend, action_repeat)
    definition = definition_lib.define(env_name, env_kwargs, wrappers, *rules, reset_options)
    definition = dataclasses.replace(definition, is_for_learning=True)
    if definition.atari is not None:
        refuse_overruled(definition.kwargs, definition.atari)
    if num_workers and definition.runs_in_threads:
        notices.notify(f"{_WORKERS} has no effect: {definition.name} runs in native threads.")
    num_workers = _count_workers(num_workers, definition)
    if definition.wants_vector:
        definition, num_workers = _settle_vector(definition, seeds, num_workers)
    num_workers = min(num_workers, num_envs)
    num_threads = min(count_threads(num_threads), num_envs)
    from tfa_ext.environments import batched  # Slow, so it comes after every check.

    running: source.Source
    if definition.is_native_atari:
        running, place = _open_games(definition, seeds, num_threads)
    elif definition.backend == "envpool":
        running = vector_source.VectorSource(definition, seeds, num_threads)
        place = f"EnvPool, {format_count(num_threads, 'thread')}"
    elif definition.wants_vector:
        running = vector_source.VectorSource(definition, seeds, num_threads)
        place = "one VectorEnv"
    elif num_workers:
        running = pool.Pool(definition, seeds, num_workers)
        place = format_count(num_workers, "worker")
    else:
        running = in_process.InProcess(definition, seeds, phases.poll)
        place = "in-process"
        if num_envs > 1 and limits.cpu_limit() > 1:
            phases.suggest_workers()
    return batched.BatchedEnvironment(
        running, num_envs, describe_protocol(definition, running.layout, place)
    )


def load_viewer(
    env_name: definition_lib.EnvName, seed: int | None = None, renders: bool = True, **settings: Any
) -> "batched.Viewer":
    """Returns a batch of one in-process environment with `render()` and, on Atari, `ram()`.

    It follows the gin bindings of `load_environment`, whose keyword arguments override them.
    """
    definition, bound = _bound_definition(env_name, settings)
    seeds = _seeds(seed, bound.get("first_index", 0), 1)
    from tfa_ext.environments import batched

    running = watched.Watched(
        definition.with_rendering() if renders else definition, seeds, phases.poll
    )
    return batched.Viewer(running, describe_protocol(definition, running.layout, "in-process"))


@dataclasses.dataclass(frozen=True)
class EnvironmentInfo:
    """What `load_environment` would return, learnt from a single copy.

    Attributes:
        env_id: The id that is really loaded, or the name of the function that was given.
        kind: 'atari', 'pixels', 'continuous' or 'discrete': the first that applies.
        task: Texts that are the same in any process, and change whenever the task does. Only ids
            and numbers are legible in them.
        time_step_spec: The array spec of one environment's time step.
        action_spec: The array spec of one environment's action.
        definition: What builds one copy.
        layout: How its observations and actions are converted.
    """

    env_id: str
    kind: str
    task: dict[str, str]
    time_step_spec: "TimeStep"
    action_spec: Any
    definition: definition_lib.Definition = dataclasses.field(repr=False)
    layout: layout_lib.Layout = dataclasses.field(repr=False)
    _footprint: footprint.BatchCost = dataclasses.field(repr=False)

    def resident_bytes(self, num_envs: int) -> int:
        """The memory that a batch will add to the process tree, with workers and step buffers."""
        return self._footprint.resident_bytes(num_envs)

    @property
    def specs(self) -> tuple[Any, Any]:
        """Of an observation and of an action."""
        return self.time_step_spec.observation, self.action_spec

    @property
    def raw_forms(self) -> list[tuple[fields.Field, ...]]:
        """The leaves, for each form of raw observation. An Atari screen may be grey already."""
        first, *others = self.layout.leaves
        is_screen = self.kind == "atari" and first.image and first.raw_shape[2:] in ((), (3,))
        if not is_screen or first.shape[2] != 1 or first.channels_first:
            return [self.layout.leaves]
        shapes = ((*first.raw_shape[:2], 3), first.raw_shape[:2])
        return [(dataclasses.replace(first, raw_shape=shape), *others) for shape in shapes]

    @property
    def is_minigrid(self) -> bool:
        """Whether the observation is MiniGrid's own, as it also is in a user's subclass."""
        views = [x for x in self.layout.leaves if x.path == ("image",) and x.raw_shape[2:] == (3,)]
        has_codes = any(x.is_one_hot_grid or (x.high == 255).all() for x in views)
        return has_codes and self.kind == "discrete" and self.layout.has_mission

    @property
    def gains_from_envpool(self) -> bool:
        """Whether EnvPool has this environment and would make a run faster."""
        plan = self.definition
        is_maze = self.env_id.startswith("MiniGrid-") and envpool_families.is_offered(self.env_id)
        is_plain = not (
            plan.wrappers or plan.kwargs or plan.reset_options or plan.action_repeat > 1
        )
        return is_maze and plan.backend == "gymnasium" and is_plain


def inspect_environment(env_name: definition_lib.EnvName, **settings: Any) -> EnvironmentInfo:
    """Builds one copy of an environment, in a worker if workers are asked for, and closes it.

    It follows the gin bindings of `load_environment`, whose keyword arguments override them.
    """
    definition, bound = _bound_definition(env_name, settings)
    num_workers = _count_workers(bound.get("num_workers", 0), definition)
    num_threads = count_threads(bound.get("num_threads"))
    seeds = _seeds(bound.get("seed") or 0, bound.get("first_index", 0), 1)
    task = identity.describe(definition)
    if definition.is_vector and definition.wants_vector and _form_of(definition) == "async":
        num_workers = num_workers or _ONE_FOR_EACH
    if definition.is_native_atari:  # opened, so that the plan sees what loading its code takes
        with contextlib.closing(_open_games(definition, seeds, 1)[0]) as games:
            layout = games.layout
        cost = footprint.BatchCost.of_native_atari(layout, games.row_bytes, num_threads)
    else:
        with identity.noting_bindings(task):
            measured = (
                pool.measure(definition, seeds)
                if num_workers
                else footprint.measure(definition, seeds, phases.poll)
            )
        layout, cost = measured.layout, footprint.BatchCost.of_measured(measured, num_workers)
    has_image = any(leaf.image is not None for leaf in layout.leaves)
    if not has_image:
        unused.declare(
            "no observation is an image", "Preprocessing.size", "Preprocessing.grayscale"
        )
    if definition.runs_in_threads and bound.get("num_workers"):
        unused.declare(f"{definition.name} runs in native threads", _WORKERS)
    from tfa_ext.environments import batched

    if definition.atari is not None:
        kind = "atari"
    elif has_image:
        kind = "pixels"
    else:
        kind = "continuous" if layout.action.has_amounts else "discrete"
    both_specs = batched.time_step_spec(layout), batched.action_spec(layout)
    return EnvironmentInfo(definition.name, kind, task, *both_specs, definition, layout, cost)


def _open_games(
    definition: definition_lib.Definition, seeds: Mapping[int, int], num_threads: int
) -> tuple[Any, str]:
    from tfa_ext.environments.atari import choice  # Only Atari should load ALE.

    assert definition.atari is not None
    given = (definition.atari, definition.preprocessing, definition.emulator)
    return choice.open_games(*given, seeds, num_threads)


def _settle_vector(
    definition: definition_lib.Definition, seeds: Mapping[int, int], num_workers: int
) -> tuple[definition_lib.Definition, int]:
    """Returns a definition that `wants_vector` only if it can have one, and the workers."""
    form = _form_of(definition)
    by_row = dataclasses.replace(definition, wants_vector=False)
    if form in ("sync", "async"):
        if (
            form == "async" and definition.is_vector
        ):  # or the plan, of the plain id, would lack them
            num_workers = num_workers or _ONE_FOR_EACH
        apart = dataclasses.replace(by_row, is_vector=True, batch=tuple(seeds))
        return dataclasses.replace(apart, is_async=form == "async"), num_workers
    setting = _WORKERS if num_workers else definition.needs_single_copies
    if setting or form == "rows":
        deaf = f"its reset does not read options[{vector_env.RESET_MASK!r}], as SAME_STEP needs"
        why = f"{setting} is set" if setting else deaf
        notices.notify(f"{definition.name} is stepped one row at a time, which is slower: {why}.")
        return by_row, num_workers
    if form == "wrapped async":
        notices.notify(
            f"{definition.name} has vector wrappers around its AsyncVectorEnv, so its copies are "
            "stepped in this process. To have workers, wrap each copy instead."
        )
    return definition, 0


def _form_of(definition: definition_lib.Definition) -> str:
    with (
        source.blaming(None, source.CREATING),
        contextlib.closing(definition.make_vector(1)) as one,
    ):
        return vector_env.form_of(one)


def _bound_definition(
    env_name: definition_lib.EnvName, overrides: Mapping[str, Any]
) -> tuple[definition_lib.Definition, dict[str, Any]]:
    """Returns the definition that `load_environment` would use, and all its arguments."""
    bound = {**gin.get_bindings(load_environment), **overrides}
    of_batch = ("env_name", "num_envs", "seed", "num_workers", "num_threads", "first_index")
    of_definition = {key: value for key, value in bound.items() if key not in of_batch}
    return definition_lib.define(env_name, **of_definition), bound


def _seeds(seed: int | None, first_index: int, count: int) -> dict[int, int]:
    if seed is not None:
        seed = errors.check_int("load_environment.seed", seed, 0)
    first_index = errors.check_int("load_environment.first_index", first_index, 0)
    return source.derive_seeds(seed, first_index, count)


def _count_workers(num_workers: int | str, definition: definition_lib.Definition) -> int:
    if isinstance(num_workers, str) and num_workers != "auto":
        raise errors.refuse(_WORKERS, num_workers, "a whole number, or 'auto'")
    count = (
        count_threads(None) if num_workers == "auto" else errors.check_int(_WORKERS, num_workers, 0)
    )
    return 0 if definition.runs_in_threads else count


def count_threads(num_threads: int | None) -> int:
    if num_threads is None:
        return limits.cpu_limit()
    return errors.check_int("load_environment.num_threads", num_threads)


def describe_protocol(
    definition: definition_lib.Definition, layout: layout_lib.Layout, place: str
) -> str:
    parts = [place, layout.summary()]
    if definition.action_repeat > 1:
        parts.insert(0, f"each action held for {definition.action_repeat} of its steps")
    if definition.atari is not None:
        parts.insert(0, definition.atari.summary())
    elif cap := definition.max_episode_steps or getattr(
        definition.origin, "max_episode_steps", None
    ):
        parts.insert(0, f"episodes capped at {cap:,} steps")
    return f"{definition.name}: {'; '.join(parts)}"
