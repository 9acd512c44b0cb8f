"""The training commands, one for each algorithm such as `tfa-ext rnd`, and `tfa-ext search`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tfa_ext
from tfa_ext import algorithms, console
from tfa_ext.cli import process
from tfa_ext.cli.flags import SETTINGS, TrainingFlags
from tfa_ext.configuration import files, successors
from tfa_ext.errors import ConfigError
from tfa_ext.supervision.process.supervisor import run_supervised

_OF_A_SEARCH = {
    **{name: SETTINGS[name] for name in ("root_dir", "env_name", "random_seed", "dry_run")},
    "num_environment_steps": algorithms.Flag("count", "Total agent steps. Default: 1,000,000."),
    "route": algorithms.Flag("text", "A route or a demonstration to go on from."),
}


def main(algorithm: str, arguments: Sequence[str]) -> int:
    """Checks what can be checked at once, then trains in a supervised process."""
    entry = algorithms.TABLE.get(algorithm)
    with successors.for_agent(entry.agent_name if entry else ""):
        flags = TrainingFlags(
            algorithm, SETTINGS | dict(entry.flags) if entry else _OF_A_SEARCH, arguments
        )
    if flags.wants_help:
        console.say(flags.usage())
        return 0
    if flags.log_to_stderr:
        console.send_all_to_stderr()
    if not (flags.gin_files or flags.gin_params or {"root_dir", "dry_run"} & set(flags.overrides)):
        raise ConfigError("Say where the run goes, such as --root_dir=runs/first. See --help.")
    for name in flags.gin_files:
        files.find(name)
    console.say(f"tfa-ext {tfa_ext.__version__}: starting {algorithm}. Loading TensorFlow...")
    overrides = {"algorithm": algorithm, **flags.overrides} if entry else flags.overrides
    return run_supervised(_train, flags.gin_files, flags.gin_params, overrides, flags.log_to_stderr)


def _train(
    gin_files: list[str], gin_params: list[str], overrides: dict[str, Any], log_to_stderr: bool
) -> int:
    if log_to_stderr:
        console.send_all_to_stderr()
    root = Path(overrides.get("root_dir", ".")).expanduser()
    with process.runs_hidden([root, *(files.locate(name).parent for name in gin_files)]):
        process.load_package()
    from tfa_ext.training import build, search_run, train_eval

    sources = build.Sources(gin_files, gin_params, overrides, "the flag --{}", owns_process=True)
    if "algorithm" not in overrides:
        search_run.search_from(sources)
        return 0
    with train_eval.open_run(sources) as run:
        run.train(())
    return 0
