"""What a GPU changes, as far as it can be shown without one."""

import os
import subprocess
import sys

import numpy as np
import on_a_device
import pytest
import tensorflow as tf
from commands import TESTS
from rollouts import assert_same_update

import tfa_ext
from tfa_ext.training import hardware


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    variables = {
        "TF_XLA_FLAGS": "--tf_xla_enable_xla_devices",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # there, every op is compiled alone
        "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]),
    }
    command = [sys.executable, on_a_device.__file__, folder]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
    return dict(np.load(folder / "results.npz"))


@pytest.mark.parametrize(("name", "least"), [("acktr", 100), ("recurrent", 0.9)])
def test_each_agent_learns_on_a_device_that_copies(results, name, least):
    """Random policies score 22 and 0. ACKTR's seeds lie from 140 to 166, there and on the host."""
    assert results[name] > least


def test_pixel_updates_there_are_the_hosts(results):
    def part(name):
        pairs = ((key.partition(":"), value) for key, value in results.items())
        return {key: value for (group, _, key), value in pairs if group == name}

    assert_same_update(part("before"), part("host"), part("device"), tolerance=0.01)
    assert results["device:train_step"] == 2


def test_an_atari_update_sends_each_frame_once_in_a_fixed_number_of_transfers(results):
    """The second rollout is six times the first."""
    shares, uploads, downloads = results["traffic"].T
    assert ((shares > 1) & (shares < 1.2)).all()
    assert uploads[0] == uploads[1] and 0 < downloads[0] == downloads[1]


@pytest.mark.parametrize(
    ("env_name", "bindings", "wanted"),
    [
        ("CartPole-v1", [], False),
        ("CartPole-v1", ["ActorCriticNetwork.hidden_sizes = (1024, 1024)"], True),
        ("CartPole-v1", ["RndPpoAgent.network = @ActorCriticNetwork"], True),
        ("fault_envs:Pictures-v0", [], True),
        ("fault_envs:Pictures-v0", ["train_eval.device = 'cpu'"], False),
    ],
)
def test_only_a_large_network_asks_for_a_gpu(monkeypatch, capsys, env_name, bindings, wanted):
    with_gpu = hardware.Hardware(tf.distribute.get_strategy(), 1, "A card", None)
    monkeypatch.setattr(hardware, "choose_hardware", lambda *_: with_gpu)
    tfa_ext.train_eval(env_name=env_name, gin_param=bindings, use_rnd=False, dry_run=True)
    assert f"Device: {'A card' if wanted else 'CPU'}" in capsys.readouterr().out


def test_a_gpu_that_is_asked_for_must_be_there():
    with pytest.raises(tfa_ext.ConfigError, match="no usable GPU for --device=gpu"):
        tfa_ext.train_eval(env_name="CartPole-v1", device="gpu", dry_run=True)


def test_the_banner_says_when_products_are_tf32(monkeypatch, capsys):
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    cards = [{"compute_capability": each} for each in ((7, 5), (8, 0), None)]
    assert list(map(hardware.uses_tf32, cards)) == [False, True, False]
    monkeypatch.setattr(hardware, "uses_tf32", lambda _: True)
    tfa_ext.train_eval(env_name="fault_envs:Pictures-v0", use_rnd=False, dry_run=True)
    assert "float32 with TF32 products" in capsys.readouterr().out
