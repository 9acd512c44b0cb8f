"""The flags of the training commands, in Abseil's syntax like every TF-Agents script."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from tfa_ext.algorithms import Flag
from tfa_ext.configuration import successors
from tfa_ext.errors import ConfigError


class _Count(flags.ArgumentParser):
    """Takes 1e6 and 1_000_000 as well. The range is checked with the gin setting's."""

    def parse(self, argument: str) -> Any:
        try:
            number = float(argument)
        except ValueError:
            raise ValueError("give a whole number, such as 1000000 or 1e6") from None
        return int(number) if number.is_integer() else number


SETTINGS = {
    "root_dir": Flag("text", "The run folder. Repeat a command to resume its run."),
    "env_name": Flag("text", "A Gymnasium id, or module:Id. Default: LunarLander-v2. Also --env."),
    "num_environment_steps": Flag(
        "count", "Total agent steps, after warm-up. Also --num-timesteps."
    ),
    "num_parallel_environments": Flag("count", "Environments stepped together, over all workers."),
    "num_eval_episodes": Flag("count", "Episodes per evaluation. 0 turns evaluation off."),
    "eval_env_name": Flag("text", "The environment to evaluate on, if it is another."),
    "random_seed": Flag("count", "Repeats a run exactly. Default: 0."),
    "device": Flag("text", "auto, cpu or gpu. auto keeps a small network on the CPU."),
    "dry_run": Flag("switch", "Print the plan and stop, writing nothing."),
}
_REPEATABLE = {
    "gin_file": "A gin file, or a preset such as rnd/atari.gin. Repeatable; later ones win.",
    "gin_param": 'A binding, such as "Preprocessing.size=(42, 42)". Repeatable.',
}
_SWITCHES = {
    "logtostderr": "Print progress to stderr, not stdout. Also --alsologtostderr.",
    "help": "Show this list.",
}
_ALIASES = {
    "env": "env_name",
    "num_timesteps": "num_environment_steps",
    "alsologtostderr": "logtostderr",
    "h": "help",
}


class TrainingFlags:
    """A parsed command line. `overrides` holds only the settings that were given.

    Args:
        command: What comes before the flags, for the usage.
        settings: The command's flags that set a `train_eval` setting.
        arguments: What the user typed.
    """

    def __init__(
        self, command: str, settings: Mapping[str, Flag], arguments: Sequence[str]
    ) -> None:
        self._command = command
        self._settings = settings
        values = flags.FlagValues()
        for name, (kind, text, _) in self._settings.items():
            if kind == "switch":
                flags.DEFINE_bool(name, None, text, values)
            elif kind == "texts":
                flags.DEFINE_multi_string(name, None, text, values)
            else:
                parser = _Count() if kind == "count" else flags.ArgumentParser()
                flags.DEFINE(parser, name, None, text, values)
        for name, text in _REPEATABLE.items():
            flags.DEFINE_multi_string(name, [], text, values)
        for name, text in _SWITCHES.items():
            flags.DEFINE_bool(name, False, text, values)
        for alias, name in _ALIASES.items():
            flags.DEFINE_alias(alias, name, values)
        _parse(values, [_with_underscores(argument) for argument in arguments])

        self.gin_files, self.gin_params = values.gin_file, values.gin_param
        self.log_to_stderr, self.wants_help = values.logtostderr, values.help
        given = {name: values[name].value for name in self._settings}
        self.overrides = {name: value for name, value in given.items() if value is not None}

    def usage(self) -> str:
        texts = {name: flag.help for name, flag in self._settings.items()} | _REPEATABLE | _SWITCHES
        return "\n".join(
            [
                f"usage: tfa-ext {self._command} --root_dir=DIR [flags]",
                *(f"  --{name:<32}{text}" for name, text in texts.items()),
            ]
        )


def _with_underscores(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _parse(values: flags.FlagValues, arguments: list[str]) -> None:
    try:
        stray = values(["tfa-ext", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        if advice := successors.advice("train_eval", error.flagname):
            raise ConfigError(f"--{error.flagname} is not a flag. {advice}") from error
        near = difflib.get_close_matches(error.flagname, list(values), 1)
        near += [name for name in values if name.endswith(f"_{error.flagname}")]
        fix = f"Did you mean --{near[0]}? " if near else ""
        raise ConfigError(
            f"--{error.flagname} is not a flag. {fix}Other settings go in --gin_param; see --help."
        ) from error
    except flags.Error as error:
        raise ConfigError(f"{error}. See --help.") from error
    if stray:
        raise ConfigError(
            f"Unexpected argument {stray[0]!r}. Write --flag=value, and quote a value with spaces."
        )
