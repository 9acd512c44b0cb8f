"""A secret reaches the environment, and nothing else."""

import traceback
import urllib.parse

import fault_envs
import gymnasium
import pytest
from gymnasium import spaces

import tfa_ext

MARK = "swordfish"
PASSWORD = f'{MARK}\'s \\ "é"/\n{MARK}'
LOGIN = {"servers": [("db://me:{secret:PASSWORD}@host", 5)]}


class Remote(fault_envs.Faulty):
    def __init__(self, login, fails_in=None):
        assert login == {"servers": [(f"db://me:{PASSWORD}@host", 5)]}
        self.fails_in = fails_in
        super().__init__(episode_length=5)

    def step(self, action):
        return *super().step(action)[:4], {"ping": {f"db://me:{PASSWORD}@caf\udce9": 0.5}}

    def _misbehave(self, moment):
        if moment == self.fails_in:
            raise OSError(f"{PASSWORD} {[PASSWORD]} {urllib.parse.quote(PASSWORD)} is refused")


@pytest.fixture(autouse=True)
def remote(monkeypatch):
    monkeypatch.setenv("TFA_EXT_SECRET_PASSWORD", PASSWORD)
    gymnasium.register("Remote-v0", Remote)
    yield
    del gymnasium.registry["Remote-v0"]


@pytest.mark.usefixtures("_once_without_xla")
def test_no_file_or_line_of_a_run_holds_it(tmp_path, capfd, monkeypatch):
    result = tfa_ext.train_eval(
        tmp_path,
        env_name="Remote-v0",
        use_rnd=False,
        num_environment_steps=32,
        num_parallel_environments=2,
        rollout_length=16,
        num_eval_episodes=0,
        gin_param=f"load_environment.env_kwargs = {{'login': {LOGIN}}}",
    )
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"{secret:PASSWORD}" in stored and MARK.encode() not in stored
    assert result.metrics[-1][r"info/ping/db://me:{secret:PASSWORD}@caf\udce9"] == 0.5
    assert MARK not in str(capfd.readouterr())
    monkeypatch.delenv("TFA_EXT_SECRET_PASSWORD")
    with pytest.raises(tfa_ext.ConfigError, match="Set .* TFA_EXT_SECRET_PASSWORD"):
        tfa_ext.load(tmp_path, "latest")


@pytest.mark.parametrize(
    ("kwargs", "num_workers"),
    [
        *(({"fails_in": moment}, 0) for moment in ("init", "reset", "step", "close")),
        ({"fails_in": "step"}, 1),
        ({"misspelt": 1}, 0),  # Gymnasium's own message lists every argument
    ],
)
def test_no_error_holds_it(kwargs, num_workers):
    settings = {"env_kwargs": {"login": LOGIN, **kwargs}, "num_workers": num_workers}
    with (
        pytest.raises((tfa_ext.ConfigError, tfa_ext.TrainingError)) as caught,
        tfa_ext.load_environment("Remote-v0", **settings) as env,
    ):
        env.reset()
        env.step([0])
    printed = "".join(traceback.format_exception(caught.value))
    assert "{secret:PASSWORD}" in str(caught.value) and MARK not in printed


@pytest.mark.parametrize(
    ("space", "shown"),
    [
        (spaces.Dict({PASSWORD: spaces.Discrete(2)}), {PASSWORD: 0}),
        (spaces.Sequence(spaces.Dict({PASSWORD: spaces.Discrete(2)})), ()),
        (spaces.Discrete(2), "x" * 60 + PASSWORD),  # a message shows only the start of a value
    ],
)
def test_nor_does_a_refusal_of_what_the_environment_shows(load, space, shown):
    class Shows(gymnasium.Env):
        observation_space, action_space = space, spaces.Discrete(2)

        def reset(self, **options):
            return shown, {}

    with pytest.raises((tfa_ext.ConfigError, tfa_ext.TrainingError)) as caught:
        load(Shows).reset()
    assert "{secret:PASSWORD}" in str(caught.value) and MARK not in str(caught.value)


def test_nor_does_a_refusal_of_its_value():
    with pytest.raises(tfa_ext.ConfigError, match="size = .{secret:PASSWORD}. is not valid"):
        tfa_ext.load_environment("DeepSea-v0", env_kwargs={"size": "{secret:PASSWORD}"})


def test_a_wrapper_can_have_one_and_other_arguments_stay_themselves(load):
    def note(env, log, key):
        log.append(key)
        return env

    log = []
    load("CartPole-v1", wrappers=[(note, {"log": log, "key": "{secret:PASSWORD}"})])
    assert log == [PASSWORD]


def test_no_other_variable_can_be_read(load, monkeypatch):
    monkeypatch.setenv("TOKEN", MARK)
    with pytest.raises(tfa_ext.ConfigError, match="TFA_EXT_SECRET_TOKEN"):
        load("Remote-v0", env_kwargs={"login": "{secret:TOKEN}"})
