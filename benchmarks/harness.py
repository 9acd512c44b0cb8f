"""Runs a command and measures it from outside; keeps results; writes tables into the docs."""

import contextlib
import fcntl
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tfa_ext.reporting import run_files

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = ROOT / ".venv-peers"
NATURE_RND = ("--gin_file=rnd/nature_cnn.gin", "--gin_file=rnd/paper.gin")
"""After a preset for images: the usual convolutions, for the policy and for the paper's bonus."""
_MEMORY_CAP_BYTES = 12 * 2**30


class Measurement(NamedTuple):
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    peak_bytes: int  # the sum of each process's high-water mark
    secs_to_first_update: float

    def steps_per_sec(self, start: float = 0.0, end: float = 1.0) -> float:
        """Over a part of the run. It never includes the first update, which compiles."""
        total = self.metrics[-1]["env_steps"]
        part = [m for m in self.metrics if start * total <= m["env_steps"] <= end * total]
        steps, secs = (part[-1][key] - part[0][key] for key in ("env_steps", "wall_secs"))
        return steps / secs


def ours(preset: str, *arguments: str) -> list[str]:
    """The command for a preset, or for `rnd` or `acktr` alone. Other than flags are bindings."""
    algorithm, _, file = preset.partition("/")
    flags = [a if a.startswith("--") else f"--gin_param={a}" for a in arguments]
    files = [f"--gin_file={preset}"] if file else []
    return [sys.executable, "-m", "tfa_ext", algorithm, *files, *flags]


@functools.cache
def install_peers(folder: Path) -> Path:
    python = folder / "bin/python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    if subprocess.run([python, "-c", "import rejax, sbx"], capture_output=True).returncode:
        subprocess.check_call(
            [python, "-m", "pip", "install", "-r", HERE / "peers/requirements.txt"]
        )
    return python


def sb3(peers: Path, *arguments: str) -> list[str]:
    """The command for one of Stable-Baselines3's workloads."""
    return [str(install_peers(peers)), str(HERE / "peers/sb3.py"), *arguments]


def start(command: Sequence[str], folder: Path) -> subprocess.Popen:
    """Starts a command on `--root_dir=folder`, with its output in `folder`.log."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(map(str, [ROOT, HERE, ROOT / "tests"]))  # with their environments
    with open(f"{folder}.log", "w") as log:
        return subprocess.Popen(
            [*command, f"--root_dir={folder}"],
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": path},
        )


def end_of_log(folder: Path) -> str:
    return Path(f"{folder}.log").read_text()[-3000:]


def measure(command: Sequence[str], folder: Path | None = None) -> Measurement:
    """Runs a command that writes `metrics.jsonl`, in `folder` or else in a temporary one."""
    with contextlib.ExitStack() as stack:
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "run"
        metrics, launched, first = folder / run_files.METRICS, time.monotonic(), 0.0
        process = start(command, folder)
        stack.callback(process.kill)
        peak = now = 0
        while process.poll() is None:
            before, now = now, _high_water_marks(process.pid)
            peak = max(peak, min(before, now))  # until its exec, a child shows its parent's mark
            if peak > _MEMORY_CAP_BYTES:
                raise MemoryError(f"{command} passed the benchmark's memory cap.")
            if not first and metrics.exists() and metrics.stat().st_size:
                first = time.monotonic() - launched
            time.sleep(0.1)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{end_of_log(folder)}")
        summary = folder / run_files.SUMMARY
        content = json.loads(summary.read_text()) if summary.exists() else {}
        peak = max(peak, content.get("peak_rss_bytes", 0))
        return Measurement(list(run_files.read_metrics(folder)), content, peak, first)


def _high_water_marks(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            total += int(found[1]) * 1024 if found else 0
    return total


class Results(dict):
    """A JSON file in benchmarks/results, saved at each assignment so that a benchmark resumes."""

    def __init__(self, name: str, folder: Path = HERE / "results") -> None:
        self.path = folder / f"{name}.json"
        self._read()

    def _read(self) -> None:
        self.clear()
        self.update(json.loads(self.path.read_text()) if self.path.exists() else {})

    def __setitem__(self, key: str, value: Any) -> None:
        with _editing(self.path) as draft:
            self._read()  # another command may have changed the file
            super().__setitem__(key, value)
            lines = [f" {json.dumps(name)}: {json.dumps(each)}" for name, each in self.items()]
            draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Path]:
    """Yields a draft that then replaces `path`, while other editors in its folder wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, draft = os.open(path.parent, os.O_RDONLY), path.with_name(f".{path.name}.partial")
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield draft
        draft.replace(path)
    finally:
        os.close(folder)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def table_of(rows: Sequence[dict[str, Any]]) -> str:
    """The keys are the header, and a cell that a row lacks is empty."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    return table(header, [[row.get(name, "") for name in header] for row in rows])


def publish(page: str, name: str, text: str) -> None:
    """Prints `text`, and puts it between the comments `<!-- name -->` and `<!-- /name -->`."""
    print(text)
    path = ROOT / "docs" / page
    with _editing(path) as draft:
        before, opening, rest = path.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
        after = rest[rest.index(f"<!-- /{name} -->") :]
        draft.write_text(before + opening + text + after, encoding="utf-8")


def gib(count: float) -> str:
    return f"{count / 2**30:.2f}"
