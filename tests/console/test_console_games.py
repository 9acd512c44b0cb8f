"""A short stretch of every game on the console and on ALE. The benchmark plays long ones."""

import re

import against_ale
import numpy as np
import programs
import pytest

from tfa_ext.environments.atari.console import formulas, games, records
from tfa_ext.environments.atari.console.batch import Batch
from tfa_ext.environments.atari.console.settings import Settings


def addresses(*texts):
    groups = re.findall(r"(?:ram\[|\w\()(0x[0-9A-Fx, ]+)", " ".join(texts))
    return sorted({int(each, 16) for group in groups for each in group.split(",")})


def rare_values(title, rng):
    """Yields bytes for RAM that random play is slow to reach: high scores, deaths and endings."""
    rules = " ".join([title.end, title.lives, title.memo])
    compared = [int(each, 0) for each in re.findall(r"[=>] (0x[0-9A-F]+|\d\d?\b)", rules)]
    digits = np.arange(10) * (8 if "glyphs" in title.score else 0x11 if "bcd" in title.score else 1)
    for _ in range(5):
        yield {address: rng.choice(digits) for address in addresses(title.score)}
        yield {address: rng.choice([*compared, 0, 1]) for address in addresses(rules)}


@pytest.mark.parametrize("game", games.TITLES)
def test_a_game_equals_ale(game):
    duel = against_ale.Duel(game, max_episode_frames=102)
    assert Settings(game).actions == tuple(each.value for each in duel.ale.getMinimalActionSet())
    assert duel.fine.settings.actions == tuple(each.value for each in duel.ale.getLegalActionSet())
    actions = against_ale.random_actions(game, seed=0)
    outcome = duel.play(actions, max_frames=120)
    assert (outcome.difference, outcome.truncations) == (None, 1)
    for values in rare_values(games.TITLES[game], np.random.default_rng(0)):
        for address, value in values.items():
            duel.poke(address, int(value))
        assert duel.play([next(actions)]).difference is None, values
    duel.end_episode()
    duel.play([0])
    duel.run_from_ram(programs.moving_on_white(against_ale.RAM))
    assert duel.play([0]).difference is None


@pytest.mark.parametrize(
    "game", [name for name, each in games.TITLES.items() if not each.remembers]
)
def test_a_start_that_is_copied_does_not_depend_on_what_came_before(game, monkeypatch):
    copied = Batch(against_ale.exact(game), [0])
    monkeypatch.setitem(games.TITLES, game, games.TITLES[game]._replace(remembers=True))
    played, rng = Batch(against_ale.exact(game), range(6)), np.random.default_rng(0)
    states = played.save()
    states.view(records.MACHINE)["ram"][1:, 0] = rng.integers(256, size=(5, 128))
    states.view(records.MACHINE)["num_starts"][:, 0] = rng.integers(1000, size=6)  # and the timer
    played.load(slice(None), states)
    assert (played.reset().frames == copied.reset().frames).all()
    console = slice(records.HARDWARE_WORDS + records.RAM_WORDS)
    assert (played.save()[:, console] == copied.save()[:, console]).all()


@pytest.mark.parametrize("formula", ["ram[0x10]", "bcd(score)", "lives", "1 / 2", "1 is 2"])
def test_a_faulty_formula_is_refused(formula):
    with pytest.raises(ValueError, match="formula cannot|RAM is at"):
        formulas.install(["0", formula, "0", "0", "0"], records.zeros(1, records.GAME)[0])
