"""Constructor keywords that are declared once, with their defaults and their checks."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import gin

from tfa_ext import errors

Count = Annotated[int, errors.check_int]
Whole = Annotated[int, functools.partial(errors.check_int, minimum=0)]
Several = Annotated[int, functools.partial(errors.check_int, minimum=2)]
Weight = Annotated[float, errors.check_float]
Positive = Annotated[float, functools.partial(errors.check_float, low_open=True)]
Share = Annotated[float, functools.partial(errors.check_float, high=1)]
Switch = Annotated[bool, errors.check_bool]

_Class = TypeVar("_Class", bound=type)
_NOT_IN_GIN = (
    *("time_step_spec", "action_spec", "train_step_counter"),
    "observation_and_action_constraint_splitter",
)


class Keywords:
    """The base of a dataclass whose fields are checked by their types, such as `Count | None`."""

    owner: ClassVar[str]  # the gin name

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = _checked(self.name_of(field.name), getattr(self, field.name), field.type)
            setattr(self, field.name, value)

    def name_of(self, keyword: str) -> str:
        return f"{self.owner}.{keyword}"


def configurable(keywords: type[Keywords]) -> Callable[[_Class], _Class]:
    """Registers a class with gin, with the fields of `keywords` in place of its `**keywords`."""

    def register(cls: Any) -> Any:
        declared = inspect.signature(cls.__init__).parameters.values()
        own = [x for x in declared if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        parameters = [*own, *inspect.signature(keywords).parameters.values()]
        cls.__init__.__signature__ = inspect.Signature(parameters)
        denylist = [each.name for each in parameters if each.name in _NOT_IN_GIN]
        return gin.configurable(module="tfa_ext", denylist=denylist)(cls)

    return register


def _checked(name: str, value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union and value is not None:
        return _checked(name, value, arguments[0])
    if origin is Literal:
        return errors.check_choice(name, value, arguments)
    return arguments[1](name, value) if origin is Annotated else value
