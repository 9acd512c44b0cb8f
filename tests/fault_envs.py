"""Gymnasium environments that misbehave on request, and plain ones with images of any size.

With this folder on `PYTHONPATH`:

    --env_name=fault_envs:Faulty-v0
    --gin_param="load_environment.env_kwargs={'fault': 'hang', 'when': 'step', 'step': 50}"
"""

import ctypes
import os
import pathlib
import signal
import sys
import time

import gin
import gymnasium
import numpy as np
from gymnasium import spaces

from tfa_ext.environments import source

_DATA_FAULTS = {
    f"{what}_{where}" for what in ("nan", "inf", "shape") for where in ("observation", "reward")
}
_FAULTS = {
    None,
    "raise",
    "exit",
    "signal",
    "hang",
    "hold_gil",
    "native_op",
    "leak",
    "slow",
    *_DATA_FAULTS,
}


class Faulty(gymnasium.Env):
    """Pays 1 for action 1, shows four random numbers, and commits one fault.

    Args:
        fault: 'raise', 'exit', 'signal', 'hang' (sleeps for ever), 'hold_gil' (loops in C), 'leak',
            'native_op' (blocks in TensorFlow), 'slow', or one of 'nan', 'inf' and 'shape' followed
            by '_observation' or '_reward'.
        when: 'init', 'reset', 'step' or 'close'.
        step: The call of `when` that fails, counted from 1 over this copy's life. 'leak' and
            'slow' also apply to every later call.
        only_seed: Restricts the fault to the copy whose first reset has this seed.
        only_index: Restricts it to the copy with this index in a batch loaded with `batch_seed`.
            A copy learns which it is at its first reset, so neither restriction suits 'init'.
        batch_seed: The `seed` given to `load_environment`.
        only_if_exists: Restricts the fault to times when this file exists.
        marker: A file that gets the process id just before the fault, for tests to wait on.
        signal_name: For 'signal'.
        seconds: For 'slow': the delay of each call.
        leak_mb: For 'leak': the MiB that each call keeps for ever.
        episode_length: Steps until an episode terminates.
    """

    def __init__(
        self,
        fault=None,
        when="step",
        step=1,
        only_seed=None,
        only_index=None,
        batch_seed=0,
        only_if_exists=None,
        marker=None,
        signal_name="SIGKILL",
        seconds=0.1,
        leak_mb=1.0,
        episode_length=20,
    ):
        if fault not in _FAULTS or when not in ("init", "reset", "step", "close"):
            raise ValueError(f"Unknown fault {fault!r} or moment {when!r}.")
        if only_index is not None:
            only_seed = source.derive_seeds(batch_seed, only_index, 1)[only_index]
        self.observation_space = spaces.Box(-1, 1, (4,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._fault, self._when, self._step, self._only_seed = fault, when, step, only_seed
        self._only_if_exists, self._marker = only_if_exists, marker
        self._signal_name, self._seconds, self._leak_mb = signal_name, seconds, leak_mb
        self._episode_length = episode_length
        self._seed, self._calls, self._time, self._leaked = None, 0, 0, []
        self._misbehave("init")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seed = seed if self._seed is None else self._seed
        self._time = 0
        return _spoil(self._observe(), self._misbehave("reset"), "observation"), {}

    def step(self, action):
        fault = self._misbehave("step")
        self._time += 1
        observation = _spoil(self._observe(), fault, "observation")
        reward = _spoil(float(action == 1), fault, "reward")
        return observation, reward, self._time >= self._episode_length, False, {}

    def close(self):
        self._misbehave("close")

    def _observe(self):
        return self.np_random.uniform(-1, 1, 4).astype(np.float32)

    def _misbehave(self, moment):
        """Commits the fault if it is due, and returns its name if so."""
        if moment != self._when or self._only_seed not in (None, self._seed):
            return None
        if self._only_if_exists is not None and not os.path.exists(self._only_if_exists):
            return None
        self._calls += 1
        lasts = self._fault in ("leak", "slow")
        if self._calls < self._step or (self._calls > self._step and not lasts):
            return None
        if self._marker is not None and self._calls == self._step:
            pathlib.Path(self._marker).write_text(str(os.getpid()))
        if self._fault == "raise":
            raise RuntimeError(f"injected fault in {moment}")
        if self._fault == "exit":
            os._exit(3)
        if self._fault == "signal":
            os.kill(os.getpid(), getattr(signal, self._signal_name))
        while self._fault == "hang":
            time.sleep(3600)
        if self._fault == "hold_gil":
            _hold_the_gil()
        if self._fault == "native_op":
            sys.modules["tensorflow"].queue.FIFOQueue(1, ["int32"]).dequeue()
        if self._fault == "leak":
            self._leaked.append(b"x" * int(self._leak_mb * 2**20))
        if self._fault == "slow":
            time.sleep(self._seconds)
        return self._fault


def _hold_the_gil():
    """Never returns to Python, not even for a signal handler."""
    if sys.platform == "linux":  # Locking a mutex twice blocks without using a core.
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)
    sum(iter(int, 1))


def _spoil(value, fault, where):
    if fault == f"shape_{where}":
        return np.append(value, 0)
    if fault in (f"nan_{where}", f"inf_{where}"):
        spoilt = np.array(value, np.float64)
        spoilt.flat[-1] = float(fault[:3])
        return spoilt
    return value


class Pictures(Faulty):
    """Like `Faulty`, but shows a fixed random picture that scrolls by a row at each step.

    Args:
        shape: Of the picture, in any layout.
        dtype: 'uint8', or a float type.
        high: The brightest value.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, shape=(224, 240, 3), dtype="uint8", high=255, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, high, tuple(shape), np.dtype(dtype).type)
        self._picture = None

    def _observe(self):
        space = self.observation_space
        if self._time == 0:
            self._picture = (self.np_random.random(space.shape) * space.high).astype(space.dtype)
        return np.roll(self._picture, self._time, axis=-2)

    def render(self):
        return np.full((64, 64, 3), self._time % 256, np.uint8)


@gin.configurable
class Bonus(gymnasium.RewardWrapper):
    """Adds a gin-configurable `amount` to every reward."""

    def __init__(self, env, amount=0.0):
        super().__init__(env)
        self._amount = amount

    def reward(self, reward):
        return reward + self._amount


gymnasium.register("Faulty-v0", Faulty)
gymnasium.register("Pictures-v0", Pictures)
