"""A run's saved configuration, `operative_config.gin`: what its text tells of the run."""

import re
import sys
from collections.abc import Iterable

from tfa_ext import console

FORMER_BEHAVIOUR = {
    "ActorCriticNetwork.balance_fields": "False",
    "Preprocessing.call_action_masks": "False",
    "Preprocessing.one_hot_grids": "False",
}
"""Settings that format 1 lacks and that are now on, with the value that keeps its networks true."""

_PRESETS = "# Presets:"


def is_saved(text: str) -> bool:
    return bool(re.search(r"^# Parameters for (tfa_ext\.)?train_eval:", text, re.M))


def settings(text: str) -> dict[str, str]:
    """The text of each binding, by name. It relies on gin's own plain layout."""
    text = re.sub(r"(\\)?\n +", " ", text)
    return {name: value.strip() for name, value in re.findall(r"^([\w./]+) = (.*)", text, re.M)}


def switches(text: str) -> dict[str, str]:
    """The run's value of each setting in `FORMER_BEHAVIOUR` that it used."""
    if presets(text) is None:
        return FORMER_BEHAVIOUR | {k: v for k, v in settings(text).items() if k in FORMER_BEHAVIOUR}
    return {name: value for name, value in settings(text).items() if name in FORMER_BEHAVIOUR}


def presets_line(names: Iterable[str]) -> str:
    return " ".join([_PRESETS, *sorted(names)]) + "\n"


def presets(text: str) -> set[str] | None:
    """The presets that the run has read. Format 1 does not say."""
    found = re.search(rf"^{_PRESETS}(.*)", text, re.M)
    return set(found[1].split()) if found else None


def announce_import(name: str, origin: str) -> None:
    """A folder may come from anyone, and importing a module runs its code."""
    module = name.partition(":")[0]
    if module not in sys.modules:
        console.warn(f"Notice: importing {name}, which {origin} asks for.")
