"""From gin files and arguments to settings, and from settings to an algorithm."""

import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tf_keras

from tfa_ext import algorithms, console, errors
from tfa_ext.agents.algorithm import Algorithm
from tfa_ext.configuration.bindings import Bindings
from tfa_ext.environments.loading import EnvironmentInfo, inspect_environment
from tfa_ext.errors import ConfigError
from tfa_ext.training.settings import RETIRED, Settings

_MISSING_ARGUMENTS = re.compile(r"No values supplied .*?: \[(.*?)\].*?configurable '(\w+)'", re.S)


class Sources(NamedTuple):
    """What the user asked for, in rising precedence."""

    gin_files: Iterable[str | os.PathLike[str]] = ()
    gin_params: Iterable[str] | Mapping[str, Any] = ()
    overrides: Mapping[str, Any] = {}
    override_origin: str = "the argument {}"


def read_sources(bindings: Bindings, sources: Sources) -> Settings:
    """Binds what the user gave. The defaults for the kind of environment are not in yet."""
    for name in sources.gin_files:
        bindings.read_file(name)
    if isinstance(sources.gin_params, Mapping):
        for name, value in sources.gin_params.items():
            bindings.bind(name, value, "gin_param")
    else:
        for text in sources.gin_params:
            bindings.read_text(text.strip(), f"gin_param `{text}`")
    wanted, bound = sources.overrides.get("algorithm"), bindings.get("train_eval.algorithm")
    if wanted and bound and wanted != bound:
        raise ConfigError(
            f"This configuration is for {bound}, not {wanted}. Run it with `tfa-ext {bound}`.",
            "train_eval.algorithm",
        )
    for name, value in sources.overrides.items():
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        bindings.bind(f"train_eval.{name}", value, sources.override_origin.format(name))
    bindings.check_macros()
    agent = Settings().agent if bindings.get("train_eval.agent") else None
    if isinstance(agent, type) and bindings.get("train_eval.algorithm") is None:
        for name, entry in algorithms.TABLE.items():
            if issubclass(agent, pkgutil.resolve_name(entry.agent)):
                bindings.bind("train_eval.algorithm", name, "the class of train_eval.agent")
    return Settings()


def complete_settings(bindings: Bindings, given: Settings) -> tuple[Settings, EnvironmentInfo]:
    """Looks at the environment, and fills in what the user left open with defaults for its kind."""
    info = inspect_environment(given.env_name)
    if bindings.get("train_eval.env_name") is None:
        bindings.bind("train_eval.env_name", given.env_name, "the default")
    preset = f"{algorithms.TABLE[given.algorithm].presets}/{info.kind}.gin"
    bindings.read_defaults(preset)
    console.say(f"Defaults for {info.kind} environments come from {preset}.")
    settings = Settings()
    for name, successor in RETIRED.items():
        if getattr(settings, name) is not None:
            console.warn(f"Notice: {name} has no effect. {successor} replaces it.")
    return settings, info


def build_algorithm(settings: Settings, info: EnvironmentInfo) -> Algorithm:
    """Makes the agent as gin configures it, inside its algorithm."""
    entry = algorithms.TABLE[settings.algorithm]
    agent_class = pkgutil.resolve_name(entry.agent)
    precision = tf_keras.mixed_precision
    before = precision.global_policy()
    precision.set_global_policy("float32" if settings.precision == "float32" else "mixed_bfloat16")
    try:
        agent = (settings.agent or agent_class)(info.time_step_spec, info.action_spec)
    except TypeError as error:
        found = _MISSING_ARGUMENTS.search(str(error))
        if found is None:
            raise
        arguments, name = found.groups()
        raise ConfigError(
            f"@{name}() was called without {arguments}. Bind them; or write @{name}, without the "
            "brackets, if they are specs or the network, which the agent passes itself.",
            *(f"{agent_class.__name__}.{part}" for part in ("network", "optimizer")),
        ) from error
    finally:
        precision.set_global_policy(before)
    if not isinstance(agent, agent_class):
        wanted = f"a subclass of {agent_class.__name__}, or run it with its own algorithm"
        raise errors.refuse("train_eval.agent", settings.agent, wanted)
    return pkgutil.resolve_name(entry.builder)(agent)
