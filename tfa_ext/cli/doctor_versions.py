"""The version checks of `tfa-ext doctor`. They read package metadata and import no package."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

_OLDEST_PYTHON, _NEWEST_PYTHON = (3, 10), (3, 13)
_TENSORFLOW_BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-rocm")
_EXTRAS = ("report", "sweep", "envpool")
# These hold even in a source tree that was never installed, and so has no metadata.
_ESSENTIALS = ("tensorflow", "tf-agents==0.19.0", "numpy<2.4", "gin-config", "gymnasium", "ale-py")


class Finding(NamedTuple):
    """One line of the report. It is a failure if it has a fix."""

    topic: str
    detail: str
    fix: str = ""


def check_python() -> Iterator[Finding]:
    """Checks the interpreter's version."""
    detail = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    supported = _OLDEST_PYTHON <= sys.version_info[:2] <= _NEWEST_PYTHON
    fix = "Use Python {}.{} to {}.{}.".format(*_OLDEST_PYTHON, *_NEWEST_PYTHON)
    yield Finding("Python", detail, "" if supported else fix)


def check_packages() -> Iterator[Finding]:
    """Checks each package that tfa_ext needs, and those of its extras that are installed."""
    for name, requirement in _requirements().items():
        version = _installed(name)
        wanted = f"{name}{requirement.specifier}"
        if version is None:
            yield Finding(name, "not installed", f"pip install '{wanted}'")
        elif requirement.specifier.contains(version, prereleases=True):
            yield Finding(name, str(version))
        else:
            yield Finding(name, f"{version}, but {wanted} is needed", f"pip install '{wanted}'")


def _requirements() -> dict[str, Requirement]:
    """Returns what is required of each package, all sources combined."""
    combined: dict[str, Requirement] = {}
    for text in (*_ESSENTIALS, *_to_match_tensorflow(), *_declared()):
        requirement = Requirement(text)
        marker, extras = (
            requirement.marker,
            ["", *(_EXTRAS if _installed(requirement.name) else ())],
        )
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in extras):
            name = requirement.name.lower().replace("_", "-")
            combined.setdefault(name, Requirement(name)).specifier &= requirement.specifier
    return combined


def _declared() -> list[str]:
    try:
        return metadata.requires("tfa_ext") or []
    except metadata.PackageNotFoundError:
        return []


def _to_match_tensorflow() -> list[str]:
    tensorflow = _installed("tensorflow")
    if tensorflow is None:
        return ["tf-keras"]
    keras = f"tf-keras=={tensorflow.major}.{tensorflow.minor}.*"
    # TensorFlow 2.22 installs beside NumPy 1.26, and then crashes.
    return [keras, "numpy>=2"] if tensorflow.release >= (2, 22) else [keras]


def _installed(name: str) -> Version | None:
    for build in _TENSORFLOW_BUILDS if name == "tensorflow" else (name,):
        try:
            return Version(metadata.version(build))
        except metadata.PackageNotFoundError:
            continue
    return None
