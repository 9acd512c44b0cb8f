"""Runs tfa_ext from a checkout, first installing what it needs into .venv.

python run.py rnd --root_dir=runs/first     any tfa-ext command
python run.py test [pytest arguments]       lint, type check and tests; without arguments, first
                                            the README's install lines
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
PYTHON = str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def install(extras: str) -> None:
    """Installs the checkout, editable, unless these requirements already are."""
    wanted = b"".join((ROOT / name).read_bytes() for name in ("setup.py", "overrides.txt"))
    stamp = VENV / f"installed-{hashlib.sha256(wanted + bytes(ROOT)).hexdigest()[:12]}-{extras}"
    if stamp.exists():
        return
    if not (3, 10) <= sys.version_info[:2] <= (3, 13):
        sys.exit(f"tfa_ext needs Python 3.10 to 3.13, and this is {sys.version.split()[0]}.")
    size = "4 GB with CUDA" if "cuda" in extras else "1 GB"
    print(f"Installing into {VENV}. This downloads about {size}, once.", flush=True)
    if not any(VENV.glob("*/pip*")):
        venv.create(VENV, with_pip=True)
    check([PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv"])
    uv = [PYTHON, "-m", "uv", "pip", "install", "--quiet", "--python", PYTHON]
    # pygame-ce, which draws classic control and Box2D, stands in for the overridden pygame.
    check([*uv, "--override", "overrides.txt", "--editable", f".[{extras}]", "pygame-ce"])
    stamp.touch()


def has_nvidia_driver() -> bool:
    """On Linux or WSL2, the only systems where TensorFlow reaches such a GPU."""
    return sys.platform == "linux" and any(map(os.path.exists, DRIVER_FILES))


def check(command: list) -> None:
    status = subprocess.call(command, cwd=ROOT)
    if status:
        print(f"This failed: {' '.join(command)}", file=sys.stderr)
        sys.exit(status)


def become(command: list) -> None:
    """Replaces this process, so that signals and the exit status are the command's own."""
    if os.name != "nt":
        os.execv(command[0], command)
    child = subprocess.Popen(command)
    while child.returncode is None:
        try:
            child.wait()
        except KeyboardInterrupt:  # the child got it too, and is saving
            continue
    sys.exit(child.returncode)


def main(arguments: list) -> None:
    if arguments[:1] != ["test"]:
        install("report,sweep,cuda" if has_nvidia_driver() else "report,sweep")
        become([PYTHON, "-m", "tfa_ext", *arguments])
    install("test")
    os.chdir(ROOT)
    if not arguments[1:]:
        check([PYTHON, "tests/installs.py"])
    # The tests start TensorFlow many times, which takes far longer without cached bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Collecting the tests fills that cache, on the core that mypy leaves idle.
    collect = [PYTHON, "-m", "pytest", "--collect-only", *arguments[1:]]
    with subprocess.Popen(collect, stdout=subprocess.DEVNULL):  # the real run reports any error
        for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
            check([PYTHON, "-m", *tool])
    # Many tests only wait, for a process or a deadline, so two cores keep three workers busy.
    workers = ["--numprocesses=3", "--dist=loadfile", "--no-loadscope-reorder"]
    become([PYTHON, "-m", "pytest", *workers, *arguments[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
