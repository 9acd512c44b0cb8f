"""One console's agent step, or the start of its next episode, under the rules of ALE's vector
environment."""

import numpy as np

from tfa_ext.environments.atari.console import (
    beam,
    compiling,
    formulas,
    paddles,
    processor,
    records,
    video,
)
from tfa_ext.environments.atari.console.compiling import compiled, inlined, to_int
from tfa_ext.environments.atari.console.records import STATE_WORDS, Game, Machine, Television

REWARD, LIVES, IS_FIRST, IS_TERMINATED, IS_TRUNCATED, FAULT = range(6)  # the columns of `results`
NUM_RESULTS = 6
RANDOM_BITS = 32
_POOLED_FRAMES = 2


@inlined
def _draw_random(m: Machine) -> int:
    """Returns 32 bits of a 64-bit xorshift generator."""
    bits = m.random ^ m.random << 13
    bits ^= bits >> 7 & (1 << 57) - 1
    m.random = bits ^ bits << 17
    return m.random >> RANDOM_BITS & (1 << RANDOM_BITS) - 1


@compiled
def _reset(m: Machine, tv: Television, game: Game) -> None:
    """RAM outlives a reset, and the timer comes up with the next of a fixed series of counts."""
    compiling.copy(game.start, m.words, game.start_words)
    compiling.copy(game.start_pictures, tv.pictures, len(game.start_pictures))
    tv.owed[0] = tv.owed[1] = 0
    if game.script_length:
        m.timer = to_int(game.timers[m.num_starts % records.NUM_TIMERS])
    m.num_starts += 1
    m.script_at, m.held = 0, records.NOOP
    m.frames_left += game.script_length
    if not game.script_length:
        _start_counting(m, tv, game)


@compiled
def _start_counting(m: Machine, tv: Television, game: Game) -> None:
    m.score, m.lives, m.memo = 0, game.first_lives, game.first_memo
    formulas.evaluate(m, tv, game)


@compiled
def _start_step(m: Machine, tv: Television, game: Game) -> None:
    m.is_first, m.reward, m.is_truncated = m.must_start, 0, 0
    m.frames_left = game.frame_skip
    if m.is_first:
        m.frames_left = max(_draw_random(m) * game.noop_max >> RANDOM_BITS, game.presses_fire)
        m.frames = 0
        _reset(m, tv, game)


@compiled
def _start_frame(m: Machine, tv: Television, game: Game, action: int) -> None:
    if m.script_at < game.script_length:
        m.controls = to_int(game.script[m.script_at])
    else:
        if m.is_first:
            wanted = records.FIRE if game.presses_fire and not m.frames else records.NOOP
        else:
            wanted = game.actions[action]
        if _draw_random(m) >= game.stickiness:
            m.held = wanted
        m.controls = m.held
    if game.has_paddles:
        paddles.turn(m)
    beam.keep_older(m, tv)
    if not m.is_mid_frame:
        video.start_frame(m, game)


@compiled
def _end_frame(m: Machine, tv: Television, game: Game) -> bool:
    """Returns whether the step goes on."""
    m.frames_left -= 1
    if m.script_at < game.script_length:
        m.script_at += 1
        if m.script_at == game.script_length:
            _start_counting(m, tv, game)
        return m.frames_left > 0
    reward = formulas.evaluate(m, tv, game)
    m.frames += 1
    if m.is_first:
        if m.is_terminated:  # among the no-ops, which go on in a new game
            _reset(m, tv, game)
        return m.frames_left > 0
    m.reward += reward
    m.is_truncated = to_int(m.is_terminated == 0 and m.frames >= game.max_frames)
    return m.frames_left > 0 and m.is_terminated == 0 and m.is_truncated == 0


@compiled
def _end_step(m: Machine, results: np.ndarray) -> None:
    if m.is_first:
        m.frames = m.is_terminated = 0
    m.must_start = m.is_terminated | m.is_truncated
    results[REWARD], results[LIVES], results[IS_FIRST] = m.reward, m.lives, m.is_first
    results[IS_TERMINATED], results[IS_TRUNCATED] = m.is_terminated, m.is_truncated
    results[FAULT] = m.fault


@inlined
def advance(m: Machine, tv: Television, game: Game, action: int, results: np.ndarray) -> None:
    """Takes an action, or starts an episode if the last has ended.

    Only the last two frames are drawn. If they end early, lines of hidden frames would show below
    them, so the step is then played again with every frame drawn. So is a step with a frame that
    runs out of its budget.
    """
    compiling.copy(m.words, tv.undo, STATE_WORDS)
    for shows_all in range(game.shows_all, 2):
        _start_step(m, tv, game)
        goes_on = m.frames_left > 0
        while goes_on:
            is_whole = m.is_mid_frame == 0
            tv.is_shown = shows_all | to_int(m.frames_left <= _POOLED_FRAMES)
            _start_frame(m, tv, game, action)
            processor.run(m, tv, game)
            beam.end_picture(m, tv, is_whole)
            goes_on = _end_frame(m, tv, game)
            if goes_on and m.is_mid_frame and not shows_all:  # the next would draw over this one
                tv.owed[0], goes_on = 1, False
        is_exact = shows_all | to_int(tv.owed[0] + tv.owed[1] == 0)
        tv.owed[0] = tv.owed[1] = 0
        if is_exact:
            break
        compiling.copy(tv.undo, m.words, STATE_WORDS)
    _end_step(m, results)
