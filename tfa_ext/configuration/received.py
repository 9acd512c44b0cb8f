"""What a run folder's saved configuration may import and call. The folder may be anyone's."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfa_ext.errors import ConfigError

CONFIG = "operative_config.gin"
NO_INCLUDE = (
    "A run folder's configuration may not include another file, and no run writes one that does. "
    "Delete that line."
)

# A library's class may be named if it is one of these parts of a run, given as (package, class).
_PARTS = {
    *(("gymnasium", name) for name in ("Env", "Wrapper")),
    *(("tfa_ext", name) for name in ("Bonus", "NetworkPair")),
    *(("tf_agents", name) for name in ("PyEnvironment", "TFAgent")),
    *(("tf_keras", name) for name in ("Layer", "Initializer", "Regularizer")),
    *(("tf_keras", name) for name in ("Optimizer", "OptimizerV2", "LearningRateSchedule")),
}
_ACTIVATIONS = (
    "tf_keras.src.activations",
    *(f"tensorflow.python.ops.{name}" for name in ("gen_nn_ops", "math_ops", "nn_impl", "nn_ops")),
)
LIBRARIES = {"gin", "gymnasium", "keras", "tensorflow", "tf_agents", "tf_keras", "tfa_ext"}
_INSTALLED = {"site-packages", "dist-packages"}
_NEVER = (
    "Code is never imported from a run folder. If you trust it, install it, or put it in another "
    "folder that is on PYTHONPATH."
)


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / "checkpoints").is_dir()


def folder_of(file: Path) -> Path | None:
    """The run folder whose saved configuration `file` is, by its own name or through a link."""
    places = (file, file.resolve())
    found = [x.parent for x in places if x.name.lower() == CONFIG and is_run_folder(x.parent)]
    return found[0].resolve() if found else None


@contextlib.contextmanager
def code_hidden(folder: Path) -> Iterator[None]:
    """In this block no import finds the folder's files, even if it is the working directory."""
    finder = _Hiding(folder.resolve())
    hidden = [(i, entry) for i, entry in enumerate(sys.path) if _lies_in(entry, finder.folder)]
    for index, _ in reversed(hidden):
        del sys.path[index]
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for index, entry in hidden:
            sys.path.insert(index, entry)


def check_import(name: str, folder: Path) -> None:
    """Refuses a module, or the start of a dotted name, that may have come with a run folder.

    It imports nothing itself.
    """
    parts = name.split(".")
    if "__main__" in parts[1:] or (_is_of_python(name) and name not in sys.modules):
        raise ConfigError(f"A run folder may not import {name}, which is no part of a run.")
    search: Sequence[str] | None = None
    is_beside, innermost = False, ""  # the last of the modules that would be imported
    for count in range(1, len(parts) + 1):
        module = ".".join(parts[:count])
        places, search = _locate(module, search)
        outside = [Path(place).resolve() for place in places if not _is_this_pythons(place)]
        is_beside |= any(folder.resolve().is_relative_to(place) for place in outside)
        if module in sys.modules:
            continue
        if count == 1 and not places:
            raise ConfigError(f"The module {module} is not installed. {_NEVER}")
        if any(map(_came_with_a_run, outside)):
            raise ConfigError(f"{module} lies in a run folder. {_NEVER}")
        if places:
            innermost = module
    if is_beside and innermost:
        raise ConfigError(
            f"{innermost} lies in one package with the run folder, so it may have come with it. "
            f'If it is your own, name it: --gin_param="import {innermost}".'
        )


def may_define_settings(module: str) -> bool:
    """Python's own modules define none, and ours are loaded anyway, so neither is imported.

    Nor is gin's dynamic registration turned on, under which any function could be named.
    """
    return not _is_of_python(module) and module.partition(".")[0] not in ("__gin__", "tfa_ext")


def check_wrapper(name: str, folder: Path, named: Collection[str]) -> None:
    """For a full name, in either of the forms that `pkgutil.resolve_name` takes."""
    check_import(name.partition(":")[0], folder)
    try:
        wrapper = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"The wrapper {name!r} cannot be imported: {error}.") from error
    check_callable(name, wrapper, named)


def check_callable(name: str, value: Any, named: Collection[str]) -> None:
    """Refuses a library's function or class, unless it is a part of a run, such as a network.

    Args:
        name: How the configuration spells it.
        value: The function or class.
        named: The packages that the user's own gin text has imported.
    """
    value = value.func if isinstance(value, functools.partial) else value
    module = getattr(value, "__module__", None) or "builtins"
    package = module.partition(".")[0]
    bases = inspect.getmro(value) if inspect.isclass(value) else ()
    is_part = any((base.__module__.partition(".")[0], base.__name__) in _PARTS for base in bases)
    if not (is_part or module in _ACTIVATIONS or package in named or _is_users(module)):
        raise ConfigError(
            f"A run folder may not call {name}, which is neither a part of a run nor your own "
            f'code. If you trust it, name its package: --gin_param="import {package}".'
        )


class _Hiding:
    """A finder for `sys.meta_path`. The folder itself is a package to whoever has its parent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        if name.rpartition(".")[2].casefold() == self.folder.name.casefold():
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if any(_lies_in(place, self.folder) for place in _places(spec)):
                raise ModuleNotFoundError(f"{name} is a run folder. {_NEVER}", name=name)


def _locate(module: str, search: Sequence[str] | None) -> tuple[list[str], Sequence[str]]:
    """A module's file and folders, and where its submodules are. `search` is its parent's."""
    if (loaded := sys.modules.get(module)) is not None:
        folders = list(getattr(loaded, "__path__", ()))
        return folders, folders
    if search is None:
        spec = importlib.util.find_spec(module)
    else:
        # By its last name, or a package without __init__.py would look its parent up.
        spec = importlib.machinery.PathFinder.find_spec(module.rpartition(".")[2], search)
    return _places(spec), list(spec.submodule_search_locations or ()) if spec else []


def _places(spec: importlib.machinery.ModuleSpec | None) -> list[str]:
    if spec is None:
        return []
    return [*filter(None, [spec.origin]), *(spec.submodule_search_locations or ())]


def _lies_in(place: str, folder: Path) -> bool:
    return Path(place).resolve().is_relative_to(folder) and not _is_this_pythons(place)


def _came_with_a_run(place: Path) -> bool:
    return any(map(is_run_folder, [place, *place.parents]))


def _is_this_pythons(place: str) -> bool:
    """A run may have its `root_dir` above the virtual environment, whose code is running anyway."""
    prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
    path = Path(place).resolve()
    return any(path.is_relative_to(prefix / lib) for prefix in prefixes for lib in ("lib", "Lib"))


def _is_of_python(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_users(module: str) -> bool:
    """Whether a module is the user's script, or lies in a project of theirs."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or _is_of_python(module) or module.partition(".")[0] in LIBRARIES:
        return False
    return not _INSTALLED.intersection(Path(file).parts)
