"""The device probe with stand-ins for a GPU, and the doctor on broken installations."""

import subprocess
import sys
from importlib import metadata

import pytest

from tfa_ext.cli import doctor, doctor_versions
from tfa_ext.supervision import devices
from tfa_ext.supervision.process import children

FIRST_WORKS = "report(names=['A', 'B', 'C']); report(free_bytes=5); "


@pytest.fixture
def probe(monkeypatch):
    monkeypatch.setattr(devices, "gpu_may_be_present", lambda: True)

    def run(code, timeout_secs=60):
        monkeypatch.setattr(devices, "_PROBE", code)
        return devices.probe_gpus(timeout_secs)

    return run


def test_working_gpus_are_listed(probe):
    result = probe("report(names=['A']); print('noise', end=''); report(free_bytes=5)")
    assert result == devices.Probe((devices.Device(0, "A", 5),))


def test_a_hang_is_cut_short(probe):
    result = probe("import time; time.sleep(1000)", timeout_secs=0.5)
    assert result.problems == ("The search for a GPU did not finish in 0.5 s.",)
    assert "CUDA_VISIBLE_DEVICES" in result.fix


@pytest.mark.skipif(sys.platform == "win32", reason="names a signal")
def test_a_crash_is_laid_on_the_device_being_tested(probe):
    result = probe(FIRST_WORKS + "os.abort()")
    assert [device.name for device in result.usable] == ["A"]
    assert result.problems == (
        "The test of GPU 1 (B) was killed by SIGABRT.",
        "The test of GPU 2 (C) was not reached.",
    )


def test_a_driver_that_tensorflow_cannot_use_is_a_problem(probe):
    assert "TensorFlow finds no GPU" in probe("report(names=[])").problems[0]


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_start_no_process(monkeypatch, value):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    monkeypatch.setattr(devices, "_DRIVER_FILES", (sys.executable,))
    monkeypatch.setattr(devices, "run_isolated", None)
    assert devices.probe_gpus(1) == devices.Probe()


def test_each_wrong_version_gets_its_own_fix(monkeypatch):
    installed = {
        "tensorflow-cpu": "2.20.0",
        "tf-keras": "2.19.0",
        "tf-agents": "0.18.0",
        "numpy": "2.4.0",
        "gin-config": "0.5.0",
        "gymnasium": "0.29.1",
    }

    def version(name):
        if name not in installed:
            raise metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(metadata, "requires", lambda _: ["gymnasium>=1", "ruff; extra == 'dev'"])
    assert {finding.fix for finding in doctor_versions.check_packages() if finding.fix} == {
        "pip install 'tf-keras==2.20.*'",
        "pip install 'tf-agents==0.19.0'",
        "pip install 'numpy<2.4'",
        "pip install 'gymnasium>=1'",
        "pip install 'ale-py'",
    }


def test_the_doctor_reports_broken_packages(tmp_path, monkeypatch, capsys):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('libtensorflow is damaged')")
    (tmp_path / "ale_py.py").write_text("raise FileNotFoundError('no ROMs here')")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor.main([]) == 1
    report = capsys.readouterr().out
    assert "TF-Agents failed with ImportError: libtensorflow is damaged" in report
    assert "FileNotFoundError: no ROMs here" in report
    assert report.count("FAIL") == report.count("Fix: ") >= 3


def test_imports_are_light_and_change_no_signal_handler():
    code = """import importlib, pkgutil, signal
handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
before = handlers()
import tfa_ext
heavy = {"tensorflow", "numpy"} | ({"gin"} - set(sys.modules))
import tfa_ext.cli.doctor, tfa_ext.supervision as package
for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")
print(handlers() == before, heavy & set(sys.modules))
"""
    output, _ = children.start_python(code, stdout=subprocess.PIPE).communicate()
    assert output.strip() == b"True set()"


THREE_CPUS = """
import itertools
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
tf.config.list_physical_devices = lambda kind: [cpu] * 3

def failing_the_second_time(function, lack):
    calls = itertools.count(1)
    def call(*args, **kwargs):
        if next(calls) == 2:
            raise tf.errors.InternalError(None, None, lack)
        return function(*args, **kwargs)
    return call

tf.function = failing_the_second_time(tf.function, "no XLA")
tf.linalg.eigh = failing_the_second_time(tf.linalg.eigh, "no solver")
"""


def test_the_real_operations_pass_on_a_cpu_but_not_without_xla_or_a_solver(monkeypatch):
    monkeypatch.setattr(devices, "_PROBE", THREE_CPUS + devices._PROBE)
    probe = devices.probe_cpu(300)
    assert probe.usable == (devices.Device(0, "CPU", None),)
    assert probe.problems == (
        "The test of CPU 1 (CPU) failed with no XLA.",
        "The test of CPU 2 (CPU) failed with no solver.",
    )
