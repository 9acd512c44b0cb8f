"""Finds and decodes gin files."""

import difflib
import json
import os
from pathlib import Path

from tfa_ext.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parents[1]
_SHIPPED = _PACKAGE / "presets"  # where a wheel has the checkout's gin/ folder
PRESETS = _SHIPPED if _SHIPPED.is_dir() else _PACKAGE.parent / "gin"


def preset_names() -> list[str]:
    return sorted(path.relative_to(PRESETS).as_posix() for path in PRESETS.glob("*/*.gin"))


def find(name: str | os.PathLike[str], including: Path | None = None) -> Path:
    """Looks beside the `including` file, then in the working directory, then among the presets."""
    return locate(name, including).resolve()


def locate(name: str | os.PathLike[str], including: Path | None = None) -> Path:
    """As `find`, without following links."""
    path = Path(os.path.expanduser(name))
    folders = [*([including.parent] if including else []), Path.cwd(), PRESETS]
    for folder in folders:
        for spelling in (path, Path(str(path).replace("\\", "/"))):
            if (folder / spelling).is_file():
                return folder / spelling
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
    """Returns a UTF-8 or UTF-16 file as clean text, with U+FFFD for each byte that is neither.

    So a comment may be in any code page, and no setting is read by a guess.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read the gin file {path}: {error.strerror}.") from error
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ConfigError(f"{path} is not text, or mixes two encodings. Save it as UTF-8.")
    # A byte-order mark is in mid-file after `cat`, and Ctrl+Z ends files from DOS tools.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
