"""An algorithm, an agent and bonuses that are defined only here, through the whole product."""

import json

import gin
import imageio_ffmpeg
import numpy as np
import pytest
import tensorflow as tf
import toy_algorithm

import tfa_ext
from tfa_ext import algorithms
from tfa_ext.cli import main

pytestmark = pytest.mark.usefixtures("_without_xla")
SHORT = {
    "env_name": "toy_algorithm:Corridor-v0",
    "num_parallel_environments": 4,
    "rollout_length": 16,
    "log_interval_steps": 64,
    "num_eval_episodes": 1,
}


def test_a_toy_algorithm_with_a_numpy_bonus_does_everything(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(algorithms.TABLE, "toy", toy_algorithm.entry(presets=tmp_path))
    root, options = tmp_path / "run", {"algorithm": "toy", **SHORT}
    (tmp_path / "discrete.gin").write_text("import toy_algorithm\nTableAgent.bonus = @CellBonus()")

    def add_a_metric(record, agent):
        record["<start> value"] = tf.reduce_max(agent.table[0])

    options |= {"callbacks": [add_a_metric]}
    first = tfa_ext.train_eval(root, num_environment_steps=256, **options)
    assert first.summary["eval_return"] == 7 == first.metrics[-1]["best_episode_return"]
    assert first.summary["memory_plan"]["replay"] == 512 * 5 * 4
    assert first.summary["memory_plan"]["bonus"] == 6 * 8 + 2 * 4 * 6

    resumed = tfa_ext.train_eval(root, num_environment_steps=320, **options)
    before, last = resumed.metrics[-2:]
    assert 50 < last["replayed"] - before["replayed"] <= 64 and last["cells_seen"] == 6
    assert resumed.agent.bonus.counts[0] >= first.agent.bonus.counts[0] + 4
    assert last["<start> value"] == pytest.approx(7 * 0.9**4, abs=0.05)

    assert tf.saved_model.load(root / "policy").greedy(np.arange(5)).numpy().tolist() == [1] * 5
    loaded = tfa_ext.load(root, "latest")
    np.testing.assert_array_equal(loaded.agent.bonus.counts, resumed.agent.bonus.counts)
    tfa_ext.evaluate(root, num_eval_episodes=2, video=tmp_path / "a.mp4")
    assert json.loads((root / "evaluation.json").read_text())["returns"] == [7, 7]
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")[0] == 6
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(root), f"--output={tmp_path / 'page.html'}"])
    page = (tmp_path / "page.html").read_text()
    for caption in ("cells_seen", "replayed", "&lt;start&gt; value"):
        assert f"<figcaption>{caption}</figcaption><svg" in page
    assert "Warning" not in capsys.readouterr().err


@gin.configurable
class Contrary(tfa_ext.RndPpoAgent):
    """Learns to avoid reward, with a variable of its own."""

    def __init__(self, time_step_spec, action_spec):
        super().__init__(time_step_spec, action_spec)
        self.calls = tf.Variable(0)

    def policy_loss(self, log_prob, old_log_prob, advantage):
        return super().policy_loss(log_prob, old_log_prob, -advantage)

    def update(self, experience, weights=None):
        self.calls.assign_add(1)
        return super().update(experience, weights)


@pytest.mark.usefixtures("_once_without_exports")
def test_a_users_agent_trains_on_its_own_loss_and_keeps_its_variables(tmp_path):
    options = SHORT | {"env_name": "fault_envs:Faulty-v0", "use_rnd": False}
    params = ["train_eval.agent = @Contrary", "tfa_ext.Adam.learning_rate = 0.01"]
    params += ["RndPpoAgent.num_minibatches = 2"]
    result = tfa_ext.train_eval(tmp_path, gin_param=params, num_environment_steps=1280, **options)
    # Chance scores 10 of 20.
    assert result.metrics[-1]["episode_return"] < 9 and result.summary["eval_return"] < 5
    assert tfa_ext.load(tmp_path, "latest").agent.calls == 20


@pytest.mark.usefixtures("_once_without_exports")
def test_acktr_takes_the_same_bonus_as_a_python_object(tmp_path):
    def given():
        return {"AcktrAgent.bonus": toy_algorithm.CellBonus()}

    result = tfa_ext.train_eval(
        tmp_path, algorithm="acktr", gin_param=given(), num_environment_steps=128, **SHORT
    )
    assert result.metrics[-1]["bonus_raw"] > 0 and result.metrics[-1]["cells_seen"] > 2
    with pytest.raises(tfa_ext.ConfigError, match="Pass it again"):
        tfa_ext.load(tmp_path)
    counts = tfa_ext.load(tmp_path, "latest", gin_param=given()).agent.bonus.counts
    np.testing.assert_array_equal(counts, result.agent.bonus.counts)
