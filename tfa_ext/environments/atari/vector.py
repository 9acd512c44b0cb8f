"""Steps Atari games in ALE's native, threaded vector environment."""

from collections.abc import Mapping

import ale_py
import numpy as np
from ale_py import roms, vector_env
from gymnasium import spaces

from tfa_ext import errors
from tfa_ext.environments import ids, source
from tfa_ext.environments.atari import protocol
from tfa_ext.environments.spaces import layout as layout_lib
from tfa_ext.environments.spaces import preprocessing
from tfa_ext.supervision import phases


def describe(rules: protocol.Rules, wanted: preprocessing.Preprocessing) -> layout_lib.Layout:
    """Returns a game's layout. Screens differ in height, so this loads the game once."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner
    ale = ale_py.ALEInterface()
    rom = roms.get_rom_path(rules.game)
    if rom is None:
        message = f"There is no ROM for the game {rules.game!r}. Run: pip install -U ale-py"
        raise errors.ConfigError(message, ids.SETTING)
    ale.loadROM(rom)
    screen = spaces.Box(0, 255, (*ale.getScreenDims(), 3), np.uint8)
    actions = ale.getLegalActionSet() if rules.full_action_space else ale.getMinimalActionSet()
    return layout_lib.describe(screen, spaces.Discrete(len(actions)), wanted, {})


class Outcomes:
    """Makes `Steps` of what a batch of games reports, whichever emulator plays them."""

    def __init__(self, rules: protocol.Rules) -> None:
        self._counts_lives = rules.life_loss_ends_return

    def first(self, frames: np.ndarray, lives: np.ndarray) -> source.Steps:
        phases.poll()
        self.lives, self.was_last = lives, np.zeros(len(frames), bool)
        return source.first_steps([frames])

    def next(
        self,
        frames: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        lives: np.ndarray,
    ) -> source.Steps:
        phases.poll()
        step_type = source.step_types(self.was_last, terminated | truncated)
        self.was_last = step_type == source.LAST
        discount = (~terminated).astype(np.float32)
        if self._counts_lives:
            discount[(lives < self.lives) & (step_type != source.FIRST)] = 0
            self.lives = lives
        return source.Steps(step_type, reward.astype(np.float32), discount, [frames])


class AtariVector:
    """A `Source` whose skipping, pooling, greying and shrinking all happen in ALE's threads."""

    row_bytes = 1450 * 2**10  # measured: an emulator and its two raw screens

    def __init__(
        self,
        rules: protocol.Rules,
        layout: layout_lib.Layout,
        seeds: Mapping[int, int],
        num_threads: int,
    ) -> None:
        phases.poll()
        self.layout = layout
        height, width, channels = self.layout.leaves[0].shape
        self._shape = (len(seeds), height, width, channels)
        self._num_actions = self.layout.action.num_choices
        self._unused_seeds: np.ndarray | None = np.array(list(seeds.values()))
        self._is_stepping, self._outcomes = False, Outcomes(rules)
        self._games = vector_env.AtariVectorEnv(
            rules.game,
            len(seeds),
            num_threads=num_threads,
            max_num_frames_per_episode=rules.max_episode_frames,
            repeat_action_probability=rules.sticky_action_probability,
            full_action_space=rules.full_action_space,
            img_height=height,
            img_width=width,
            grayscale=channels == 1,
            stack_num=1,  # ALE stacks in the first axis; restacking is cheaper than transposing.
            frameskip=rules.frame_skip,
            noop_max=rules.noop_max,
            reward_clipping=False,
            use_fire_reset=rules.fire_on_reset,
        )
        phases.poll()

    def reset(self) -> source.Steps:
        seeds, self._unused_seeds = self._unused_seeds, None
        frames, info = self._games.reset(seed=seeds)
        return self._outcomes.first(frames.reshape(self._shape), info["lives"])

    def send(self, actions: np.ndarray) -> None:
        if actions.min() < 0 or actions.max() >= self._num_actions:
            raise ValueError(f"Expected actions from 0 to {self._num_actions - 1}, got {actions}.")
        self._games.send(actions.astype(np.int32))
        self._is_stepping = True

    def recv(self) -> source.Steps:
        self._is_stepping = False
        frames, reward, terminated, truncated, info = self._games.recv()
        frames = frames.reshape(self._shape)
        return self._outcomes.next(frames, reward, terminated, truncated, info["lives"])

    def close(self) -> None:
        if self._is_stepping:
            self._games.recv()
        self._games.close()
        del self._games  # ALE ends its threads only when it is destroyed.
