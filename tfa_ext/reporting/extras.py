"""Imports the libraries that only video, reports and sweeps need."""

import importlib
from typing import Any

from tfa_ext.errors import ConfigError


def import_extra(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"This needs {package}. Run: pip install {package}") from error
