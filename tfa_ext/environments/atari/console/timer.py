"""The interval timer, and a short cut through the loops that only wait for it."""

from typing import NamedTuple

import numpy as np

from tfa_ext.environments.atari.console.compiling import inlined, rare
from tfa_ext.environments.atari.console.records import Machine

RESET_SHIFT = 6
_SHIFTS = np.array([0, 3, 6, 10])  # it counts once in 1, 8, 64 or 1,024 cycles
_EXPIRED = 0x80


class Wait(NamedTuple):
    """A read of the timer and a branch back to it, which is taken for a range of counts."""

    pattern: bytes
    lowest: int
    highest: int


WAITS = (
    Wait(rb"[\xAC-\xAE]\x84\x02\xD0\xFB", 1, 255),  # load INTIM; BNE
    Wait(rb"[\xAC-\xAE]\x84\x02\x10\xFB", 0, 127),  # load INTIM; BPL
    Wait(rb"[\xAC-\xAE]\x84\x02\x30\xFB", 128, 255),  # load INTIM; BMI
    Wait(rb"[\xAC-\xAE\x2C]\x85\x02\x10\xFB", 0, 255),  # load or test TIMINT; BPL
)
_RANGES = np.array([(each.lowest, each.highest) for each in WAITS])
_LOOP_BYTES, _LOOP_INSTRUCTIONS, _LOOP_CYCLES, _READ_CYCLES = 5, 2, 7, 4


@inlined
def _elapsed(m: Machine, cycle: int) -> int:
    return cycle - 1 - m.timer_start


@inlined
def write(m: Machine, address: int, value: int, cycle: int) -> None:
    m.timer, m.timer_shift, m.timer_start, m.timer_lag = value, _SHIFTS[address & 3], cycle, 0


@inlined
def read(m: Machine, address: int, cycle: int) -> int:
    """Returns INTIM, or TIMINT at an odd address."""
    elapsed = _elapsed(m, cycle)
    count = m.timer - (elapsed >> m.timer_shift) - 1
    if address & 1:
        return 0 if count >= 0 or m.timer_lag else _EXPIRED
    if count >= 0:
        return count
    # Once it has expired it counts every cycle, until it is read.
    lag = elapsed + 1 - (m.timer << m.timer_shift)
    if lag >= 2 and not m.timer_lag:
        m.timer_lag = lag
    return (count + 1 - m.timer_lag if m.timer_lag else -lag) & 255


@rare
def skip_wait(m: Machine, kind: int, pc: int, cycle: int) -> int:
    """Returns the cycle at which the loop at `pc` starts the last turn that is sure to repeat."""
    lowest, highest = _RANGES[kind - 1, 0], _RANGES[kind - 1, 1]
    elapsed = _elapsed(m, cycle + _READ_CYCLES)
    if not lowest <= m.timer - (elapsed >> m.timer_shift) - 1 <= highest:
        return cycle
    period = _LOOP_CYCLES + ((pc + _LOOP_BYTES ^ pc) >> 8 & 1)
    turns = ((m.timer - lowest << m.timer_shift) - 1 - elapsed) // period
    turns = min(turns, m.budget // _LOOP_INSTRUCTIONS)
    m.budget -= turns * _LOOP_INSTRUCTIONS
    return cycle + turns * period
