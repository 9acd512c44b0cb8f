"""From gin files and arguments to settings, and from settings to an algorithm."""

import inspect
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
from tfa_ext.configuration import files, received, saved, successors, unused, vetting
from tfa_ext.configuration.bindings import Bindings
from tfa_ext.environments import definition, ids
from tfa_ext.environments.loading import EnvironmentInfo, inspect_environment
from tfa_ext.errors import ConfigError
from tfa_ext.training.settings import DEFAULT_ENV_NAME, Settings

_RESUMED, _SOURCE = "resumed", "init_from"
_OF_THE_MACHINE = tuple(
    f"train_eval.{n}" for n in ("root_dir", "dry_run", "num_threads", "num_devices", "device")
)
_SET_BY_THE_RUN = {
    "load_environment.env_name": "train_eval.env_name names the environment",
    "load_environment.first_index": "the run numbers its environments itself",
    "load_environment.num_envs": "train_eval.num_parallel_environments counts the environments",
    "load_environment.seed": "train_eval.random_seed seeds the environments",
}
_MISSING_ARGUMENTS = re.compile(r"No values supplied .*?: \[(.*?)\].*?configurable '(\w+)'", re.S)


class Sources(NamedTuple):
    """What the user asked for, in rising precedence."""

    gin_files: Iterable[str | os.PathLike[str]] = ()
    gin_params: Iterable[str] | Mapping[str, Any] = ()
    overrides: Mapping[str, Any] = {}
    override_origin: str = "the argument {}"
    owns_process: bool = False

    @classmethod
    def of(
        cls, root_dir: Any, gin_file: Any, gin_param: Any, settings: dict[str, Any]
    ) -> "Sources":
        """From the arguments of a call in Python."""
        return cls(
            [gin_file] if isinstance(gin_file, str | os.PathLike) else gin_file,
            [gin_param] if isinstance(gin_param, str) else gin_param,
            settings if root_dir is None else {"root_dir": root_dir, **settings},
        )


def read_sources(bindings: Bindings, sources: Sources, stored: Path | None = None) -> Settings:
    """Binds what the user gave, and beneath it any `stored` configuration, but no defaults yet."""
    with successors.for_agent(_agent_name(sources.overrides.get("algorithm"))):
        _bind_sources(bindings, sources)
    if stored is not None:
        bindings.inherit(files.read_text(stored), stored, _OF_THE_MACHINE)
    _check(bindings)
    _stay_beside_saved_config(bindings)
    agent = Settings().agent if bindings.get("train_eval.agent") else None
    if isinstance(agent, type) and bindings.get("train_eval.algorithm") is None:
        for name, entry in algorithms.TABLE.items():
            if issubclass(agent, pkgutil.resolve_name(entry.agent)):
                bindings.bind("train_eval.algorithm", name, "the class of train_eval.agent")
    for name, flag in algorithms.TABLE[Settings().algorithm].flags.items():
        if flag.stands_for:
            bindings.table.redirect(f"train_eval.{name}", flag.stands_for)
    given = Settings()
    for root in (given.root_dir, given.init_from):
        if root and received.is_run_folder(root):
            bindings.hide_code(root)
    return given


def _bind_sources(bindings: Bindings, sources: Sources) -> None:
    for name in sources.gin_files:
        bindings.read_file(name)
    if isinstance(sources.gin_params, Mapping):
        for name, value in sources.gin_params.items():
            bindings.bind(name, value, "gin_param")
    else:
        for text in sources.gin_params:
            if not isinstance(text, str):
                raise errors.refuse("gin_param", text, "text, a list of texts, or one dict")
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


def _check(bindings: Bindings) -> None:
    bindings.check_macros()
    vetting.check(bindings)


def _agent_name(algorithm: object) -> str:
    entry = algorithms.TABLE.get(str(algorithm))
    return entry.agent_name if entry else ""


def earlier_config(given: Settings) -> str:
    """The saved configuration of the run to resume, or else of `init_from`, or else nothing.

    Its first line says which.
    """
    for role, root in ((_RESUMED, given.root_dir), (_SOURCE, given.init_from)):
        if root and received.is_run_folder(root):
            return f"{role}\n{files.read_text(root / received.CONFIG)}"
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
        given = _inherit(bindings, given, text)
    elif role:
        bindings.inherit_plain(text, _kept_with_weights(given, text), "the earlier run")
    if bindings.find("train_eval.env_name") is None:
        _take_default_environment(bindings)
    info = look_at_environment(bindings, given)
    if (readings := info.layout.better_readings) and not role:  # stored weights keep their inputs
        bindings.bind_default("Preprocessing.read_as", repr(readings), "the environment")
        info = look_at_environment(bindings, given)
    if not inherits:
        before = _environment_bindings()
        _read_defaults(bindings, given, info)
        if _environment_bindings() != before:  # or the checkpoint would record the first look's
            info = look_at_environment(bindings, given)
    settle(bindings, given)
    return Settings(), info


def settle(bindings: Bindings, settings: Settings) -> None:
    """The last step before the agent is built, once every source has been read."""
    bindings.check_none_waits()
    for switch, part in algorithms.TABLE[settings.algorithm].switches.items():
        bindings.table.settle_switch(switch, part)


def look_at_environment(bindings: Bindings, settings: Settings) -> EnvironmentInfo:
    """Builds one copy, under any saved settings of the configurables that its code defines."""
    if bindings.has_waiting:
        definition.define(settings.env_name).import_code()
        _take_waiting(bindings)
    info = inspect_environment(settings.env_name)
    while _take_waiting(bindings):  # its constructor has imported more
        info = inspect_environment(settings.env_name)
    return info


def find_unused(bindings: Bindings, settings: Settings) -> unused.Unused:
    """The user's settings that have no effect. Call it once the algorithm has been built."""
    for name, why in _SET_BY_THE_RUN.items():
        unused.declare(why, name)
    entry = algorithms.TABLE[settings.algorithm]
    with successors.for_agent(entry.agent_name):
        return unused.find(bindings.table, entry.parts, ["tfa_ext.load_environment"])


def _inherit(bindings: Bindings, given: Settings, text: str) -> Settings:
    if isinstance(given.env_name, str) and ":" in given.env_name:
        ids.resolve(given.env_name)  # the user has named this module, so the folder need not
    path = given.root_dir / received.CONFIG
    bindings.inherit(text, path, _OF_THE_MACHINE)
    _check(bindings)
    console.say(f"The run keeps the values in {path}, except those that the command sets.")
    return Settings()


def _kept_with_weights(given: Settings, text: str) -> dict[str, str]:
    """The earlier run's name for each such setting, and this run's."""
    kept, ours = algorithms.KEPT_WITH_WEIGHTS, algorithms.TABLE[given.algorithm]
    names = {
        f"{owner}.{x}": f"{owner}.{x}" for owner in kept.keys() - {"Agent"} for x in kept[owner]
    }
    theirs = algorithms.TABLE.get(str(saved.value_of("train_eval.algorithm", text)), ours)
    keywords = inspect.signature(pkgutil.resolve_name(ours.agent).__init__).parameters
    shared = [each for each in kept["Agent"] if each in keywords]
    return names | {f"{theirs.agent_name}.{x}": f"tfa_ext.{ours.agent_name}.{x}" for x in shared}


def _take_waiting(bindings: Bindings) -> bool:
    has_taken = bindings.take_waiting()
    _check(bindings)
    return has_taken


def _take_default_environment(bindings: Bindings) -> None:
    for path in bindings.empty_files:
        raise ConfigError(
            f"{path} has no settings, and nothing else names an environment. Save the file with "
            "its settings, or give --env_name."
        )
    bindings.bind("train_eval.env_name", DEFAULT_ENV_NAME, "the default")


def _environment_bindings() -> list[dict[str, Any]]:
    owners = ("load_environment", "AtariProtocol", "Preprocessing")
    return [gin.get_bindings(f"tfa_ext.{owner}", resolve_references=False) for owner in owners]


def _stay_beside_saved_config(bindings: Bindings) -> None:
    """A copied or moved run's configuration still names the original folder."""
    binding, named = bindings.find("train_eval.root_dir"), bindings.get("train_eval.root_dir")
    if binding and binding.source.is_received and (path := binding.source.file):
        bindings.bind("train_eval.root_dir", str(path.parent), f"the place of {path}")
        if Path(os.path.expanduser(str(named))).resolve() != path.parent:
            console.warn(
                f"Notice: the run is in {path.parent}, beside its gin file, not in {named}."
            )


def _read_defaults(bindings: Bindings, given: Settings, info: EnvironmentInfo) -> None:
    entry = algorithms.TABLE[given.algorithm]
    kind = "minigrid" if entry.has_minigrid_preset and info.is_minigrid else info.kind
    if preset := entry.default_preset(kind):
        bindings.read_defaults(preset)
        console.say(f"Defaults for {kind} environments come from {preset}.")
    if not (given.search_steps or given.route):
        return
    if given.algorithm == "rnd" and kind in ("atari", "pixels"):
        bindings.read_defaults(preset := "rnd/pixels_route.gin")
        console.say(f"Defaults for learning a route come from {preset}.")
    elif given.algorithm in ("rnd", "acktr"):  # a route's rewards can be hundreds of steps apart
        bindings.bind_default(f"{entry.agent_name}.gamma", "0.997", "the default for a route")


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
