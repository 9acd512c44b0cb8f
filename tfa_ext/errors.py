"""The errors that a user is meant to read, and the checks that raise them."""

import math
import numbers
from collections.abc import Collection


class Error(Exception):
    """A failure whose message names its cause and its fix, so no traceback is needed."""


class ConfigError(Error, ValueError):
    """The run was refused before training. The command line exits with status 2.

    `settings` are the gin names at fault, such as `Preprocessing.size`. The run adds the file and
    line that bound each of them to the message.
    """

    def __init__(self, message: str, *settings: str) -> None:
        super().__init__(message)
        self.settings = settings


class TrainingError(Error, RuntimeError):
    """The run failed after it had started. The command line exits with status 1."""


def refuse(setting: str, value: object, wanted: str) -> ConfigError:
    """Returns the error for a setting whose value is not `wanted`."""
    return ConfigError(f"{setting} = {value!r} is not valid. Set it to {wanted}.", setting)


def check_int(setting: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as an int. Whole floats such as 1e6 pass."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number.is_integer() and number >= minimum:
            return int(value) if isinstance(value, numbers.Integral) else int(number)
    raise refuse(setting, value, f"a whole number of at least {minimum}")


def check_float(
    setting: str,
    value: object,
    low: float = 0.0,
    high: float = math.inf,
    *,
    low_open: bool = False,
    high_open: bool = False,
) -> float:
    """Returns `value` as a finite float between `low` and `high`, ends included unless open."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        on_open_end = (low_open and number == low) or (high_open and number == high)
        if math.isfinite(number) and low <= number <= high and not on_open_end:
            return number
    wanted = f"a number {'above' if low_open else 'of at least'} {low:g}"
    if math.isfinite(high):
        wanted += f" and {'below' if high_open else 'at most'} {high:g}"
    raise refuse(setting, value, wanted)


def check_bool(setting: str, value: object) -> bool:
    """Returns `value` if it is a bool. The string 'False' is refused, not taken as true."""
    if isinstance(value, bool):
        return value
    raise refuse(setting, value, "True or False")


def check_choice(setting: str, value: object, choices: Collection[str]) -> str:
    """Returns `value` if it is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    raise refuse(setting, value, "one of " + ", ".join(map(repr, choices)))
