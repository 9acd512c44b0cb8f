"""Each agent's saved policy, as TensorFlow Lite and ONNX Runtime run it."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from commands import Python
from gymnasium import spaces

import tfa_ext
from tfa_ext.environments.spaces import nested_actions
from tfa_ext.run_folder import policy_export

pytestmark = pytest.mark.usefixtures("_without_xla")
RUNS = {
    "rnd": {"env_name": "Pendulum-v1", "use_rnd": False, "num_epochs": 1},
    "dqn": {"env_name": "Acrobot-v1", "gin_param": "DqnAgent.warm_up_steps = 64"},
    "efficientzero": {
        "env_name": "Acrobot-v1",
        "gin_param": [
            "EfficientZeroAgent.warm_up_steps = 64",
            "EfficientZeroAgent.num_simulations = 4",
        ],
    },
}


@pytest.fixture(scope="module", params=list(RUNS))
def shipped(request, tmp_path_factory):
    """A saved policy, some observations, and what `load` does with each."""
    root = tmp_path_factory.mktemp("runs") / request.param
    sizes = {"num_parallel_environments": 2, "rollout_length": 16, "num_environment_steps": 32}
    tfa_ext.train_eval(
        root, algorithm=request.param, num_eval_episodes=0, **sizes | RUNS[request.param]
    )
    run = tfa_ext.load(root, "latest")
    space = run.make_env().observation_space
    space.seed(0)
    observations = np.array([space.sample() for _ in range(24)])
    actions = [run.act(each, greedy=True) for each in observations]
    assert len(np.unique(actions)) > 1
    return root / "policy", observations, actions


def test_tensorflow_lite_acts_as_load_does(shipped):
    folder, observations, actions = shipped
    converted = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    act = tf.lite.Interpreter(model_content=converted).get_signature_runner("serving_default")
    theirs = [act(observation=each[None])["action"][0] for each in observations]
    np.testing.assert_allclose(theirs, actions, atol=1e-5)


def test_a_nan_gets_an_action_of_the_space(shipped):
    folder, observations, _ = shipped
    broken = np.float32([[np.nan], [np.inf], [-3e38]]) * np.ones_like(observations[:1])
    policy = tf.saved_model.load(folder)
    actions = policy.greedy(broken).numpy()
    assert all(map(tfa_ext.load(folder.parent, "latest").make_env().action_space.contains, actions))


def test_a_forbidden_choice_is_replaced_and_an_allowed_one_stays():
    parts = {"a": spaces.MultiDiscrete([2, 3], start=[5, 0]), "b": spaces.Box(0, 1, (1,))}
    actions = nested_actions.describe(spaces.Dict(parts | {"c": spaces.Discrete(2)}))
    mask = tf.constant([[1, 1, 0, 1, 1, 1, 1], [0, 1, 0, 0, 1, 0, 1]], tf.uint8)
    given = {"a": [[6, 2], [5, 2**31 - 1]], "b": [[0.5], [np.nan]], "c": [1, 0]}
    given = {name: tf.constant(value) for name, value in given.items()}
    found = policy_export._allowed(given, actions, {"action_mask": mask})
    expected = {"a": [[6, 2], [6, 2]], "b": [[0.5], [0.0]], "c": [1, 1]}
    assert {name: value.numpy().tolist() for name, value in found.items()} == expected


def test_onnx_runtime_acts_as_load_does(shipped, tmp_path):
    folder, observations, actions = shipped
    flags = (f"--saved-model={folder}", f"--output={tmp_path / 'policy.onnx'}")
    Python(tmp_path, "-m", "tf2onnx.convert", *flags, "--signature_def=serving_default").finish(0)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (theirs,) = session.run(["action"], {"observation": observations})
    np.testing.assert_allclose(theirs, actions, atol=1e-5)
