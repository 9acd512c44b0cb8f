"""A run's settings in the form that a report compares and shows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfa_ext.configuration import files, saved, statements
from tfa_ext.reporting import run_files

BUDGET = "train_eval.num_environment_steps"
# These say where a run trained, or change its results only by rounding.
NOT_COMPARED = re.compile(
    r"train_eval\.(root_dir|random_seed|memory_limit_gb|num_threads|num_devices|device"
    r"|stall_timeout_secs"
    r"|checkpoint_interval_secs|keep_checkpoints|log_interval_steps)"
    r"|load_environment\.(num_threads|num_workers)|.*Agent\.chunk_size"
)
_EARLIER = "earlier settings"
_SECRET_NAME = re.compile("passw|pwd|secret|token|credential|auth|api_?key|access_?key", re.I)
_PASSWORD_IN_URL = re.compile(r"(://[^/:@]*:)[^/]*@")


def read(
    root: Path, bindings: Mapping[str, str], changes: Sequence[Any], unrecorded_object: str
) -> dict[str, str]:
    """The text of each setting, with macros filled in, and each key of a dict as `setting[key]`.

    Args:
        root: The run's folder.
        bindings: Those of its saved configuration.
        changes: Those of its summary. They become one more setting, so that no run counts as a seed
            of one that trained its steps differently.
        unrecorded_object: The text for a Python object that the run did not describe, which
            decides what it counts as equal to.
    """
    objects = saved.objects(files.read_text(root / run_files.CONFIG))
    settings = _plain(bindings)
    for name, text in settings.items():
        if text == f"%{saved.PLACEHOLDER}":
            settings[name] = objects.get(name, unrecorded_object)
    return settings | {_EARLIER: ", ".join(_earlier(changes)) or "none"}


def shown(name: str, text: str) -> str:
    """A password stays out of a report even where it is what differs."""
    return without_passwords(name if re.search("['\"#]", text) else "", text)


def without_passwords(name: str, text: str) -> str:
    """Hides a text whose name is like that of a secret, and a password in a URL."""
    return "<hidden>" if _SECRET_NAME.search(name) else _PASSWORD_IN_URL.sub(r"\1<hidden>@", text)


def _earlier(changes: Sequence[Any]) -> Iterator[str]:
    """A setting that was in use on only one side is new, or follows from another's change."""
    for change in (each for each in changes if each["env_steps"]):
        names = [x for x, text in change["before"].items() if text and change["after"].get(x)]
        before, after = (
            _plain({x: change[side][x] for x in names}) for side in ("before", "after")
        )
        for name, text in sorted(before.items()):
            if text != after.get(name) and name != BUDGET and not NOT_COMPARED.fullmatch(name):
                short = name.partition(".")[2]
                yield f"{short} {shown(name, text)} to step {change['env_steps']:,}"


def _plain(bindings: Mapping[str, str]) -> dict[str, str]:
    def filled_in(text: str) -> str:
        return re.sub(r"%([\w./]+)", macro, text)

    def macro(found: re.Match[str]) -> str:
        return filled_in(bindings[found[1]]) if found[1] in bindings else found[0]

    settings = {name: filled_in(text) for name, text in bindings.items() if "." in name}
    for name, text in list(settings.items()):
        if "{" in text and not text.startswith("<"):
            (assignment,) = statements.parse(f"value = {text}", name)
            assert isinstance(assignment, statements.Assignment)
            settings[name] = _without_values(assignment.value, name, settings)
    return settings


def _without_values(value: Any, name: str, settings: dict[str, str]) -> str:
    """Returns the text of `value` with only the keys of its dicts, and moves their values out."""
    if isinstance(value, dict):
        for key, each in value.items():
            settings[f"{name}[{key!r}]"] = _without_values(each, f"{name}[{key!r}]", settings)
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    if isinstance(value, list | tuple) and "{" in repr(value):
        parts = (_without_values(x, f"{name}[{i}]", settings) for i, x in enumerate(value))
        return f"[{', '.join(parts)}]"
    return repr(value)
