"""From gin files and arguments to settings, and from settings to an algorithm."""

import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gin
import tf_keras

from tfa_ext import algorithms, console, errors
from tfa_ext.agents.algorithm import Algorithm
from tfa_ext.configuration import files, saved
from tfa_ext.configuration.bindings import Bindings
from tfa_ext.environments.loading import EnvironmentInfo, inspect_environment
from tfa_ext.errors import ConfigError
from tfa_ext.reporting import run_files
from tfa_ext.training.settings import RETIRED, Settings

_RESUMED, _SOURCE = "resumed", "init_from"
_OF_THE_MACHINE = tuple(
    f"train_eval.{n}" for n in ("root_dir", "dry_run", "num_threads", "num_devices")
)
# A game's own preset is a whole recipe, so it is the default only beside settings like these.
_BESIDE_ANY_PRESET = (
    "train_eval.",
    "load_environment.num_",
    "RndPpoAgent.use_rnd",
    "RndPpoAgent.num_epochs",
)
_MISSING_ARGUMENTS = re.compile(r"No values supplied .*?: \[(.*?)\].*?configurable '(\w+)'", re.S)


class Sources(NamedTuple):
    """What the user asked for, in rising precedence."""

    gin_files: Iterable[str | os.PathLike[str]] = ()
    gin_params: Iterable[str] | Mapping[str, Any] = ()
    overrides: Mapping[str, Any] = {}
    override_origin: str = "the argument {}"


def read_sources(bindings: Bindings, sources: Sources, stored: Path | None = None) -> Settings:
    """Binds what the user gave, and beneath it any `stored` configuration, but no defaults yet."""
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
    if stored is not None:
        bindings.inherit(files.read_text(stored), stored, _OF_THE_MACHINE)
    bindings.check_macros()
    _stay_beside_saved_config(bindings)
    agent = Settings().agent if bindings.get("train_eval.agent") else None
    if isinstance(agent, type) and bindings.get("train_eval.algorithm") is None:
        for name, entry in algorithms.TABLE.items():
            if issubclass(agent, pkgutil.resolve_name(entry.agent)):
                bindings.bind("train_eval.algorithm", name, "the class of train_eval.agent")
    for name, flag in algorithms.TABLE[Settings().algorithm].flags.items():
        if flag.stands_for:
            bindings.redirect(f"train_eval.{name}", flag.stands_for)
    return Settings()


def earlier_config(given: Settings) -> str:
    """The saved configuration of the run to resume, or else of `init_from`, or else nothing.

    Its first line says which.
    """
    for role, root in ((_RESUMED, given.root_dir), (_SOURCE, given.init_from)):
        if root and (root / run_files.CONFIG).is_file() and (root / "checkpoints").is_dir():
            return f"{role}\n{files.read_text(root / run_files.CONFIG)}"
    return ""


def complete_settings(
    bindings: Bindings, given: Settings, earlier: str = ""
) -> tuple[Settings, EnvironmentInfo]:
    """Looks at the environment, and fills in what the user left open.

    A resumed run takes its own saved values, and a new one the defaults for its environment.
    """
    role, _, text = earlier.partition("\n")
    identity = ("train_eval.algorithm", "train_eval.env_name")
    inherits = role == _RESUMED and not any(bindings.contradicts(name, text) for name in identity)
    if inherits:
        path = given.root_dir / run_files.CONFIG
        bindings.inherit(text, path, _OF_THE_MACHINE)
        bindings.check_macros()
        given = Settings()
        console.say(f"The run keeps the values in {path}, except those that the command sets.")
    elif role:
        bindings.inherit_switches(text, "the earlier run")
    info = look_at_environment(bindings, given)
    if bindings.get("train_eval.env_name") is None:
        bindings.bind("train_eval.env_name", given.env_name, "the default")
    if not inherits:
        before = _environment_bindings()
        _read_defaults(bindings, algorithms.TABLE[given.algorithm], info)
        if _environment_bindings() != before:  # or the checkpoint would record the first look's
            info = look_at_environment(bindings, given)
    settings = Settings()
    for name, successor in RETIRED.items():
        if getattr(settings, name) is not None:
            console.warn(f"Notice: {name} has no effect. {successor} replaces it.")
    return settings, info


def look_at_environment(bindings: Bindings, settings: Settings) -> EnvironmentInfo:
    """Builds one copy, after naming any code that a saved configuration has it import."""
    if (path := bindings.saved_file_of("train_eval.env_name")) and ":" in str(settings.env_name):
        saved.announce_import(settings.env_name.rpartition(":")[0], str(path))
    if path := bindings.saved_file_of("load_environment.wrappers"):
        wrappers = gin.get_bindings("load_environment")["wrappers"]
        for entry in wrappers if isinstance(wrappers, list | tuple) else ():
            name = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(name, str):
                saved.announce_import(name, str(path))
    return inspect_environment(settings.env_name)


def _environment_bindings() -> list[dict[str, Any]]:
    owners = ("load_environment", "AtariProtocol", "Preprocessing")
    return [gin.get_bindings(f"tfa_ext.{owner}", resolve_references=False) for owner in owners]


def _stay_beside_saved_config(bindings: Bindings) -> None:
    """A copied or moved run's configuration still names the original folder."""
    path, named = bindings.saved_file_of("train_eval.root_dir"), bindings.get("train_eval.root_dir")
    if path and (path.parent / "checkpoints").is_dir():
        bindings.bind("train_eval.root_dir", str(path.parent), f"the place of {path}")
        if os.path.realpath(os.path.expanduser(str(named))) != str(path.parent):
            console.warn(
                f"Notice: the run is in {path.parent}, beside its gin file, not in {named}."
            )


def _read_defaults(bindings: Bindings, entry: algorithms.Entry, info: EnvironmentInfo) -> None:
    given, preset = bindings.given(), f"{entry.presets}/{info.kind}.gin"
    if info.kind == "continuous" and entry.is_discrete_only:
        return  # the agent refuses these actions, by its name
    bindings.read_defaults(preset)
    console.say(f"Defaults for {info.kind} environments come from {preset}.")
    for game, own in entry.games.items():
        if game not in info.env_id or bindings.has_read_a_file:
            continue
        if all(name.startswith(_BESIDE_ANY_PRESET) for name in given):
            bindings.read_defaults(own)
            console.say(f"Those for {game} come from {own}.")
        else:
            console.warn(f"Notice: --gin_file={own} learns this game far sooner than {preset}.")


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
