"""Each agent's saved policy, as TensorFlow Lite and ONNX Runtime run it."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from commands import Python

import tfa_ext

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


def test_onnx_runtime_acts_as_load_does(shipped, tmp_path):
    folder, observations, actions = shipped
    flags = (f"--saved-model={folder}", f"--output={tmp_path / 'policy.onnx'}")
    Python(tmp_path, "-m", "tf2onnx.convert", *flags, "--signature_def=serving_default").finish(0)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (theirs,) = session.run(["action"], {"observation": observations})
    np.testing.assert_allclose(theirs, actions, atol=1e-5)
