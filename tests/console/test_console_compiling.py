"""The cache of compiled code, and the CUDA backend. Each test needs a process of its own."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tfa_ext
from tfa_ext.environments.atari.console import cpu

PACKAGE = Path(tfa_ext.__file__).parent
START = """
import sys
from tfa_ext.environments.atari.console.vector_env import ConsoleVectorEnv
assert ConsoleVectorEnv("pong", 2).reset(seed=0)[0].any()
assert not [name for name in sys.modules if name.startswith(("tensorflow", "tf_"))]
"""
needs_cuda = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="numba-cuda is not installed"
)


def start(*arguments, root=PACKAGE.parent, **variables):
    cpu.load_kernel()  # so that it is in the cache
    variables = {**os.environ, "PYTHONPATH": str(root), **variables}
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=root, env=variables, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        _, said = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, said
    return said


def test_a_second_start_compiles_nothing_and_imports_no_tensorflow():
    assert "Compiling" not in finish(start("-c", START))


@pytest.mark.parametrize("pattern", ["timer.py", "*step_rows*.nbc", "*step_rows*.nbi"])
def test_a_changed_source_or_a_damaged_cache_compiles_again_and_says_so(tmp_path, pattern):
    cpu.load_kernel()
    copy = shutil.copytree(PACKAGE, tmp_path / "tfa_ext")
    if not list(copy.rglob("*.nbi")):
        pytest.skip("Numba's cache is not beside the package")
    assert "Compiling" not in finish(start("-c", START, root=tmp_path))
    for path in copy.rglob(pattern):
        content = path.read_bytes()
        path.write_bytes(b"" if path.suffix == ".nbi" else content + b"# changed\n")
    with start("-c", START, root=tmp_path) as process:
        said = next((line for line in process.stderr if "Compiling" in line), "")
        process.kill()
    assert "Compiling the Atari console, once" in said


@needs_cuda
@pytest.mark.parametrize("check", ["simulate", "compile_to_ptx", "refuse"])
def test_cuda(check):
    script = Path(__file__).with_name("on_cuda.py")
    is_simulated = str(int(check == "simulate"))
    finish(start(script, check, NUMBA_ENABLE_CUDASIM=is_simulated, CUDA_VISIBLE_DEVICES=""))
