"""Checks the settings that define an environment, and builds one copy of it from them."""

import contextlib
import dataclasses
import functools
import importlib
import pkgutil
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs import registration

from tfa_ext import errors
from tfa_ext.environments import (
    envpool_backend,
    envpool_families,
    habits,
    ids,
    notices,
    py_adapter,
    quiet,
    repeat,
    secrets,
    taking_apart,
    vector_env,
)
from tfa_ext.environments import reset_options as options_lib
from tfa_ext.environments.atari import protocol as protocol_lib
from tfa_ext.environments.spaces import preprocessing as preprocessing_lib

EnvName = str | Callable[..., Any]
Wrapper = tuple[Callable[..., gymnasium.Env], dict[str, Any]]  # with its keyword arguments

_KWARGS = "load_environment.env_kwargs"
_WRAPPERS = "load_environment.wrappers"
_REPEAT = "load_environment.action_repeat"
_LIMIT = "load_environment.max_episode_steps"
_BACKENDS = ("gymnasium", "single", "vector", "envpool", *protocol_lib.EMULATORS)
_BAD_ARGUMENT = (TypeError, ValueError, LookupError, AssertionError, gymnasium.error.Error)


@dataclasses.dataclass(frozen=True)
class Definition:
    """All that is needed to build one environment, here or in a worker."""

    name: str
    module: str | None  # that of `module:Id`, whose import may prepare more than the id
    origin: registration.EnvSpec | Callable[..., Any]
    kwargs: dict[str, Any]
    wrappers: tuple[Wrapper, ...]
    max_episode_steps: int | None  # of the environment's own steps
    preprocessing: preprocessing_lib.Preprocessing
    atari: protocol_lib.Rules | None
    backend: str
    action_repeat: int = 1
    reset_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    emulator: str | None = None  # of Atari, if the user has chosen one
    is_vector: bool = False  # whether even a single copy is made as a `VectorEnv`
    wants_vector: bool = False  # whether a batch should be one `VectorEnv`
    batch: tuple[int, ...] = ()  # the indices of all the rows of a `VectorEnv` that is taken apart
    is_async: bool = False  # whether that is an `AsyncVectorEnv`
    is_for_learning: bool = False  # else what only learning would suffer from is not refused
    is_saved: bool = False  # whether its states will be saved and restored

    @property
    def needs_single_copies(self) -> str | None:
        """The setting, if any, that a `VectorEnv` cannot follow."""
        has_own_limit = self.max_episode_steps and not isinstance(self.origin, registration.EnvSpec)
        given = {_WRAPPERS: self.wrappers, _REPEAT: self.action_repeat > 1, _LIMIT: has_own_limit}
        given[options_lib.SETTING] = self.reset_options
        return next((name for name, is_set in given.items() if is_set), None)

    @property
    def is_native_atari(self) -> bool:
        """Whether ALE's vector environment can run this."""
        return self.atari is not None and not self.atari.other_kwargs and not self.wrappers

    @property
    def runs_in_threads(self) -> bool:
        """Whether a native library steps the whole batch, so that workers are of no use."""
        return self.is_native_atari or self.backend != "gymnasium"

    def import_code(self) -> Callable[..., Any]:
        """Imports and returns the class or function that creates the environment."""
        if not isinstance(self.origin, registration.EnvSpec):
            return self.origin
        entry_point = self.origin.vector_entry_point if self.is_vector else self.origin.entry_point
        with self.blaming(None):
            if self.module:
                importlib.import_module(self.module)
            return entry_point if callable(entry_point) else pkgutil.resolve_name(str(entry_point))

    def with_rendering(self) -> "Definition":
        """Returns a definition whose environments draw RGB frames, if they offer to."""
        metadata = getattr(self.import_code(), "metadata", None)
        if (
            self.atari is None
            and isinstance(metadata, Mapping)
            and "rgb_array" in metadata.get("render_modes", ())
        ):
            return self.rendering("rgb_array")
        return self

    def rendering(self, mode: str | None) -> "Definition":
        """Returns a definition whose environments have this render mode, if one is given."""
        if mode is None:
            return self
        if self.atari is not None:
            kwargs = {**self.atari.other_kwargs, "render_mode": mode}
            return dataclasses.replace(
                self, atari=dataclasses.replace(self.atari, other_kwargs=kwargs)
            )
        return dataclasses.replace(self, kwargs={**self.kwargs, "render_mode": mode})

    def make(self) -> gymnasium.Env:
        """Returns a new environment inside its wrappers."""
        if self.is_vector:
            batch = self.make_vector(1)
            if taking_apart.is_bare(batch):
                return self._wrap_row(
                    vars(batch)["envs"].pop(), isinstance(batch, taking_apart.WasAsync)
                )
            return self._wrap(vector_env.OneRow(habits.with_masks(batch, self.preprocessing)))
        with self._making():
            env = self._make_plain()
        return self._wrap(env)

    def copies(
        self, indices: Sequence[int], create: Callable[[int, taking_apart.Maker], gymnasium.Env]
    ) -> Iterable[gymnasium.Env]:
        """The environments of these indices, each made in a call to `create`."""
        if not self.batch:
            return (create(index, self.make) for index in indices)

        def build(index: int, make_row: taking_apart.Maker) -> gymnasium.Env:
            return create(index, lambda: self._wrap_row(make_row(), self.is_async))

        builders = {index - self.batch[0]: functools.partial(build, index) for index in indices}
        count = len(self.batch)
        return taking_apart.copies(functools.partial(self.make_vector, count), count, builders)

    def make_batch(self, count: int, num_threads: int) -> gymnasium.vector.VectorEnv:
        """Returns `count` new environments that are stepped in one call."""
        if self.backend == "envpool":
            with self.make() as original:
                return envpool_backend.MatchedPool(original, count, num_threads)
        return self._guard(self.make_vector(count))

    def make_vector(
        self, count: int, substitute: taking_apart.Substitute = list
    ) -> gymnasium.vector.VectorEnv:
        """Returns what the function or the vector entry point makes."""
        with self._making(), taking_apart.constructors(substitute):
            kwargs = secrets.reveal(self.kwargs, _KWARGS)
            if isinstance(self.origin, registration.EnvSpec):
                limit = (
                    {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
                )
                env = gymnasium.make_vec(self.origin, count, "vector_entry_point", **kwargs | limit)
            else:
                env = self.origin(num_envs=count, **kwargs)
        return vector_env.checked(env, self.name, count)

    def _making(self) -> contextlib.AbstractContextManager[None]:
        self.import_code()
        quiet.route_mujoco_warnings()
        return self.blaming(_KWARGS if self.kwargs else None)

    def _guard(self, env: Any) -> Any:
        if self.is_for_learning:
            habits.refuse_unsaved_state(env)
        return habits.with_masks(env, self.preprocessing)

    def _wrap_row(self, env: gymnasium.Env, is_async: bool) -> gymnasium.Env:
        is_unread = preprocessing_lib.VECTOR_ENV in self.preprocessing.read_as
        return self._wrap(habits.Unread(env, is_async) if is_unread else env)

    def _wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.max_episode_steps and not isinstance(self.origin, registration.EnvSpec):
            env = gymnasium.wrappers.TimeLimit(env, self.max_episode_steps)
        for wrapper, kwargs in self.wrappers:
            with self.blaming(_WRAPPERS):
                env = wrapper(env, **secrets.reveal(kwargs, _WRAPPERS))
            if not isinstance(env, gymnasium.Env):
                raise errors.refuse(_WRAPPERS, wrapper, "functions that return a gymnasium.Env")
            if self.atari is not None and isinstance(env, gymnasium.wrappers.AtariPreprocessing):
                raise errors.ConfigError(
                    "AtariPreprocessing would skip frames a second time. Remove it, and use the "
                    "settings of AtariProtocol and Preprocessing.",
                    _WRAPPERS,
                )
        if self.reset_options:
            env = options_lib.WithOptions(env, self.reset_options)
        env = self._guard(env)
        if self.action_repeat > 1:
            return repeat.ActionRepeat(env, self.action_repeat, self.preprocessing)
        return env

    def _make_plain(self) -> gymnasium.Env:
        if self.atari is not None:
            from tfa_ext.environments.atari import emulator  # Only Atari should load ALE.

            return emulator.AtariEmulator(self.atari, self.preprocessing.grayscale, self.is_saved)
        kwargs = secrets.reveal(self.kwargs, _KWARGS)
        if isinstance(self.origin, registration.EnvSpec):
            # `InProcess` checks order and data itself, at less cost than Gymnasium's wrappers.
            spec = dataclasses.replace(self.origin, order_enforce=False, disable_env_checker=True)
            return gymnasium.make(spec, self.max_episode_steps, **kwargs)
        env = self.origin(**kwargs)
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise errors.ConfigError(
                f"{self.name} makes a VectorEnv, but takes no num_envs. {vector_env.HOW_TO_GIVE}",
                ids.SETTING,
            )
        if py_adapter.is_py_environment(env):
            env = py_adapter.PyEnvironmentAdapter(env, self.is_for_learning)
        if not isinstance(env, gymnasium.Env):
            raise errors.ConfigError(
                f"{self.name} returned {secrets.hide(repr(env)):.80}. It must return one "
                "gymnasium.Env or one unbatched TF-Agents PyEnvironment.",
                ids.SETTING,
            )
        return env

    @contextlib.contextmanager
    def blaming(self, setting: str | None) -> Iterator[None]:
        """Turns the exceptions that mean a missing package or a bad argument into refusals."""
        try:
            yield
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise ids.missing_package(self.name, error) from secrets.as_cause(error)
        except _BAD_ARGUMENT as error:
            if isinstance(error, errors.ConfigError):
                error.args = (secrets.hide(str(error)),)
                raise
            if setting is None:
                raise
            place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
            raise errors.ConfigError(
                f"{self.name} could not be built with the given {setting}. {type(error).__name__}: "
                f"{secrets.hide(str(error))} ({place.filename}, line {place.lineno})",
                setting,
            ) from secrets.as_cause(error)


def define(
    env_name: EnvName,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    max_episode_steps: int | None = None,
    preprocessing: preprocessing_lib.Preprocessing | None = None,
    atari_protocol: protocol_lib.AtariProtocol | None = None,
    backend: str = "gymnasium",
    action_repeat: int = 1,
    reset_options: Mapping[str, Any] | None = None,
) -> Definition:
    """Returns the definition for these arguments of `load_environment`, or refuses them."""
    kwargs = {} if env_kwargs is None else env_kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise errors.refuse(_KWARGS, env_kwargs, "a dict such as {'size': 10}")
    if not isinstance(wrappers, list | tuple):
        raise errors.refuse(_WRAPPERS, wrappers, "a list of wrappers")
    action_repeat = errors.check_int(_REPEAT, action_repeat)
    if max_episode_steps is not None:
        max_episode_steps = action_repeat * errors.check_int(_LIMIT, max_episode_steps)
    batching = backend  # these three differ only in how Gymnasium's environments form a batch
    emulator = backend if backend in protocol_lib.EMULATORS else None
    backend = "gymnasium" if emulator or backend in ("single", "vector") else backend
    if backend != "gymnasium" and action_repeat > 1:
        wanted_value = f"1, or else set {envpool_families.BACKEND} = 'gymnasium'"
        raise errors.refuse(_REPEAT, action_repeat, wanted_value)
    if not isinstance(preprocessing, preprocessing_lib.Preprocessing | None):
        raise errors.refuse("load_environment.preprocessing", preprocessing, "a Preprocessing()")
    if not isinstance(atari_protocol, protocol_lib.AtariProtocol | None):
        raise errors.refuse("load_environment.atari_protocol", atari_protocol, "an AtariProtocol()")
    wanted = preprocessing or preprocessing_lib.Preprocessing()
    if backend != "gymnasium" and wrappers:
        raise errors.refuse(_WRAPPERS, wrappers, "(), since EnvPool steps no Python code")
    if errors.check_choice(envpool_families.BACKEND, backend, _BACKENDS) == "envpool":
        _check_for_envpool(env_name, kwargs)
    name, origin = _find(env_name)
    rules = None
    if isinstance(origin, registration.EnvSpec) and origin.entry_point == "ale_py.env:AtariEnv":
        protocol = atari_protocol or protocol_lib.AtariProtocol()
        rules = protocol_lib.merge_rules(origin.kwargs, kwargs, protocol, max_episode_steps)
        # The emulator repeats actions itself, and so keeps its native path.
        rules = dataclasses.replace(rules, frame_skip=rules.frame_skip * action_repeat)
        action_repeat = 1
        if causes := [*rules.other_kwargs, *(["wrappers"] if wrappers else [])]:
            if emulator in ("console", "cuda"):
                raise protocol_lib.refuse_console(emulator, f"it takes no {' or '.join(causes)}")
            notices.notify(
                f"{name}: the native vector path does not support {' or '.join(causes)}, so each "
                "game runs on an ALE of its own, by the same rules but more slowly. Set "
                "load_environment.num_workers = 'auto' to use every CPU."
            )
    elif emulator:
        raise protocol_lib.refuse_console(emulator, f"{name} is no Atari game")
    is_vector, wants_vector = (
        _as_vector(origin, kwargs, batching) if rules is None else (False,) * 2
    )
    if batching == "vector" and not (wants_vector or rules):
        wanted_value = f"'gymnasium', since {name} has no vector entry point"
        raise errors.refuse(envpool_families.BACKEND, batching, wanted_value)
    is_native = rules is not None or backend == "envpool" or name.startswith(ids.ENVPOOL)
    return Definition(
        name=name,
        module=env_name.rpartition(":")[0] if isinstance(env_name, str) else None,
        origin=origin,
        kwargs=dict(kwargs),
        wrappers=tuple(map(_find_wrapper, wrappers)),
        max_episode_steps=max_episode_steps,
        preprocessing=wanted,
        atari=rules,
        backend=backend,
        action_repeat=action_repeat,
        reset_options=options_lib.checked(reset_options, is_native),
        emulator=emulator,
        is_vector=is_vector,
        wants_vector=wants_vector,
    )


def _as_vector(origin: Any, kwargs: Mapping[str, Any], batching: str) -> tuple[bool, bool]:
    """`Definition.is_vector` and `wants_vector`.

    Gymnasium's own vector CartPole is no faster than a few plain ones, so it must be asked for.
    """
    if not isinstance(origin, registration.EnvSpec):
        is_vector = vector_env.takes_num_envs(origin, kwargs)
        return is_vector, is_vector and batching != "single"
    entry_point = None if origin.additional_wrappers else origin.vector_entry_point
    is_gymnasiums = str(entry_point).startswith("gymnasium.")
    is_asked = batching == "vector" or (batching == "gymnasium" and not is_gymnasiums)
    return origin.entry_point is None, entry_point is not None and is_asked


def _check_for_envpool(env_name: EnvName, kwargs: Mapping[str, Any]) -> None:
    if not isinstance(env_name, str) or not envpool_families.is_offered(env_name):
        raise envpool_families.refusal(env_name)
    if others := sorted(kwargs.keys() - {"max_steps"}):
        raise errors.ConfigError(
            f"EnvPool cannot follow {', '.join(others)} in {_KWARGS}; it takes only a maze's "
            f"max_steps. Set {envpool_families.BACKEND} = 'gymnasium'.",
            _KWARGS,
        )
    envpool_backend.import_envpool()


def _find(env_name: EnvName) -> tuple[str, registration.EnvSpec | Callable[..., Any]]:
    if isinstance(env_name, str):
        spec = ids.resolve(env_name)
        return spec.id, dataclasses.replace(spec, entry_point=ids.portable_entry_point(spec))
    if isinstance(env_name, gymnasium.vector.VectorEnv):
        raise errors.ConfigError(
            "A run makes its environments several times, for training, evaluating and resuming, "
            f"and a VectorEnv cannot be copied. {vector_env.HOW_TO_GIVE}",
            ids.SETTING,
        )
    if not callable(env_name):
        wanted = "a Gymnasium id, or a function that returns a new environment"
        raise errors.refuse(ids.SETTING, env_name, wanted)
    function = env_name.func if isinstance(env_name, functools.partial) else env_name
    return getattr(function, "__name__", type(function).__name__), env_name


def _find_wrapper(entry: Any) -> Wrapper:
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    wrapper, kwargs = entry if is_pair else (entry, {})
    if isinstance(wrapper, str):
        try:
            wrapper = pkgutil.resolve_name(wrapper)
        except (ImportError, AttributeError, ValueError) as error:
            raise errors.ConfigError(
                f"The wrapper {wrapper!r} cannot be imported: {error}. Write its full name, such "
                "as 'gymnasium.wrappers.TimeAwareObservation'.",
                _WRAPPERS,
            ) from error
    if not callable(wrapper) or not isinstance(kwargs, Mapping):
        wanted = "a list of wrappers, their full names, or (wrapper, keyword arguments) pairs"
        raise errors.refuse(_WRAPPERS, entry, wanted)
    return wrapper, dict(kwargs)
