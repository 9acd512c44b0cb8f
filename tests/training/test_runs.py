"""Whole runs through `train_eval`: the folder, repeating, resuming and interrupting."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from commands import TINY_NETWORK
from rollouts import state_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfa_ext
from tfa_ext.agents.on_policy import OnPolicy
from tfa_ext.run_folder.checkpoints import Checkpoints

PLAIN = {"env_name": "CartPole-v1", "use_rnd": False, "num_eval_episodes": 0}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """RND-PPO on CartPole, for long enough to learn something."""
    root = tmp_path_factory.mktemp("runs") / "cartpole"
    return tfa_ext.train_eval(
        root, gin_file="rnd/cartpole.gin", num_environment_steps=40960, random_seed=7
    )


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished.root_dir, tmp_path / "copy"))


def contents(root):
    return {
        p: p.read_bytes()
        for p in root.rglob("*")
        if p.is_file() and p.name not in (".lock", ".pid")
    }


def test_it_learns_and_fills_the_folder(finished):
    summary = json.loads((finished.root_dir / "summary.json").read_text())
    assert summary == finished.summary
    assert (summary["status"], summary["env_steps"], summary["warm_up_steps"]) == (
        "finished",
        40960,
        4096,
    )
    assert summary["best_eval_return"] >= summary["eval_return"] > 150
    last = finished.metrics[-1]
    names = "wall_secs steps_per_sec rss_bytes episode_return kl entropy bonus_raw bonus_scaled"
    assert all(last[name] > 0 for name in [*names.split(), "secs_collect", "secs_train"])
    assert {"clip_fraction", "explained_variance_extrinsic", "explained_variance_intrinsic"} < set(
        last
    )
    assert last["graph_traces"] == finished.metrics[0]["graph_traces"]
    for folder, key in (("train", "episode_return"), ("eval", "eval_return")):
        events = EventAccumulator(str(finished.root_dir / folder)).Reload()
        final = events.Scalars("Metrics/AverageReturn")[-1]
        assert (final.step, final.value) == (40960, pytest.approx(last[key]))


def test_the_saved_policy_needs_only_tensorflow_and_samples_anew_on_each_load(finished, tmp_path):
    step = tfa_ext.load_environment("CartPole-v1", 64, seed=3).reset()
    np.save(tmp_path / "observation.npy", step.observation)
    script = (
        "import sys, numpy as np, tensorflow as tf\n"
        "policy, observation = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2])\n"
        "assert not {'tf_agents', 'tensorflow_probability', 'tfa_ext'} & set(sys.modules)\n"
        "samples = np.array([policy.sample(observation) for _ in range(300)])\n"
        "greedy = policy.greedy(observation).numpy()\n"
        "print([each.tolist() for each in (greedy, samples.mean(0), samples[0])])"
    )
    arguments = [finished.root_dir / "policy", tmp_path / "observation.npy"]
    clean = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, "-c", script, *arguments]
    greedy, mean, first = json.loads(subprocess.check_output(command, env=clean))
    assert first != tf.saved_model.load(arguments[0]).sample(step.observation).numpy().tolist()
    assert greedy == finished.agent.policy.action(step).action.numpy().tolist()
    assert set(greedy) == {0, 1}
    chances = finished.agent.collect_policy.distribution(step).action.probs_parameter()[:, 1]
    np.testing.assert_allclose(mean, chances, atol=0.15)


def test_evaluate_scores_what_the_stored_weights_score(copy):
    tfa_ext.evaluate(copy, policy="latest", greedy=True, num_eval_episodes=5, random_seed=3)
    returns = json.loads((copy / "evaluation.json").read_text())["returns"]
    assert min(returns) > 100  # untrained, it scores about 10


@pytest.mark.usefixtures("_once_without_exports")
def test_the_saved_config_alone_repeats_the_run_bit_for_bit(finished, tmp_path):
    config = finished.root_dir / "operative_config.gin"
    assert "RndPpoAgent.chunk_size = 4096" in config.read_text()
    again = tfa_ext.train_eval(tmp_path / "again", gin_file=config)
    for name, value in state_of(again.agent).items():
        np.testing.assert_array_equal(value, state_of(finished.agent)[name], err_msg=name)


@pytest.mark.usefixtures("_once_without_exports")
def test_repeating_a_finished_run_restores_everything_and_trains_no_more(finished, copy):
    again = tfa_ext.train_eval(copy, gin_file=copy / "operative_config.gin")
    assert again.metrics == finished.metrics
    for name, value in state_of(again.agent).items():
        np.testing.assert_array_equal(value, state_of(finished.agent)[name], err_msg=name)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (
            {"gin_param": "ActorCriticNetwork.activation='relu'"},
            "activation was None and is now 'relu'",
        ),
        ({"use_rnd": False}, "Only the checkpoint has bonus/"),
        ({"env_name": "CartPole-v0"}, "was 'CartPole-v1' and is now 'CartPole-v0'"),
        ({"random_seed": 8}, "random_seed was 7"),
    ],
)
def test_another_config_is_refused_and_harms_nothing(copy, change, difference):
    before = contents(copy)
    with pytest.raises(tfa_ext.ConfigError, match=difference):
        tfa_ext.train_eval(copy, gin_file=copy / "operative_config.gin", **change)
    assert contents(copy) == before


@pytest.mark.usefixtures("_once_without_xla", "_once_without_exports")
def test_reward_scaling_can_be_turned_off_on_resuming(copy):
    options = {"gin_param": "RndPpoAgent.reward_transform = 'none'", "num_epochs": 1}
    summary = tfa_ext.train_eval(copy, num_environment_steps=40961, **options).summary
    (change,) = summary["changes"]
    assert change["env_steps"] == 40960 < summary["env_steps"]
    assert change["before"]["RndPpoAgent.reward_transform"] == "'bound'"


@pytest.mark.usefixtures("_once_without_exports")
def test_a_retry_that_gets_nowhere_keeps_every_checkpoint(copy, monkeypatch):
    def fail(*_):
        raise tfa_ext.TrainingError("diverged")

    monkeypatch.setattr(OnPolicy, "learn", fail)
    before = contents(copy / "checkpoints")
    with pytest.raises(tfa_ext.TrainingError, match="diverged"):
        tfa_ext.train_eval(copy, gin_file=copy / "operative_config.gin", num_environment_steps=1e6)
    assert contents(copy / "checkpoints") == before
    assert json.loads((copy / "summary.json").read_text())["status"] == "failed"


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_run_without_usable_checkpoints_is_not_overwritten(copy, loss):
    for path in (copy / "checkpoints").iterdir():
        path.unlink() if loss == "deleted" else path.write_bytes(b"PK")
    before = contents(copy)
    with pytest.raises(tfa_ext.ConfigError, match="checkpoint"):
        tfa_ext.train_eval(copy, gin_file=copy / "operative_config.gin")
    assert contents(copy) == before


def test_an_unwritable_root_dir_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tfa_ext.ConfigError, match="Cannot write.*Choose another"):
        tfa_ext.train_eval(tmp_path / "file" / "run", **PLAIN)


@pytest.mark.usefixtures("_once_without_exports")
def test_a_new_run_starts_from_anothers_weights(finished, tmp_path):
    result = tfa_ext.train_eval(
        tmp_path / "run",
        env_name="CartPole-v1",
        init_from=finished.root_dir,
        num_environment_steps=1,
    )
    assert result.summary["env_steps"] == 2048 and result.summary["eval_return"] > 150


@pytest.mark.usefixtures("_once_without_xla")
def test_an_interrupt_in_a_script_saves_and_then_raises(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    interrupt = [lambda *_: signal.raise_signal(signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        tfa_ext.train_eval(
            tmp_path, gin_param=TINY_NETWORK, callbacks=interrupt, precision="bfloat16", **PLAIN
        )
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert Checkpoints(tmp_path / "checkpoints").latest().counters.env_steps == 2048
    assert signal.getsignal(signal.SIGINT) is handler
