"""Generated cartridges, on the console and on ALE."""

import against_ale
import ale_py
import numpy as np
import programs
import pytest

from tfa_ext import errors
from tfa_ext.environments.atari.console import boot, games, opcodes, palette, video
from tfa_ext.environments.atari.console.batch import Batch

HOST = "enduro"  # ALE plays an unknown ROM by the rules of the game that its file is named after
UP = 2


@pytest.fixture
def insert(tmp_path, monkeypatch):
    def insert(rom):
        monkeypatch.setattr(boot, "read_rom", lambda game: rom)
        monkeypatch.setitem(games.TITLES, HOST, games.TITLES[HOST]._replace(remembers=True))
        path = tmp_path / f"{HOST}.bin"
        path.write_bytes(rom)
        return path

    return insert


def assert_equal(path, frames=40):
    """Loading and starting add 200 frames, whose sums are in the first RAM that is compared."""
    duel = against_ale.Duel(HOST, rom=path)
    assert duel.play(against_ale.random_actions(HOST, seed=0), frames).difference is None
    return duel


@pytest.mark.parametrize("part", range(6))
def test_every_opcode_equals_ale(insert, part):
    chosen = sorted(opcodes.KNOWN)[part::6]
    assert_equal(insert(programs.for_processor(np.random.default_rng(part), chosen)))


@pytest.mark.parametrize("seed", range(2))
def test_the_timer_equals_ale(insert, seed):
    assert_equal(insert(programs.for_timer(np.random.default_rng(seed))))


@pytest.mark.parametrize("seed", range(8))
def test_the_video_chip_equals_ale(insert, seed):
    duel = assert_equal(insert(programs.for_video(np.random.default_rng(seed))))
    assert len(np.unique(duel.ale.getScreen())) > 4


def test_short_and_unfinished_frames_leave_the_same_old_lines(insert):
    assert_equal(insert(programs.with_uneven_frames(np.random.default_rng(0))), frames=400)


def test_every_colour_equals_ale(insert):
    line = programs.code(opcodes.STA, opcodes.ZERO_PAGE, video.WSYNC)
    line += programs.code(opcodes.STX, opcodes.ZERO_PAGE, video.COLUBK)
    case = programs.code(opcodes.LDX, opcodes.IMMEDIATE, 0) + line * 30
    case += programs.loop(line + programs.code(opcodes.INX) * 2, opcodes.BNE) + line * 2
    duel = assert_equal(insert(programs.cartridge(np.random.default_rng(0), lambda _: case, 100)))
    colours = duel.ale.getScreen()
    assert len(np.unique(colours)) == 128
    np.testing.assert_array_equal(duel.fine.screen(0), duel.ale.getScreenRGB())
    np.testing.assert_array_equal(palette.GREY[colours], duel.ale.getScreenGrayscale())


@pytest.mark.parametrize("probability", [0.25, 0.6])
def test_sticky_actions_repeat_at_the_rate_of_ale(insert, probability):
    """Each frame asks for the other action than the last took, so each repeat shows."""
    path, count = insert(programs.recording_the_stick(np.random.default_rng(0))), 4000
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", probability)
    ale.setInt("random_seed", 0)
    ale.loadROM(path)
    rules = {"sticky_action_probability": probability, "frame_skip": 1, "size": (1, 1)}
    batch = Batch(against_ale.exact(HOST, **rules), [0])
    batch.reset()

    def rate(act, ram):
        seen = [True]
        for _ in range(count):
            act(UP if seen[-1] else 0)
            seen.append(ram()[programs.SUMS + 1 & 127] == 255)
        return np.mean(np.diff(seen) == 0)

    ours = rate(lambda action: batch.step(np.array([action])), lambda: batch.ram()[0])
    theirs = rate(ale.act, ale.getRAM)
    assert [ours, theirs] == pytest.approx([probability] * 2, abs=0.025)  # 3 standard errors


def test_no_ops_are_uniform_below_the_limit(insert):
    insert(programs.recording_the_stick(np.random.default_rng(0)))
    batch, none = (Batch(against_ale.exact(HOST, noop_max=n), range(200)) for n in (5, 0))
    batch.reset(), none.reset()
    counts = np.bincount((batch.ram() - none.ram())[:, programs.SUMS & 127])
    assert len(counts) == 5 and counts.min() > 22


def test_an_opcode_that_cannot_run_is_named(insert):
    insert(programs.cartridge(np.random.default_rng(0), lambda _: [0x02], room=100))
    with pytest.raises(
        errors.TrainingError, match="row 0, enduro reached the opcode 0x02.*Use ALE"
    ):
        Batch(against_ale.exact(HOST), [0]).reset()
