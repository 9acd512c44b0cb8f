"""`tfa_ext.load` and the saved policy, against what `evaluate` does."""

import random

import gin
import numpy as np
import pytest
import tensorflow as tf
from test_runs import contents

import tfa_ext
from tfa_ext.environments.batched import BatchedEnvironment

pytestmark = pytest.mark.usefixtures("_without_xla")
STEPS = 60
SCENES_AND_CLIPS = [
    "StandardizedPixels.warm_up_steps = 64",
    "StandardizedPixels.scenes = 3",
    "RndPpoAgent.imitation = @SelfImitation()",
    "SelfImitation.clip_length = 5",
]
RUNS = {
    "pong": {"gin_file": "rnd/fast_atari.gin", "gin_param": SCENES_AND_CLIPS},
    "recurrent": {"env_name": "Acrobot-v1", "use_rnd": False, "use_rnns": True},
    "masked": {"env_name": "Taxi-v4", "algorithm": "acktr"},
}


@pytest.fixture(scope="module", params=list(RUNS))
def root(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs") / request.param
    sizes = {"num_parallel_environments": 16 if request.param == "recurrent" else 2}
    tfa_ext.train_eval(
        root,
        rollout_length=16,
        num_environment_steps=64,
        num_eval_episodes=1,
        max_eval_episode_steps=STEPS,
        **sizes | RUNS[request.param],
    )
    return root


@pytest.fixture(scope="module")
def run(root):
    return tfa_ext.load(root)


def episodes(run, seeds, greedy):
    """Raw observations and actions, of an episode for each seed."""
    env, played = run.make_env(), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        run.reset(seed)
        for _ in range(STEPS):
            played.append((observation, run.act(observation, greedy=greedy)))
            observation, *_ = env.step(played[-1][1])
    return zip(*played, strict=True)


@pytest.mark.parametrize("greedy", [True, False])
def test_act_takes_the_actions_of_evaluate(root, run, greedy, monkeypatch):
    taken, step = [], BatchedEnvironment._step
    monkeypatch.setattr(
        BatchedEnvironment, "_step", lambda self, x: taken.append(x[0]) or step(self, x)
    )
    seeds = tfa_ext.evaluate(root, greedy=greedy, num_eval_episodes=2, random_seed=5).seeds
    _, actions = episodes(run, seeds, greedy)
    assert list(actions) == taken and (greedy or len(set(actions)) > 1)


def test_loading_changes_nothing(root):
    def draws():
        return random.random(), np.random.rand(), float(tf.random.uniform([]))

    gin.parse_config("RndPpoAgent.gamma = 0.5\nActorCriticNetwork.hidden_sizes = (3,)")
    files, bindings = contents(root), gin.config_str()
    tf.keras.utils.set_random_seed(3)
    expected = draws()
    tf.keras.utils.set_random_seed(3)
    run = tfa_ext.load(root, "latest")
    assert draws() == expected and run.env_steps >= 64
    assert contents(root) == files and gin.config_str() == bindings
    with pytest.raises(tfa_ext.ConfigError, match="cannot act on this"):
        run.act(np.zeros((2, 2)), {})


def test_tensorflow_lite_runs_the_signatures_with_the_same_actions(root, run):
    observations, actions = episodes(run, [1], greedy=True)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(root / "best_policy")).convert()
    interpreter = tf.lite.Interpreter(model_content=converted)
    serve = interpreter.get_signature_runner("raw" if root.name == "pong" else "serving_default")
    state = {
        name: np.zeros(detail["shape"], detail["dtype"])
        for name, detail in serve.get_input_details().items()
        if name.startswith("state_")
    }
    taxi, served = run.make_env().unwrapped, []
    for observation in observations:
        if root.name == "pong":
            observation = np.stack([observation] * 3, -1) if observation.ndim == 2 else observation
        inputs = {"observation": np.array([observation])}
        if root.name == "masked":
            inputs["action_mask"] = np.uint8([taxi.action_mask(observation)])
        state = serve(**inputs, **state)
        served.append(state.pop("action")[0])
    assert served == list(actions)
