"""Puts a checkpoint into an agent, or says how the two differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfa_ext.errors import ConfigError
from tfa_ext.run_folder import npy
from tfa_ext.run_folder.checkpoints import Snapshot
from tfa_ext.run_folder.history import Difference, Setup
from tfa_ext.state import is_own

# A run whose rewards proved too large can turn scaling on, and any run can turn it off.
_MAY_COME_AND_GO = ("reward_scaler/",)
_OF_THE_REWARDS = ("centre", "reward_scaler/", "lowest_value", "clips/")
_WEIGHTS = ("network/", "normalizer/")


def restore(snapshot: Snapshot, variables: Mapping[str, Any], setup: Setup | None = None) -> None:
    """Refuses a checkpoint that does not fit `variables`, or is of another run than `setup`."""
    snapshot.upgrade(variables)
    difference = Difference(snapshot.history.setup, setup or snapshot.history.setup)
    _check_fit(snapshot, variables, difference)
    has_other_transform = any(name.endswith(".reward_transform") for name in difference.names)
    left_out = _OF_THE_REWARDS if difference.of_the_task or has_other_transform else ()
    assign(
        snapshot.arrays, {name: x for name, x in variables.items() if not name.startswith(left_out)}
    )


def _check_fit(snapshot: Snapshot, variables: Mapping[str, Any], difference: Difference) -> None:
    misfits = _misfits(snapshot.arrays, variables)
    if misfits or difference.makes_another_run:
        is_of_users_code = any(map(is_own, snapshot.arrays.keys() ^ variables.keys()))
        code = ", and use the agent and bonus classes as they were" * is_of_users_code
        raise ConfigError(
            "This folder holds a run that the configuration does not fit:\n"
            + "".join(f"  {line}\n" for line in (*difference.lines(difference.names), *misfits))
            + f"To resume it, pass its operative_config.gin as --gin_file{code}. To start another "
            "run, choose a new --root_dir, where train_eval.init_from can take this one's network.",
            *difference.names,
        )


def copy_weights(snapshot: Snapshot, variables: Mapping[str, Any], setup: Setup) -> None:
    """Takes only the network and its observation moments, as the start of a new run."""
    snapshot.upgrade(variables)
    theirs, ours = (
        {name: value for name, value in state.items() if name.startswith(_WEIGHTS)}
        for state in (snapshot.arrays, variables)
    )
    has_bonus = [any(x.startswith("bonus/") for x in each) for each in (snapshot.arrays, variables)]
    if has_bonus[0] != has_bonus[1]:
        theirs = _with_value_heads_of(ours, theirs)
    source = snapshot.history.setup
    difference = Difference(source, setup)
    problems = difference.lines(difference.of_the_network) + _other_meanings(source, setup)
    if problems := problems + _misfits(theirs, ours):
        raise ConfigError(
            "The weights of train_eval.init_from do not fit this run:\n"
            + "".join(f"  {line}\n" for line in problems)
            + "Give both the same network and spaces.",
            "train_eval.init_from",
        )
    assign(theirs, ours)


def _other_meanings(source: Setup, setup: Setup) -> list[str]:
    """A network knows its inputs and outputs by their places alone, so shapes can fit by chance."""
    theirs, ours = source.spaces or {}, setup.spaces or {}
    lines = [
        f"Its {part} are {theirs[part]}, and this run's are {ours[part]}."
        for part in ("observations", "actions")
        if theirs and theirs[part] != ours[part]
    ]
    if theirs.get("wrappers") and setup.settings["load_environment.wrappers"] == "()":
        lines.append(
            f"It saw or acted through {theirs['wrappers']}. Set load_environment.wrappers, to [] "
            "if you mean to go without."
        )
    return lines


def _with_value_heads_of(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """A bonus's value is one more column of the critic's last layer, or a critic after all others.

    That part is left out, or stays as it was made.
    """
    shared = theirs.keys() & ours.keys()
    differing = [
        name for name in shared if not ours[name].shape.is_compatible_with(theirs[name].shape)
    ]
    if not differing:
        added = {name: x.numpy() for name, x in ours.items() if name.startswith("network/")}
        kept = {
            name: x for name, x in theirs.items() if name in ours or not name.startswith("network/")
        }
        return added | kept
    result = dict(theirs)
    for name in differing if len(differing) <= 2 else ():  # a kernel and a bias
        stored, fresh = np.asarray(theirs[name]), ours[name].numpy()
        if stored.shape[:-1] == fresh.shape[:-1] and {stored.shape[-1], fresh.shape[-1]} == {1, 2}:
            result[name] = np.concatenate([stored[..., :1], fresh[..., 1:]], -1)
    return result


def assign(arrays: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
    """Reads one variable at a time."""
    for name, variable in variables.items():
        if isinstance(stored := arrays.get(name), npy.Entry):
            stored.assign_to(variable)
        elif stored is not None:
            variable.assign(stored)


def _misfits(arrays: Mapping[str, Any], variables: Mapping[str, Any]) -> list[str]:
    lines = []
    for name in sorted(arrays.keys() | variables.keys()):
        if name in arrays and name in variables:
            theirs, ours = arrays[name], variables[name]
            if not ours.shape.is_compatible_with(theirs.shape):
                lines.append(f"{name} has shape {theirs.shape} there, {ours.shape} here.")
            elif not np.can_cast(theirs.dtype, ours.dtype.as_numpy_dtype, "same_kind"):
                lines.append(f"{name} is {theirs.dtype} there, {ours.dtype.name} here.")
        elif not name.startswith(_MAY_COME_AND_GO):
            has = "Only the checkpoint has" if name in arrays else "The checkpoint lacks"
            lines.append(f"{has} {name}.")
    return lines if len(lines) <= 4 else [*lines[:3], f"{len(lines) - 3} more variables differ."]
