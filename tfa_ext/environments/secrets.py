"""Secrets that settings only refer to, so that no file or message of a run ever holds one."""

import os
import re
import traceback
import urllib.parse
from collections.abc import Iterable
from typing import Any

from tfa_ext import errors

# With a prefix, a configuration from someone else cannot send any other variable to its own server.
_PREFIX = "TFA_EXT_SECRET_"
_REFERENCE = re.compile(r"\{secret:([^{}]*)\}")


def reveal(value: Any, setting: str) -> Any:
    """Replaces each `{secret:NAME}` in the texts of `value`. What has none is not copied."""
    if type(value) is str:
        return _REFERENCE.sub(lambda reference: _look_up(reference[1], setting), value)
    if type(value) not in (dict, list, tuple):
        return value
    parts = list(value.values() if type(value) is dict else value)
    revealed = [reveal(part, setting) for part in parts]
    if all(new is old for new, old in zip(revealed, parts, strict=True)):
        return value
    return type(value)(zip(value, revealed, strict=True) if type(value) is dict else revealed)


def hide(text: str) -> str:
    """Puts references back in place of the secrets in `text`, however they were quoted."""
    references = {
        form: f"{{secret:{name.removeprefix(_PREFIX)}}}"
        for name, secret in os.environ.items()
        if name.startswith(_PREFIX) and secret
        for form in _forms(secret)
    }
    if not references:
        return text
    longest_first = sorted(references, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda x: references[x[0]], text)


def is_secret(text: str) -> bool:
    return _REFERENCE.fullmatch(hide(text)) is not None


def as_cause(error: BaseException) -> BaseException | None:
    """For `raise ... from`: `error`, unless printing it would show a secret."""
    text = "".join(traceback.format_exception(error))
    return error if hide(text) == text else None


def refuse_in_keys(keys: Iterable[Any]) -> None:
    """The keys of a space name the inputs and outputs of the saved policy."""
    for key in map(str, keys):
        if hide(key) != key:
            raise errors.ConfigError(
                f"The key {hide(key)!r} of a space holds a secret, which the saved policy would "
                "then hold too. Rename it in the environment, or in a wrapper."
            )


def _forms(secret: str) -> set[str]:
    raw = os.fsencode(secret)
    quoted = {urllib.parse.quote(raw), urllib.parse.quote_plus(raw)}
    escaped = repr(secret)[1:-1]
    return {secret, escaped, escaped.replace("'", "\\'"), repr(raw)[2:-1], *quoted}


def _look_up(name: str, setting: str) -> str:
    if not (secret := os.environ.get(_PREFIX + name)):
        raise errors.ConfigError(
            f"{setting} refers to {{secret:{name}}}. Set the environment variable {_PREFIX}{name} "
            "to its value.",
            setting,
        )
    return secret
