"""Gives the same `options` to every reset of an environment."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium

from tfa_ext import errors
from tfa_ext.environments import py_adapter, secrets

SETTING = "load_environment.reset_options"


def checked(options: Any, is_native: bool) -> dict[str, Any]:
    """`is_native` says that the environment is an Atari game or one of EnvPool's."""
    if not isinstance(options, Mapping | None):
        raise errors.refuse(SETTING, options, "a dict such as {'level': 3}")
    if options and is_native:
        raise errors.refuse(SETTING, options, "None, since Atari and EnvPool read no options")
    return dict(options or {})


class WithOptions(gymnasium.Wrapper):
    """A caller's own options replace those with the same keys."""

    def __init__(self, env: gymnasium.Env, options: Mapping[str, Any]) -> None:
        if isinstance(env.unwrapped, py_adapter.PyEnvironmentAdapter):
            raise errors.refuse(SETTING, options, "None, since a PyEnvironment's reset takes none")
        super().__init__(env)
        self._options = secrets.reveal(options, SETTING)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        own = copy.deepcopy(self._options)  # an environment may pop what it reads
        return self.env.reset(seed=seed, options=own | (options or {}))
