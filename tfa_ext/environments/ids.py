"""Finds the registered environment that a user's id means."""

import dataclasses
import difflib
import importlib
import re
import sys
from typing import Any

import gymnasium
from gymnasium.envs import registration

from tfa_ext import errors
from tfa_ext.environments import notices, secrets, tasks

SETTING = "train_eval.env_name"

ENVPOOL, _OWN_POOL = "EnvPool/", f"{__package__}.envpool_backend:OwnPool"
_PACKAGE_BY_PREFIX = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid"}
_PACKAGE_BY_MODULE = {
    "Box2D": "box2d",
    "PIL": "pillow",
    "ale_py": "ale-py",
    "cv2": "opencv-python-headless",
    "pygame": "pygame-ce",
}
_RETIRED_ATARI = re.compile(r"(ALE/)?(\w+?)(-ram)?(Deterministic|NoFrameskip)?-(v\d)")


def resolve(env_name: str) -> registration.EnvSpec:
    """Returns the spec of `Id` or `module:Id`, or of its successor if it has been retired."""
    tasks.register()
    if env_name.startswith(ENVPOOL):
        task = {"task_id": env_name.removeprefix(ENVPOOL)}
        return registration.EnvSpec(env_name, kwargs=task, vector_entry_point=_OWN_POOL)
    module, _, env_id = env_name.rpartition(":")
    if module:
        _import_users_module(module, env_name)
    if env_id not in gymnasium.registry:
        _import_provider(env_id)
    if env_id in gymnasium.registry and not _is_placeholder(gymnasium.registry[env_id]):
        return gymnasium.registry[env_id]
    spec = _atari_successor(env_id) or _latest_version(env_id)
    if spec is None:
        raise _unknown(env_id)
    if not re.search(r"-v\d+$", env_id):
        notices.notify(f"{env_id} names no version. Loading the latest, {spec.id}.")
    else:
        ram = " with RAM observations" if spec.kwargs.get("obs_type") == "ram" else ""
        notices.notify(f"{env_id} has been retired. Loading its successor, {spec.id}{ram}.")
    return spec


def portable_entry_point(spec: registration.EnvSpec) -> Any:
    """Returns the entry point in a form that a worker, which has another `__main__`, can use."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        name = spec.entry_point.partition(":")[2]
        return getattr(sys.modules["__main__"], name, spec.entry_point)
    return spec.entry_point


def missing_package(name: str, error: BaseException) -> errors.ConfigError:
    """Returns the error for an environment that needs a package which is not installed."""
    cause: BaseException | None = error
    while cause is not None and not (isinstance(cause, ModuleNotFoundError) and cause.name):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ModuleNotFoundError):
        return errors.ConfigError(f"{name} cannot be loaded: {secrets.hide(str(error))}", SETTING)
    module = str(cause.name).partition(".")[0]
    package = "mujoco imageio" if module == "mujoco" else _PACKAGE_BY_MODULE.get(module, module)
    return errors.ConfigError(
        f"{name} needs the module {cause.name}, which is not installed. Run: pip install {package}",
        SETTING,
    )


def _import_users_module(module: str, env_name: str) -> None:
    if not all(part.isidentifier() for part in module.split(".")):
        raise errors.refuse(SETTING, env_name, "an id, or module:Id with an importable module")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise missing_package(env_name, error) from error
        raise errors.ConfigError(
            f"{env_name} names the module {module}, which cannot be found. Install it, or add its "
            "folder to PYTHONPATH.",
            SETTING,
        ) from error


def _import_provider(env_id: str) -> None:
    """Imports the package that registers ids like this one. Atari's have no common prefix."""
    packages = (name for prefix, name in _PACKAGE_BY_PREFIX.items() if env_id.startswith(prefix))
    try:
        importlib.import_module(next(packages, "ale_py"))
    except ModuleNotFoundError as error:
        raise missing_package(env_id, error) from error


def _is_placeholder(spec: registration.EnvSpec) -> bool:
    """Whether Gymnasium lists the id only to raise an error, as for the mujoco-py tasks."""
    return getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error"


def _atari_successor(env_id: str) -> registration.EnvSpec | None:
    match = _RETIRED_ATARI.fullmatch(env_id)
    if not match or not (match[3] or match[4] == "Deterministic"):
        return None
    namespace, game, ram, _, version = match.groups("")
    spec = gymnasium.registry.get(
        f"{namespace}{game}{'' if namespace else 'NoFrameskip'}-{version}"
    )
    if spec is None or not ram:
        return spec
    return dataclasses.replace(spec, kwargs={**spec.kwargs, "obs_type": "ram"})


def _latest_version(env_id: str) -> registration.EnvSpec | None:
    match = re.fullmatch(r"(.*)-v(\d+)", env_id)
    name, version = (match[1], int(match[2])) if match else (env_id, -1)
    family = [
        spec
        for spec in gymnasium.registry.values()
        if spec.version is not None and spec.id == f"{name}-v{spec.version}"
    ]
    latest = max(family, key=lambda spec: spec.version or 0, default=None)
    if latest is None or version >= (latest.version or 0):
        return None
    return latest


def _unknown(env_id: str) -> errors.ConfigError:
    by_lower_case = {each.lower(): each for each in gymnasium.registry}
    close = difflib.get_close_matches(env_id.lower(), by_lower_case, n=4, cutoff=0.5)
    hint = f" The nearest are {', '.join(by_lower_case[n] for n in close)}." if close else ""
    return errors.ConfigError(
        f"There is no environment called {env_id!r}.{hint} For one that your own module "
        "registers, write module:Id.",
        SETTING,
    )
