"""The command line as a user meets it."""

import subprocess
import sys

import pytest
from commands import TESTS, Command

from tfa_ext.algorithms import TABLE
from tfa_ext.cli.flags import SETTINGS, TrainingFlags
from tfa_ext.errors import ConfigError


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=TESTS.parent
    )


def test_only_given_flags_override_in_any_spelling():
    typed = ["--env", "X-v0", "--num-timesteps=1e6", "--nouse_rnd", "--gin_param=a-b.c=1"]
    flags = TrainingFlags("rnd", SETTINGS | TABLE["rnd"].flags, typed)
    assert flags.overrides == {"env_name": "X-v0", "num_environment_steps": 10**6, "use_rnd": False}
    assert flags.gin_params == ["a-b.c=1"]


@pytest.mark.parametrize(
    ("algorithm", "argument", "message"),
    [
        ("rnd", "--env_nam=X", "Did you mean --env_name"),
        ("rnd", "--num-timesteps=many", "whole number"),
        ("acktr", "--seed=1", "Did you mean --random_seed"),
        ("rnd", "CartPole-v1", "Unexpected argument"),
        ("rnd", "--collect_episodes_per_iteration=30", "Set train_eval.rollout_length"),
        ("rnd", "--norm_init_episodes=5", "Set RndBonus.warm_up_steps"),
        ("acktr", "--nouse_rnd", "not a flag"),
    ],
)
def test_bad_flags(algorithm, argument, message):
    with pytest.raises(ConfigError, match=message):
        TrainingFlags(algorithm, SETTINGS | TABLE[algorithm].flags, [argument])


def test_the_2019_command_trains_without_noise(tmp_path):
    run = Command(
        tmp_path / "run",
        "--logtostderr",
        "--num_eval_episodes=1",
        "--num-timesteps=2048",
        cold=True,
    )
    lines = run.finish(0).splitlines()
    ours = ("tfa-ext", "Notice", "Defaults", "Device", "RndPpo", "Memory plan", "  ", "Environment")
    ours += ("2,048 steps in rollouts", "warm-up", "train", "eval", "Finished")
    ours += ("still in", "still running, now in")
    assert [line for line in lines if not line.startswith(ours)] == []
    assert "LunarLander-v3" in run.output
    assert run.summary["peak_rss_bytes"] <= run.summary["planned_peak_bytes"]


def test_a_misspelt_name_exits_2_with_its_file_and_line(tmp_path):
    (tmp_path / "mine.gin").write_text("# settings\nPreprocessing.greyscale = False\n")
    flag = f"--gin_file={tmp_path / 'mine.gin'}"
    output = Command(tmp_path / "run", flag, algorithm="acktr").finish(2)
    assert "mine.gin, line 2" in output and "Did you mean Preprocessing.grayscale?" in output
    assert "Traceback" not in output and not (tmp_path / "run").exists()


def test_importing_is_light_and_gin_names_resolve_anyway():
    result = python(
        "import signal, sys\n"
        "handler = signal.getsignal(signal.SIGINT)\n"
        "import gin, tfa_ext.cli.train, tfa_ext.cli.sweep, tfa_ext.sweeps.trials\n"
        "assert 'tensorflow' not in sys.modules\n"
        "gin.parse_config('RndPpoAgent.num_epochs = 3')\n"
        "assert signal.getsignal(signal.SIGINT) is handler\n"
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_keras_3_loaded_first_gets_the_fix():
    result = python(
        "import os; os.environ.pop('TF_USE_LEGACY_KERAS', None)\n"
        "import tensorflow as tf; tf.keras.layers\nimport tfa_ext"
    )
    assert "Put `import tfa_ext` before" in result.stderr.splitlines()[-1]
