"""One Atari emulator that plays by the native vector path's rules, and shows its screen and RAM."""

from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import env as ale_env

from tfa_ext.environments import source
from tfa_ext.environments.atari import protocol


class AtariEmulator(gymnasium.Wrapper):
    """Skips frames and pools the last two exactly as ALE's vector environment does.

    That includes its one oddity: the frame on which an episode ends is never captured, so an
    episode's last observation is made of the frames captured before it. If it `is_saved`,
    actions stick here and not in ALE, whose states leave out the last action.
    """

    def __init__(self, rules: protocol.Rules, grayscale: bool, is_saved: bool) -> None:
        self._sticky = rules.sticky_action_probability * is_saved
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner
        kwargs: dict[str, Any] = {
            "obs_type": "grayscale" if grayscale else "rgb",
            "render_mode": "rgb_array",
            **rules.other_kwargs,
        }
        try:
            self._game = ale_env.AtariEnv(
                rules.game,
                frameskip=1,
                repeat_action_probability=rules.sticky_action_probability - self._sticky,
                full_action_space=rules.full_action_space,
                **kwargs,
            )
        except RuntimeError as error:  # how ALE refuses a mode or a difficulty
            raise ValueError(str(error)) from error
        super().__init__(self._game)
        if not isinstance(self.observation_space, gymnasium.spaces.Box):
            raise ValueError("sound_obs is not supported")
        self._rules = rules
        self._is_ram = kwargs["obs_type"] == "ram"
        ale = self._game.ale
        self._screen = ale.getScreenRGB if kwargs["obs_type"] == "rgb" else ale.getScreenGrayscale
        self._presses_fire = rules.fire_on_reset and "FIRE" in self._game.get_action_meanings()
        self._pool = [self._screen(), self._screen()]
        self._num_frames = 0
        self._held = self._noop = np.zeros(self.action_space.shape or (), self.action_space.dtype)[
            ()
        ]
        self._rng = np.random.default_rng()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        ale = self._game.ale
        if seed is not None:
            self._rng = np.random.default_rng(seed)
            self.np_random = np.random.default_rng([seed, 1])
            ale.setInt("random_seed", seed)
            self._game.load_game()
        ale.reset_game()
        if self._presses_fire:
            ale.act(ale_py.Action.FIRE)
        for _ in range(self._rng.integers(max(self._rules.noop_max, 1)) - self._presses_fire):
            ale.act(ale_py.Action.NOOP)
            if ale.game_over():
                ale.reset_game()
        self._num_frames, self._held = 0, self._noop
        screen = self._screen()
        self._pool = [screen, np.zeros_like(screen)]
        return self._observe(), {"lives": ale.lives()} | self._life_info(ale.lives())

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        total, lives = 0.0, self._game.ale.lives()
        for frames_left in reversed(range(self._rules.frame_skip)):
            if self.np_random.random() >= self._sticky:
                self._held = action
            screen, reward, terminated, _, info = self._game.step(self._held)
            total += reward
            self._num_frames += 1
            truncated = not terminated and self._num_frames >= self._rules.max_episode_frames
            if terminated or truncated:
                break
            if frames_left < 2:
                self._pool[frames_left] = screen
        return self._observe(), total, terminated, truncated, dict(info) | self._life_info(lives)

    def get_state(self) -> tuple[Any, ...]:
        machine = self._game.ale.cloneState(include_rng=True)
        return machine, self.np_random, self._held, self._pool, self._num_frames

    def set_state(self, state: tuple[Any, ...]) -> None:
        machine, self.np_random, self._held, self._pool, self._num_frames = state
        self._game.ale.restoreState(machine)

    def _life_info(self, before: int) -> dict[str, bool]:
        is_lost = self._game.ale.lives() < before
        return {source.ENDS_RETURN: is_lost} if self._rules.life_loss_ends_return else {}

    def _observe(self) -> np.ndarray:
        if self._is_ram:
            return self._game.ale.getRAM()
        self._pool[0] = np.maximum(*self._pool)
        return self._pool[0]
