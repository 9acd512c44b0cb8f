"""What a batch of consoles plays, and whether the console offers it. This loads no Numba."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tfa_ext import errors
from tfa_ext.environments.atari.console import games
from tfa_ext.environments.atari.console.records import HEIGHT, WIDTH

_LARGEST = 2**31 - 1  # of a count of frames, as in ALE


def why_not_offered(
    game: str, size: Sequence[int] = (84, 84), other_kwargs: Mapping[str, Any] | None = None
) -> str | None:
    """Returns None if the console is shown to equal ALE here, and otherwise the reason.

    Args:
        game: The name of a ROM, such as `montezuma_revenge`.
        size: The `(height, width)` of observations.
        other_kwargs: ALE's keyword arguments that `Settings` lacks, such as `mode`.
    """
    if game not in games.TITLES:
        return f"{game!r} is not among the {len(games.TITLES)} games that are shown to equal ALE"
    if size[0] > HEIGHT or size[1] > WIDTH:
        return f"it does not enlarge its screen of {(HEIGHT, WIDTH)} to {tuple(size)}"
    if other_kwargs:
        return f"it does not take {', '.join(sorted(other_kwargs))}"
    return None


@dataclasses.dataclass(frozen=True)
class Settings:
    """A game, its rules and its observations.

    Attributes:
        game: The name of a ROM, such as `montezuma_revenge`.
        frame_skip: Frames in each step. The last two are max-pooled.
        sticky_action_probability: The chance that a frame repeats the previous frame's action.
        noop_max: Each episode starts with a random number of idle frames below this.
        max_episode_frames: Frames after which an episode is truncated.
        full_action_space: Whether to offer every action, and not the game's minimal set.
        fire_on_reset: Whether to press FIRE once as each episode starts, if it is an action.
        size: The `(height, width)` of observations, up to `(210, 160)`.
        grayscale: Whether observations have one channel, and not three.
        keeps_screens: Whether every frame is drawn in colour, for `Batch.screen`. It is slower.
    """

    game: str
    frame_skip: int = 4
    sticky_action_probability: float = 0.25
    noop_max: int = 30
    max_episode_frames: int = 108_000
    full_action_space: bool = False
    fire_on_reset: bool = False
    size: tuple[int, int] = (84, 84)
    grayscale: bool = True
    keeps_screens: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.size, tuple | list) or len(self.size) != 2:
            raise errors.refuse("size", self.size, "a height and a width")
        object.__setattr__(self, "size", tuple(errors.check_int("size", n) for n in self.size))
        for name, least in (("frame_skip", 1), ("noop_max", 0), ("max_episode_frames", 1)):
            count = errors.check_int(name, getattr(self, name), least)
            if count > _LARGEST:
                raise errors.refuse(name, count, f"at most {_LARGEST}")
            object.__setattr__(self, name, count)
        errors.check_float("sticky_action_probability", self.sticky_action_probability, 0, 1)
        for name in ("full_action_space", "fire_on_reset", "grayscale", "keeps_screens"):
            errors.check_bool(name, getattr(self, name))
        if not isinstance(self.game, str):
            raise errors.refuse("game", self.game, "the name of a ROM, such as 'pong'")
        if reason := why_not_offered(self.game, self.size):
            raise errors.ConfigError(
                f"The Atari console cannot play this: {reason}. Use ALE for it, or choose one of "
                f"{', '.join(games.TITLES)} at a size of up to {(HEIGHT, WIDTH)}."
            )

    @property
    def actions(self) -> tuple[int, ...]:
        """ALE's number for each action."""
        title = games.TITLES[self.game]
        return title.all_actions if self.full_action_space else title.actions

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return (*self.size, 1 if self.grayscale else 3)

    @property
    def draws_colours(self) -> bool:
        """Whether pictures hold colours. Otherwise grey levels are drawn directly."""
        return self.keeps_screens or not self.grayscale
