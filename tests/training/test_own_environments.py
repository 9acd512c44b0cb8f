"""Whole runs on batched environments, nested actions and an evaluation's own environment."""

import json

import numpy as np
import own_envs
import pytest
import tensorflow as tf
import tf_keras
from commands import TINY_NETWORK
from rollouts import make_agent

import tfa_ext
from tfa_ext.cli import main
from tfa_ext.configuration import saved
from tfa_ext.sweeps import objective

pytestmark = pytest.mark.usefixtures("_without_xla")
SMALL = {"num_parallel_environments": 16, "rollout_length": 16, "log_interval_steps": 256}


@pytest.mark.parametrize(
    ("options", "mask"),
    [({"use_rnd": False, "num_epochs": 1}, "flat"), ({"algorithm": "acktr"}, "nested")],
)
def test_nested_actions_are_learnt_and_come_out_as_the_environment_takes_them(
    options, mask, tmp_path
):
    bindings = {"load_environment.env_kwargs": {"mask": mask}}
    bindings |= {"Adam.learning_rate": 5e-3} if "use_rnd" in options else {}
    result = tfa_ext.train_eval(
        tmp_path,
        env_name="own_envs:Aim-v0",
        num_environment_steps=7680,
        gin_param=bindings,
        **SMALL | options,
    )
    last = result.metrics[-1]
    assert last["eval_info/is_success"] == 1 and last["eval_info/miss"] < 0.4
    assert result.metrics[0]["info/is_success"] < 0.7 < last["info/is_success"]

    run, exported = tfa_ext.load(tmp_path), tf.saved_model.load(str(tmp_path / "best_policy"))
    env = run.make_env()
    observation, _ = env.reset(seed=0)
    action = run.act(observation)
    assert env.step(action)[4]["is_success"]  # it asserts that the action is in its space
    batch = {
        "observation": np.int64([observation]),
        "action_mask": np.uint8([[1, 1, 0, 1, 1, 0, 1]]),
    }
    theirs = exported.greedy(batch)
    tf.nest.map_structure(
        lambda x, y: np.testing.assert_allclose(x[0], y, atol=1e-5), theirs, action
    )
    assert theirs["force"].dtype == tf.float64
    names = set(exported.signatures["serving_default"].structured_outputs)
    assert names == {"action_tool", "action_force", "action_also_0", "action_also_1"}


@pytest.mark.usefixtures("_once_without_exports")
def test_a_run_on_a_vector_env_resumes_and_loads(tmp_path):
    def make(num_envs):
        return own_envs.Walks(num_envs, "SameStep")

    options = {"env_name": make, "use_rnd": False, "num_epochs": 1, "gin_param": TINY_NETWORK}
    tfa_ext.train_eval(tmp_path, num_environment_steps=256, **SMALL | options)
    result = tfa_ext.train_eval(tmp_path, num_environment_steps=512, **SMALL | options)
    assert [record["env_steps"] for record in result.metrics] == [256, 512]
    assert 0 < result.metrics[-1]["info/is_success"] < 1 and "eval_return" in result.metrics[-1]
    run = tfa_ext.load(tmp_path, gin_param={"train_eval.env_name": make})
    env = run.make_env()
    observation, _ = env.reset()
    assert env.step(run.act(observation))[0][1] == 1


@pytest.mark.usefixtures("_once_without_exports")
def test_an_evaluation_has_its_own_environment_and_numbers(tmp_path, capsys):
    """At a goal of 0, the policy that stays succeeds at once. At 9, none ever does."""
    options = {"env_name": "own_envs:PlainWalk-v0", "use_rnd": False, "num_epochs": 1}
    options |= SMALL | {"num_environment_steps": 512, "gin_param": TINY_NETWORK}
    root = tmp_path / "run"
    last = tfa_ext.train_eval(root, eval_env_kwargs={"goal": 9}, **options).metrics[-1]
    assert (last["eval_length"], last["eval_info/is_success"]) == (own_envs.LIMIT, 0)
    assert last["info/is_success"] > 0 and "info/note" not in last
    assert objective.run_score(root, "-info/is_success") == -last["info/is_success"]
    assert objective.run_score(root, "info/typo") is None
    assert "info/at/place" in objective.why_no_score(root, "info/typo")

    capsys.readouterr()
    tfa_ext.evaluate(root, policy="latest", greedy=False, num_eval_episodes=20)
    assert capsys.readouterr().out.count(f"in {own_envs.LIMIT} steps") == 20
    with pytest.raises(SystemExit, match="^0$"):
        main(["report", str(root), f"--output={tmp_path / 'report.html'}"])
    assert "<figcaption>info/is_success" in (tmp_path / "report.html").read_text()

    tfa_ext.train_eval(root, eval_env_kwargs={"goal": 1}, **options)
    assert (root / "earlier/until-512/checkpoints/best.npz").exists()
    chosen = saved.chosen((root / "operative_config.gin").read_text())
    assert "ActorCriticNetwork.shared" in chosen and "RndPpoAgent.gamma" not in chosen
    (change,) = json.loads((root / "summary.json").read_text())["changes"]
    assert change["after"] == {"train_eval.eval_env_kwargs": "{'goal': 1}"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"eval_env_name": "Acrobot-v1"}, r"observations are float32 \(6,\), where training has"),
        ({"eval_env_kwargs": {"typo": 1}}, "For the evaluation: .*typo"),
        ({"eval_env_name": "CartPole-v0", "num_eval_episodes": 0}, "it does not evaluate"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_an_evaluation_that_cannot_work_is_refused_before_training(given, message, tmp_path):
    with pytest.raises(tfa_ext.ConfigError, match=message):
        tfa_ext.train_eval(tmp_path, env_name="CartPole-v1", use_rnd=False, **given)
    assert not list(tmp_path.iterdir())


def test_a_vector_entry_point_with_other_spaces_is_refused():
    with pytest.raises(tfa_ext.ConfigError, match="backend = 'single'"):
        tfa_ext.train_eval(env_name="own_envs:Mismatched-v0", use_rnd=False, dry_run=True)


def test_a_keras_model_as_the_network_is_pointed_to_encoder_fn():
    model = tf_keras.Sequential([tf_keras.layers.Dense(3)])
    for network in (model, lambda *_: model):
        with pytest.raises(tfa_ext.ConfigError, match="ActorCriticNetwork.encoder_fn"):
            make_agent(tfa_ext.RndPpoAgent, network=network)
