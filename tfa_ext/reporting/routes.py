"""Draws where an agent went: in each room of Montezuma's Revenge, or in its first few mazes.

The places come from the console's RAM or the maze's state. Learning never sees them.
"""

import dataclasses
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from tfa_ext.environments.batched import Viewer

MAZES = ("MiniGrid-", "BabyAI-")  # how their ids start
_ROOM, _X, _Y = 3, 42, 43  # addresses in the RAM of Montezuma's Revenge
_SETTLED = 8  # steps in a room by which the screen surely shows it
_INDOORS = range(11, 152)  # columns clear of the doorways at the sides of the screen
_TILE = 32  # pixels in a side of a MiniGrid cell
_MOST_MAZES, _COLUMNS, _SIDE, _CAPTION = 6, 3, 420, 28
_MARK, _PAPER, _INK = (255, 225, 0), (255, 255, 255), (40, 40, 40)


@dataclasses.dataclass
class _Place:
    caption: str
    background: np.ndarray
    points: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    stay: int = 0  # steps that the agent had been there when `background` was taken


class Routes:
    """For any other environment it notes nothing."""

    def __init__(self, env_id: str, viewer: "Viewer") -> None:
        self._has_rooms = "MontezumaRevenge" in env_id
        self._is_maze = env_id.startswith(MAZES)
        self._viewer, self._episodes = viewer, 0
        self._room, self._stay = -1, 0
        self._places: dict[int, _Place] = {}

    @property
    def rooms(self) -> list[int]:
        return sorted(self._places) if self._has_rooms else []

    def note(self, is_first: bool) -> None:
        """Call it after each reset and each step."""
        self._episodes += is_first
        if self._has_rooms and (ram := self._viewer.ram()) is not None:
            room, point = int(ram[_ROOM]), (int(ram[_X]) + 4, 320 - int(ram[_Y]))
            self._stay = self._stay + 1 if room == self._room else 0
            self._room, place = room, self._place(room, f"room {room}")
            # The RAM has a new room before it has the place in that room. In a doorway the player
            # can change rooms at every step, so the place may belong to either.
            if self._stay and point[0] in _INDOORS:
                place.points.add(point)
            if place.stay < self._stay <= _SETTLED:  # the screen shows a new room late too
                place.background, place.stay = self._viewer.render(), self._stay
        elif self._is_maze and self._episodes <= _MOST_MAZES and (cell := self._viewer.maze_cell()):
            point = (cell[0] * _TILE + _TILE // 2, cell[1] * _TILE + _TILE // 2)
            self._place(self._episodes, f"episode {self._episodes}").points.add(point)

    def picture(self) -> bytes | None:
        """A PNG file with a panel for each room or maze."""
        panels = [self._panel(place) for _, place in sorted(self._places.items())]
        if not panels:
            return None
        columns = min(_COLUMNS, len(panels))
        panels += [np.full_like(panels[0], 255)] * (-len(panels) % columns)
        rows = [np.hstack(panels[i : i + columns]) for i in range(0, len(panels), columns)]
        return cv2.imencode(".png", np.vstack(rows)[..., ::-1])[1].tobytes()

    def _place(self, key: int, caption: str) -> _Place:
        if key not in self._places:
            self._places[key] = _Place(caption, self._viewer.render())
        return self._places[key]

    def _panel(self, place: _Place) -> np.ndarray:
        height, width = place.background.shape[:2]
        # An Atari's pixels are wider than they are tall.
        size = (_SIDE, _SIDE if self._has_rooms else _SIDE * height // width)
        panel = cv2.resize(place.background, size, interpolation=cv2.INTER_AREA)
        radius = 2 if self._has_rooms else max(2, _SIDE * _TILE // (6 * width))
        for x, y in place.points:
            centre = (x * size[0] // width, y * size[1] // height)
            cv2.circle(panel, centre, radius, _MARK, -1, cv2.LINE_AA)
        panel = cv2.copyMakeBorder(panel, _CAPTION, 4, 4, 4, cv2.BORDER_CONSTANT, value=_PAPER)
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(panel, place.caption, (4, _CAPTION - 8), font, 0.6, _INK, 1, cv2.LINE_AA)
        return panel
