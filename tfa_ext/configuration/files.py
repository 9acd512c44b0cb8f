"""Finds and decodes gin files."""

import difflib
import os
from pathlib import Path

import charset_normalizer

from tfa_ext.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parents[1]
_SHIPPED = _PACKAGE / "presets"  # where a wheel has the checkout's gin/ folder
PRESETS = _SHIPPED if _SHIPPED.is_dir() else _PACKAGE.parent / "gin"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def preset_names() -> list[str]:
    return sorted(path.relative_to(PRESETS).as_posix() for path in PRESETS.glob("*/*.gin"))


def find(name: str | os.PathLike[str], including: Path | None = None) -> Path:
    """Looks beside the `including` file, then in the working directory, then among the presets."""
    path = Path(os.path.expanduser(name))
    folders = [*([including.parent] if including else []), Path.cwd(), PRESETS]
    for folder in folders:
        for spelling in (path, Path(str(path).replace("\\", "/"))):
            if (folder / spelling).is_file():
                return (folder / spelling).resolve()
    near = difflib.get_close_matches(os.fspath(name), preset_names(), 1)
    fix = f"Did you mean the preset {near[0]}?" if near else "Give a path, or a preset."
    raise ConfigError(
        f"The gin file {name} does not exist. {fix} Presets: {', '.join(preset_names())}."
    )


def is_preset(path: Path) -> bool:
    return PRESETS in path.parents


def label(path: Path) -> str:
    """How messages name a file."""
    return path.relative_to(PRESETS).as_posix() if is_preset(path) else str(path)


def read_text(path: Path) -> str:
    """Returns the file as clean text, whichever editor saved it."""
    try:
        # The default threshold takes the punctuation of a short file for noise.
        decoded = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1).best()
    except OSError as error:
        raise ConfigError(f"Cannot read the gin file {path}: {error.strerror}.") from error
    if decoded is None:
        raise ConfigError(f"{path} is not text. Save it as UTF-8.")
    # A byte-order mark is in mid-file after `cat`, and Ctrl+Z ends files from DOS tools.
    text = str(decoded).replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
