"""Puts a checkpoint into an agent, or says how the two differ."""

from collections.abc import Mapping
from typing import Any

from tfa_ext import console
from tfa_ext.errors import ConfigError
from tfa_ext.run_folder.checkpoints import Snapshot
from tfa_ext.state import REPLANNED, is_own

# With another value of these, the weights would mean something else or belong to another run.
_MEANING = (
    *("ActorCriticNetwork.", "Preprocessing.", "NetworkPair.", "StandardizedPixels."),
    *("DqnNetwork.", "DqnAgent.head", "DqnAgent.value_range", "WorldModel."),
)
_IDENTITY = (*_MEANING, "train_eval.algorithm", "train_eval.env_name", "train_eval.random_seed")
_FREE = (
    "ActorCriticNetwork.initial_log_std",
    "ActorCriticNetwork.value_gain",
    "StandardizedPixels.warm_up_steps",
    "train_eval.root_dir",
    "train_eval.dry_run",
)
# So that a run whose rewards proved too large can turn scaling on.
_OPTIONAL: tuple[str, ...] = ("reward_scaler/",)
_WEIGHTS = ("network/", "normalizer/")


def check_resumable(
    snapshot: Snapshot, variables: Mapping[str, Any], settings: dict[str, str]
) -> None:
    """Refuses a checkpoint of another run, and announces the settings that merely changed."""
    changes = _changes(snapshot.settings, settings)
    misfits = _misfits(snapshot.arrays, variables)
    if misfits or any(name.startswith(_IDENTITY) for name in changes):
        raise ConfigError(
            "This folder holds a run that the configuration does not fit:\n"
            + "".join(f"  {line}\n" for line in (*changes.values(), *misfits))
            + "To resume it, pass its operative_config.gin as --gin_file. To start another run, "
            "choose a new --root_dir.",
            *changes,
        )
    for line in changes.values():
        console.warn(f"Notice: {line}")


def restore(snapshot: Snapshot, variables: Mapping[str, Any]) -> None:
    for name, variable in variables.items():
        if name in snapshot.arrays:
            variable.assign(snapshot.arrays[name])


def copy_weights(
    snapshot: Snapshot, variables: Mapping[str, Any], settings: dict[str, str]
) -> None:
    """Takes only the network and its observation moments, as the start of a new run."""
    theirs, ours = (
        {name: value for name, value in state.items() if name.startswith(_WEIGHTS)}
        for state in (snapshot.arrays, variables)
    )
    changes = _changes(snapshot.settings, settings)
    problems = [line for name, line in changes.items() if name.startswith(_MEANING)]
    if problems := problems + _misfits(theirs, ours):
        raise ConfigError(
            "The weights of train_eval.init_from do not fit this run:\n"
            + "".join(f"  {line}\n" for line in problems)
            + "Give both the same network, spaces and use of a bonus.",
            "train_eval.init_from",
        )
    restore(snapshot, ours)


def _changes(before: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    return {
        name: f"{name} was {before[name]} and is now {now[name]}."
        for name in sorted(before.keys() & now.keys())
        if _plain(before[name]) != _plain(now[name]) and name not in _FREE
    }


def _plain(text: str) -> str:
    """A list and a tuple of the same values are the same setting."""
    return text.replace("[", "(").replace("]", ")").replace(",)", ")")


def _misfits(arrays: Mapping[str, Any], variables: Mapping[str, Any]) -> list[str]:
    lines, optional = [], _OPTIONAL
    was_replanned, is_replanned = (
        any(REPLANNED in n for n in each) for each in (arrays, variables)
    )
    if is_replanned and not was_replanned and "optimizer/factor_updates" in arrays:
        optional = (*_OPTIONAL, "optimizer/")
        console.warn(
            "Notice: this checkpoint has diagonal factors for layers that now get Kronecker "
            "factors, so K-FAC estimates its factors anew. The weights are as they were."
        )
    for name in sorted(arrays.keys() | variables.keys()):
        if name.startswith(optional):
            continue
        if name not in arrays and is_own(name):
            console.warn(f"Notice: the checkpoint lacks {name}, so it starts from its first value.")
        elif name not in arrays:
            lines.append(f"The checkpoint lacks {name}.")
        elif name not in variables:
            lines.append(f"Only the checkpoint has {name}.")
        elif not variables[name].shape.is_compatible_with(arrays[name].shape):
            lines.append(
                f"{name} has shape {arrays[name].shape} there, {variables[name].shape} here."
            )
    return lines if len(lines) <= 4 else [*lines[:3], f"{len(lines) - 3} more variables differ."]
