import gc
import os
import subprocess
import sys

import forks
import gin
import pytest

import tfa_ext  # noqa: F401  (selects Keras 2 before any test imports TensorFlow)

# Tests compile much and run little. Their child processes inherit this too.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
gc.set_threshold(50_000)  # tracing makes objects by the million, and frees few

SLOWEST_FILES = (
    "test_faults.py",
    "test_notebooks.py",
    "test_sweep.py",
    "test_data_parallel.py",
    "test_on_a_device.py",
    "test_docs.py",
    "test_stock_components.py",
    "test_updates.py",
    "test_loading.py",
    "test_evaluate_and_report.py",
    "test_flags.py",
    "test_spaces.py",
    "test_stored_runs.py",
    "test_xla_cache.py",
    "test_runs.py",
    "test_replay_runs.py",
    "test_configuration.py",
    "test_folders.py",
    "test_settings.py",
)
WHOLE_RUNS = ("test_runs.py", "test_replay_runs.py")


def pytest_sessionstart():
    """Compiles the Atari console if need be, so that no test's output has the line that says so."""
    code = "from tfa_ext.environments.atari.console import cpu; cpu.load_kernel()"
    subprocess.run([sys.executable, "-c", code], check=True)


def pytest_collection_modifyitems(items):
    """Starts with the slowest files, so that neither worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(autouse=True)
def _clean_gin():
    yield
    gin.clear_config()


@pytest.fixture(autouse=True, scope="session")
def _trace_no_stacks():
    with pytest.MonkeyPatch.context() as patch:
        forks.trace_no_stacks(patch.setattr)
        yield


@pytest.fixture(autouse=True, scope="module")
def _skip_old_objects():
    """Or each collection would walk the millions that TensorFlow and earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _optimise_only_whole_runs(request):
    """Most tests run a graph once or twice, so optimising it costs more than it saves.

    Child processes optimise theirs as a user's do.
    """
    import tensorflow as tf

    is_brief = request.path.name not in WHOLE_RUNS
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": is_brief})


def _turn_xla_off():
    """For runs that are tiny, and about something else: compiling is most of their time.

    Updates then go piece by piece, as a convolutional network's do.
    """
    from tfa_ext.compute import placement
    from tfa_ext.compute.executor import Executor

    call = Executor.call
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(placement._WORK_IN_ONE_CALL, "host", 0)
        patch.setattr(Executor, "call", lambda self, *args, use_xla=False: call(self, *args))
        yield


_without_xla = pytest.fixture(_turn_xla_off, scope="module", name="_without_xla")
_once_without_xla = pytest.fixture(_turn_xla_off, name="_once_without_xla")


def _turn_exports_off():
    """For runs whose saved policy no test reads. Its folders are then empty."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tfa_ext.run_folder.policy_export.PolicyExporter.export", forks.export_nothing
        )
        yield


_without_exports = pytest.fixture(_turn_exports_off, scope="module", name="_without_exports")
_once_without_exports = pytest.fixture(_turn_exports_off, name="_once_without_exports")
