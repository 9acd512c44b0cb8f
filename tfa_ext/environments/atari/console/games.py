"""The standard 57 games: where each keeps its score, and how it starts.

These are facts about the cartridges, each checked against ALE by `benchmarks/console.py`.
"""

from typing import NamedTuple

from tfa_ext.environments.atari.console.records import (
    DOWN,
    FIRE,
    LEFT,
    NOOP,
    RESET,
    RIGHT,
    SELECT,
    UP,
)

_MOVES = (UP, RIGHT, LEFT, DOWN, UP | RIGHT, UP | LEFT, DOWN | RIGHT, DOWN | LEFT)
CONTROLS = (NOOP, FIRE, *_MOVES, *(each | FIRE for each in _MOVES))
"""What each of ALE's 18 actions presses."""
_ALL = tuple(range(len(CONTROLS)))
_STICK = (0, *range(2, 10))

BOOT = (NOOP,) * 60
_PRESS_RESET = (RESET,) * 4
_START = BOOT + _PRESS_RESET * 2


def _choosing(*presses: int) -> tuple[int, ...]:
    """The start of a game with variations, of which these presses choose the usual one."""
    return BOOT + _PRESS_RESET + presses + _PRESS_RESET * 2


_NO_LOSS = "score - last_score if score > last_score else 0"
_NONE_AT_END = "0 if end else score - last_score"


def _wraps_at(limit: int) -> str:
    return f"score - last_score + {limit} * (score < last_score)"


class Title(NamedTuple):
    """One game. The strings are formulas, whose terms are in `formulas.py`."""

    score: str
    end: str
    lives: str = "0"
    reward: str = "score - last_score"
    memo: str = "0"  # a part of the other formulas, or something to remember for the next frame
    first_lives: int = 0  # `last_lives` in an episode's first frame
    first_memo: int = 0
    actions: tuple[int, ...] = _ALL  # the minimal set
    all_actions: tuple[int, ...] = _ALL
    start: tuple[int, ...] = _START  # what is pressed in each frame from a reset to the episode
    remembers: bool = False  # whether that start depends on the RAM and timer that it finds
    banking: str = "plain"
    first_line: int = 34  # of the picture
    shows_bars: bool = True  # the black bars that HMOVE leaves at the left edge
    has_paddles: bool = False
    port: int = 0  # which joystick or paddle is the player's


# fmt: off
TITLES = {
    "alien": Title(
        score="10 * glyphs(0x8B, 0x89, 0x87, 0x85, 0x83)", end="lives == 0", lives="ram[0xC0] & 15",
        start=_choosing(),
    ),
    "amidar": Title(
        score="bcd(0xD9, 0xDA, 0xDB)", end="ram[0xD6] == 0x80", lives="ram[0xD6] & 15",
        actions=(0, 1, 2, 3, 4, 5, 10, 11, 12, 13),
    ),
    "assault": Title(
        score="bcd(0x82, 0x81, 0x80)", end="lives == 0", lives="ram[0xE5]",
        actions=(0, 1, 2, 3, 4, 11, 12), remembers=True,
    ),
    "asterix": Title(
        score="bcd(0xE0, 0xDF, 0xDE)", end="lives == 1 and ram[0xC7] == 1", lives="ram[0xD3] & 15",
        actions=_STICK, banking="F8", start=_START + (FIRE,),
    ),
    "asteroids": Title(
        score="10 * bcd(0xBE, 0xBD)", end="lives == 0", lives="ram[0xBC] >> 4",
        reward=_wraps_at(100_000), actions=(0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15),
        banking="F8", start=_choosing(),
        shows_bars=False,
    ),
    "atlantis": Title(
        score="100 * bcd(0xA2, 0xA3, 0xA1)", end="lives == 0xFF", lives="ram[0xF1]",
        reward=_NONE_AT_END, actions=(0, 1, 11, 12), start=_choosing(),
    ),
    "bank_heist": Title(
        score="bcd(0xDA, 0xD9, 0xD8)", end="lives == 0 and ram[0xCE] == 1", lives="ram[0xD5]",
        start=_choosing(),
    ),
    "battle_zone": Title(
        score="1000 * (memo + 10 * nibbles(0x9E)"
        " + 100 * (ram[0x9E] >> 4) * (ram[0x9E] >> 4 != 10))",
        end="lives == 0", lives="ram[0xBA] & 15", memo="(ram[0x9D] >> 4) * (ram[0x9D] >> 4 != 10)",
        banking="F8", start=_choosing(), shows_bars=False,
    ),
    "beam_rider": Title(
        score="bcd(0x89, 0x8A, 0x8B)", end="ram[0x85] == 0xFF",
        lives="last_lives if ram[0x85] + 2 == last_lives and ram[0x8C] != 1 else ram[0x85] + 1",
        first_lives=3, start=_START + (RIGHT,), actions=(0, 1, 2, 3, 4, 6, 7, 11, 12), banking="F8",
        remembers=True,
    ),
    "berzerk": Title(
        score="bcd(0xDF, 0xDE, 0xDD)", end="ram[0xDA] == 0xFF", lives="ram[0xDA] + 1",
        start=_choosing(*(NOOP,) * 20), remembers=True,
    ),
    "bowling": Title(
        score="bcd(0xA1, 0xA6)", end="ram[0xA4] > 0x10", actions=(0, 1, 2, 5, 10, 13),
        start=_choosing(),
    ),
    "boxing": Title(
        score="memo - (100 if ram[0x93] == 0xC0 else bcd(0x93))",
        end="memo == 100 or memo - score == 100 or ram[0x90] >> 4 == 0 and ram[0x91] == 0",
        memo="100 if ram[0x92] == 0xC0 else bcd(0x92)", remembers=True,
    ),
    "breakout": Title(
        score="bcd(0xCD) + 100 * (ram[0xCC] & 15)", end="memo and lives == 0", lives="ram[0xB9]",
        memo="last_memo or ram[0xB9] == 5", has_paddles=True, actions=(0, 1, 3, 4),
    ),
    "centipede": Title(
        score="bcd(0xF6, 0xF5, 0xF4)", end="ram[0xA6] & 0x40", lives="(ram[0xED] >> 4 & 7) + 1",
        reward=_NO_LOSS, banking="F8", start=_choosing(),
    ),
    "chopper_command": Title(
        score="100 * bcd(0xEE, 0xEC)", end="lives == 0", lives="ram[0xE4] & 15", start=_choosing(),
        remembers=True,
    ),
    "crazy_climber": Title(
        score="100 * (ram[0x82] + 10 * ram[0x83] + 100 * ram[0x84] + 1000 * ram[0x85])",
        end="lives == 0", lives="ram[0xAA]", reward=_NO_LOSS, actions=_STICK, banking="F8",
        start=_choosing(),
    ),
    "defender": Title(
        score="nibbles(0x9C, 0x9D, 0x9E, 0x9F, 0xA0, 0xA1)", end="lives == 0", lives="ram[0xC2]",
        start=_choosing(),
    ),
    "demon_attack": Title(
        score="0 if ram[0x81] == 0xAB and ram[0x83] == 0xCD and ram[0x85] == 0xEA"
        " else bcd(0x85, 0x83, 0x81)",
        end="lives == 1 and ram[0xF1] == 0xBD", lives="ram[0xF2] + 1", actions=(0, 1, 3, 4, 11, 12),
        start=_choosing(), remembers=True,
    ),
    "double_dunk": Title(
        score="bcd(0xF6) - bcd(0xF7)",
        end="(bcd(0xF6) >= 24 or bcd(0xF7) >= 24) and ram[0xFE] == 0xE7", banking="F6",
        start=BOOT
        + _PRESS_RESET
        + (SELECT, NOOP)
        + (DOWN, NOOP) * 5
        + (*_PRESS_RESET, UP | FIRE, NOOP, *_PRESS_RESET, UP | FIRE),
    ),
    "enduro": Title(
        score="ram[0xAD] and 300 * ram[0xAD] - 100 - bcd(0xAB, 0xAC)", end="ram[0xAF] == 0xFF",
        actions=(0, 1, 3, 4, 5, 8, 9, 11, 12), start=_START + (FIRE,),
    ),
    "fishing_derby": Title(
        score="bcd(0xBD) - bcd(0xBE)", end="ram[0xBD] == 0x99 or ram[0xBE] == 0x99", remembers=True,
    ),
    "freeway": Title(
        score="bcd(0xE7)", end="ram[0x96] == 1", reward="score > last_score", actions=(0, 2, 5),
        start=_choosing(), remembers=True,
    ),
    "frostbite": Title(
        score="bcd(0xCA, 0xC9, 0xC8)", end="lives == 1 and ram[0xF1] & 0x80",
        lives="(ram[0xCC] & 15) + 1", start=_choosing(), remembers=True,
    ),
    "gopher": Title(
        score="bcd(0xB2, 0xB1, 0xB0)", end="lives == 0",
        lives="(ram[0xB4] & 1) + (ram[0xB4] >> 1 & 1) + (ram[0xB4] >> 2 & 1)",
        actions=(0, 1, 2, 3, 4, 10, 11, 12), start=_choosing(*_PRESS_RESET) + (FIRE,),
    ),
    "gravitar": Title(
        score="bcd(0x89, 0x88, 0x87)", end="ram[0x81] == 1",
        lives="ram[0x84] + 1 if ram[0x81] else 6", start=_START + (FIRE,) * 16, banking="F8",
    ),
    "hero": Title(
        score="bcd(0xB9, 0xB8, 0xB7)", end="lives == 0", lives="ram[0xB3]", banking="F8",
        start=_choosing(), remembers=True,
    ),
    "ice_hockey": Title(
        score="bcd(0x8A) - bcd(0x8B)", end="ram[0x87] == 0 and ram[0x86] == 0",
        reward="1 if score > last_score else score - last_score", start=_choosing(), remembers=True,
    ),
    "jamesbond": Title(
        score="bcd(0xDC, 0xDD, 0xDE)", end="lives == 1 and ram[0x8C] == 0x68",
        lives="(ram[0x86] & 15) + 1", banking="E0",
    ),
    "kangaroo": Title(
        score="100 * bcd(0xA8, 0xA7)", end="ram[0xAD] == 0xFF", lives="(ram[0xAD] & 7) + 1",
        banking="F8",
    ),
    "krull": Title(
        score="bcd(0x9E, 0x9D, 0x9C)",
        end="ram[0x9F] == 0 and ram[0xA2] == 3 and ram[0x80] == 0x80", lives="(ram[0x9F] & 7) + 1",
        banking="F8", remembers=True,
    ),
    "kung_fu_master": Title(
        score="bcd(0x9A, 0x99, 0x98)", end="ram[0x9D] == 0xFF", lives="(ram[0x9D] & 7) + 1",
        actions=(0, 2, 3, 4, 5, 8, 9, 11, 12, 13, 14, 15, 16, 17), banking="F8", remembers=True,
    ),
    "montezuma_revenge": Title(
        score="bcd(0x95, 0x94, 0x93)", end="ram[0xBA] == 0 and ram[0xFE] == 0x60",
        lives="(ram[0xBA] & 7) + 1", banking="E0",
    ),
    "ms_pacman": Title(
        score="bcd(0xF8, 0xF9, 0xFA)", end="ram[0xFB] & 15 == 0 and ram[0xA7] == 0x53",
        lives="(ram[0xFB] & 7) + 1", actions=_STICK, banking="F8", start=_choosing(),
        shows_bars=False,
    ),
    "name_this_game": Title(
        score="bcd(0xC6, 0xC5, 0xC4)", end="lives == 0", lives="ram[0xC7] & 7",
        actions=(0, 1, 3, 4, 11, 12), start=_choosing(*(SELECT, SELECT, NOOP) * 134),
    ),
    "phoenix": Title(
        score="100 * bcd(0xC8, 0xC9) + 10 * (ram[0xC7] >> 4)", end="ram[0xCC] == 0x80",
        lives="ram[0xCB] & 7", actions=(0, 1, 3, 4, 5, 11, 12, 13), banking="F8",
    ),
    "pitfall": Title(
        score="bcd(0xD7, 0xD6, 0xD5)", end="ram[0x80] >> 4 == 0 and ram[0x9E]",
        lives="3 if ram[0x80] >> 4 == 10 else 2 if ram[0x80] >> 4 == 8 else 1",
        start=_START + (UP,),
    ),
    "pong": Title(
        score="ram[0x8E] - ram[0x8D]", end="ram[0x8D] == 21 or ram[0x8E] == 21", has_paddles=True,
        port=1, actions=(0, 1, 3, 4, 11, 12), start=_choosing(),
    ),
    "private_eye": Title(
        score="bcd(0xCA, 0xC9, 0xC8)", end="ram[0xC2] > 1", banking="F8", start=_choosing() + (UP,),
        remembers=True,
    ),
    "qbert": Title(
        score="bcd(0xDB, 0xDA, 0xD9)", end="ram[0x88] == 0xFE or memo == 2 and last_memo + 1 == 0",
        lives="last_lives - (memo == last_memo - 1)", reward=_NONE_AT_END,
        memo="ram[0x88] - 2 * (ram[0x88] & 0x80)", first_memo=2, first_lives=4, first_line=40,
        actions=(0, 1, 2, 3, 4, 5),
    ),
    "riverraid": Title(
        score="glyphs(0xD7, 0xD5, 0xD3, 0xD1, 0xCF, 0xCD)",
        end="memo == 0x58 and last_memo == 0x59",
        lives="4 if memo == 0x58 else 1 if memo == 0x59 else (memo >> 3) + 1", memo="ram[0xC0]",
    ),
    "road_runner": Title(
        score="100 * nibbles(0xC9, 0xCA, 0xCB, 0xCC)",
        end="lives == 1 and (ram[0xB9] or ram[0xBD])", lives="(ram[0xC4] & 7) + 1", banking="F6",
    ),
    "robotank": Title(
        score="12 * ram[0xB6] + ram[0xB5]", end="ram[0xA8] == 0 and ram[0xB4] == 0xFF",
        lives="(ram[0xA8] & 15) + 1", banking="FE",
    ),
    "seaquest": Title(
        score="bcd(0xBA, 0xB9, 0xB8)", end="ram[0xA3]", lives="ram[0xBB] + 1", remembers=True,
    ),
    "skiing": Title(
        score="0 - 6000 * ram[0xE8] - bcd(0xEA, 0xE9)", end="ram[0x91] == 0xFF", all_actions=_STICK,
        start=_START + (DOWN,) * 16, actions=(0, 3, 4),
    ),
    "solaris": Title(
        score="10 * bcd(0xDC, 0xDD, 0xDE)", end="ram[0xD9] == 0", lives="ram[0xD9] & 15",
        banking="F6", remembers=True,
    ),
    "space_invaders": Title(
        score="bcd(0xE8, 0xE6)", end="lives == 0 or ram[0x98] & 0x80", lives="ram[0xC9]",
        reward=_wraps_at(10_000), actions=(0, 1, 3, 4, 11, 12), start=_choosing(),
    ),
    "star_gunner": Title(
        score="100 * nibbles(0x83, 0x84, 0x85, 0x86)", end="ram[0x87] == 0",
        lives="ram[0x87] & 15 if memo else 5", memo="last_memo or ram[0x87] == 5",
    ),
    "surround": Title(
        score="bcd(0xF7) - bcd(0xF6)", end="bcd(0xF6) == 10 or bcd(0xF7) == 10", lives="1",
        actions=(0, 2, 3, 4, 5), start=_choosing(SELECT, SELECT, NOOP), port=1, remembers=True,
    ),
    "tennis": Title(
        score="ram[0xC5] - ram[0xC6]",
        end="ram[0xC7] == 7 or ram[0xC8] == 7"
        " or ram[0xC7] >= 6 and memo >= 2 or ram[0xC8] >= 6 and memo + 2 <= 0",
        reward="memo - last_memo or score - last_score", memo="ram[0xC7] - ram[0xC8]",
        start=_choosing(), remembers=True,
    ),
    "time_pilot": Title(
        score="100 * bcd(0x8D, 0x8F)", end="ram[0xA0]",
        lives="(ram[0x8B] & 7) + 1 if ram[0x80] & 15 == 2 else last_lives", first_lives=5,
        actions=(0, 1, 2, 3, 4, 5, 10, 11, 12, 13), banking="F8", remembers=True,
    ),
    "tutankham": Title(
        score="bcd(0x9C, 0x9A)", end="ram[0x9E] == 0 and ram[0x81] != 0x84", lives="ram[0x9E] & 3",
        actions=(0, 2, 3, 4, 5, 10, 11, 12), banking="E0", start=_choosing(),
    ),
    "up_n_down": Title(
        score="bcd(0x82, 0x81, 0x80)", end="lives == 1 and ram[0x94] > 0x40",
        lives="(ram[0x86] & 15) + 1", start=_START + (FIRE,), first_line=30,
        actions=(0, 1, 2, 5, 10, 13), banking="F8",
    ),
    "venture": Title(
        score="100 * bcd(0xC8, 0xC7)",
        end="ram[0xC6] == 0 and ram[0xCD] == 0xFF and ram[0xBF] & 0x80",
        lives="(ram[0xC6] & 7) + 1", remembers=True,
    ),
    "video_pinball": Title(
        score="bcd(0xB0, 0xB2, 0xB4)", end="ram[0xAF] & 1",
        lives="4 + (ram[0xA8] & 1) - (ram[0x99] & 7)", actions=(0, 1, 2, 3, 4, 5, 10, 11, 12),
        start=_choosing(),
    ),
    "wizard_of_wor": Title(
        score="100 * (memo - 8000 if memo >= 8000 else memo)",
        end="ram[0x8D] & 15 == 0 and ram[0xF4] == 0xF8",
        lives="last_lives if ram[0xD7] & 1 else ram[0x8D] & 15", memo="bcd(0x86, 0x88)",
        first_lives=3, port=1, actions=(0, 1, 2, 3, 4, 5, 10, 11, 12, 13),
    ),
    "yars_revenge": Title(
        score="bcd(0xE2, 0xE1, 0xE0)", end="lives == 0", lives="ram[0x9E] >> 4",
        start=_choosing(*(SELECT, NOOP) * 7) + (FIRE,), remembers=True,
    ),
    "zaxxon": Title(
        score="100 * bcd(0xE9, 0xE8)", end="lives == 0", lives="ram[0xEA] & 7", banking="F8",
        start=_choosing(),
    ),
}
# fmt: on
