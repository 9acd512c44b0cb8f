"""Installs a wheel by each of the README's install lines, and runs one command of each extra.

`python run.py test` runs this before the tests. It needs a package index, which they do not.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "overrides.txt")
_TINY = "--env=CartPole-v1 --nouse_rnd --num_parallel_environments=2"
COMMANDS = {  # in this order, since one reads what another wrote
    "sweep": f"sweep rnd --root_dir=sweep {_TINY} --seeds=1 --num_environment_steps=16 "
    "--num_eval_episodes=1 --gin_param=train_eval.rollout_length=8",
    "report": "report sweep --output=figure.pdf",
    "envpool": f"rnd --dry_run {_TINY} --gin_param=\"load_environment.backend='envpool'\"",
}
NEEDS_A_GPU = "cuda"
_EXTRAS = re.compile(r"\.\[([\w,]+)\]")


def install_lines() -> list[str]:
    """Those that install the project, in a block or in a sentence."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.findall(r"(?:^|`)((?:uv )?pip install [^`\n]*\"\.\[[^`\n]*)", readme, re.M)


def copy_sources(folder: Path) -> None:
    """So that a build leaves nothing in the checkout, and takes nothing stale from it."""
    for name in ("tfa_ext", "gin"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, folder)


def check(line: str, wheel: Path, folder: Path) -> None:
    folder.mkdir()
    shutil.copy(ROOT / "overrides.txt", folder)
    environment = folder / "venv"
    venv.create(environment, with_pip=True, symlinks=os.name != "nt")
    programs = environment / ("Scripts" if os.name == "nt" else "bin")
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")} | {
        "VIRTUAL_ENV": str(environment),
        "PIP_COMPILE": "0",  # most of TensorFlow's modules are never imported
    }

    def run(text: str) -> None:
        program, *arguments = shlex.split(text)
        call([programs / program, *arguments], cwd=folder, env=variables)

    def with_extras(names: list[str]) -> str:
        return _EXTRAS.sub(f"{wheel.as_posix()}[{','.join(names)}]", line)

    extras = _EXTRAS.search(line)[1].split(",")
    if line.startswith("uv "):  # it links from its cache, so the large extras cost little here
        extras += ["envpool"] * (sys.version_info >= (3, 11))
        run("pip install uv")
        run(f"{with_extras([*extras, NEEDS_A_GPU])} --dry-run")
    run(with_extras(extras))
    for extra, command in COMMANDS.items():
        if extra in extras:
            run(f"tfa-ext {command}")
    print(f"This installs, and its extras work: {line}", flush=True)


def call(command: list, **options: object) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    if done.returncode:
        output = done.stdout.decode(errors="replace")[-4000:]
        sys.exit(f"{output}\nThis failed: {shlex.join(map(str, command))}")


def main() -> None:
    started = time.monotonic()
    # The README offers pip only where it can meet the pins of TF-Agents.
    lines = [x for x in install_lines() if x.startswith("uv ") or sys.version_info < (3, 12)]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as threads:
        folder = Path(name)
        copy_sources(folder / "source")
        build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
        call([sys.executable, "-c", build], cwd=folder / "source")
        (wheel,) = folder.glob("source/dist/*.whl")
        checks = [threads.submit(check, x, wheel, folder / str(n)) for n, x in enumerate(lines)]
        for each in checks:
            each.result()
    print(f"The install lines took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
