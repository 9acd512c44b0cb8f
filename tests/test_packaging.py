"""What an index, a resolver and `run.py` see."""

import importlib.util
import subprocess
import sys
import tarfile
from email.parser import BytesParser

import installs
import pytest
from commands import TESTS
from packaging.requirements import Requirement

from tfa_ext.cli import doctor_versions

ROOT = TESTS.parent


def test_the_source_distribution_is_whole_and_needs_only_an_index(tmp_path):
    installs.copy_sources(tmp_path)
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as archive:
        members = {each.name.partition("/")[2]: each for each in archive}
        about = BytesParser().parse(archive.extractfile(members["PKG-INFO"]))
    assert {"overrides.txt", "gin/rnd/montezuma.gin"} <= members.keys()
    required = list(map(Requirement, about.get_all("Requires-Dist")))
    assert not [each for each in required if each.url]
    extras = {*installs.COMMANDS, installs.NEEDS_A_GPU, "test"}
    assert set(about.get_all("Provides-Extra")) == extras

    def on(system, machine, extra=""):
        where = {"sys_platform": system, "platform_machine": machine, "extra": extra}
        wanted = [each for each in required if not each.marker or each.marker.evaluate(where)]
        return {name for each in wanted for name in (each.name, *each.extras)}

    assert on("linux", "x86_64") - on("linux", "aarch64") == {"box2d"}
    assert "and-cuda" in on("linux", "x86_64", "cuda") - on("darwin", "arm64", "cuda")


def test_every_install_line_of_the_readme_is_checked():
    readme, lines = (ROOT / "README.md").read_text(encoding="utf-8"), installs.install_lines()
    assert [line.split()[0] for line in lines] == ["uv", "pip"]
    assert readme.count("pip install") == len(lines) + readme.count("pip install uv\n")


def test_the_doctor_checks_an_extra_only_if_it_is_installed(monkeypatch):
    required = ["optuna<1; extra == 'sweep'", "absent>=1; extra == 'report'"]
    monkeypatch.setattr(doctor_versions, "_declared", lambda: required)
    fixes = [each.fix for each in doctor_versions.check_packages() if each.fix]
    assert fixes == ["pip install 'optuna<1'"]


def test_run_py_installs_cuda_only_beside_a_driver(monkeypatch):
    spec = importlib.util.spec_from_file_location("run", ROOT / "run.py")
    run, extras = importlib.util.module_from_spec(spec), []
    spec.loader.exec_module(run)
    monkeypatch.setattr(run, "install", extras.append)
    monkeypatch.setattr(run, "become", sys.exit)
    monkeypatch.setattr(sys, "platform", "linux")
    for files in ((), (__file__,)):
        monkeypatch.setattr(run, "DRIVER_FILES", files)
        with pytest.raises(SystemExit):
            run.main(["doctor"])
    assert extras == ["report,sweep", "report,sweep,cuda"]
