"""The example notebooks, and an interrupt, in a real kernel."""

import re
from pathlib import Path

import forks
import nbclient
import nbformat
import pytest
from commands import PATIENCE_SECS, TINY_NETWORK, imports_tfa_ext_first, wait_until
from jupyter_client.manager import start_new_kernel

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def _forked_kernel(tmp_path, monkeypatch):
    variables = {forks.SKIPS_COMPILING: "1"}

    def launch(command, env, **_):
        return forks.start(command[1:], tmp_path / "kernel.log", env | variables, tmp_path)

    monkeypatch.setattr("jupyter_client.provisioning.local_provisioner.launch_kernel", launch)


def outputs(name, folder, repeat=None):
    """Runs a notebook, with the cell at `repeat` run twice. Returns all its output as text."""
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    assert imports_tfa_ext_first("\n".join(cell.source for cell in notebook.cells))
    if repeat is not None:
        notebook.cells.insert(repeat, nbformat.v4.new_code_cell(notebook.cells[repeat].source))
    nbclient.execute(notebook, cwd=str(folder), timeout=PATIENCE_SECS)
    return str([cell.get("outputs") for cell in notebook.cells])


def test_quick_start_from_cold(tmp_path):
    text = outputs("quick_start", tmp_path, repeat=1)
    shown = ("train 100%", "has spent its budget", "image/png", "Mean return", "<video")
    assert [sign for sign in shown if sign not in text] == []
    assert "WARNING" not in text


@pytest.mark.usefixtures("_forked_kernel")
def test_stock_drivers(tmp_path):
    scores = re.findall(r"iteration 10: return (\d+)", outputs("stock_drivers", tmp_path))
    assert len(scores) == 2 and min(map(int, scores)) > 35  # a random policy scores about 22


@pytest.mark.usefixtures("_forked_kernel")
def test_own_environment(tmp_path):
    text = outputs("own_environment", tmp_path)
    assert "2 workers" in text
    assert float(re.search(r"Evaluation return: (-[\d.]+)", text)[1]) > -6  # standing still: -13


@pytest.mark.usefixtures("_forked_kernel")
def test_own_bonus(tmp_path):
    assert re.search(r"Return: 0.99, after \d{4,} counted", outputs("own_bonus", tmp_path))


@pytest.mark.usefixtures("_forked_kernel")
def test_an_interrupt_leaves_the_kernel_and_the_agent_usable(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        client.execute(
            "import tfa_ext\n"
            "result = tfa_ext.train_eval(\n"
            f"    'run', env_name='CartPole-v1', use_rnd=False, gin_param={TINY_NETWORK}\n)"
        )
        metrics = tmp_path / "run" / "metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, "training")
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=10)["content"]["status"] == "ok"
        reply = client.execute_interactive(
            "assert result.summary['status'] == 'interrupted'\n"
            "step = tfa_ext.load_environment('CartPole-v1', 3).reset()\n"
            "assert result.agent.policy.action(step).action.shape == [3]",
            timeout=PATIENCE_SECS,
        )
        assert reply["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
