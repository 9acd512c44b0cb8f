"""Random cartridges that exercise the processor, the timer or the video chip.

Each stirs a pool of bytes in every frame, so the same instructions meet new values, and folds all
that it computes into RAM, where a comparison finds it.
"""

import numpy as np

from tfa_ext.environments.atari.console import opcodes as op
from tfa_ext.environments.atari.console import video

ORIGIN, SIZE = 0xF000, 4096
POOL, POOL_SIZE, SUMS = 0xC0, 32, 0xE0
SWCHA, INTIM, TIMINT, TIM1T = 0x280, 0x284, 0x285, 0x294
_HANDLER = ORIGIN + SIZE - 16  # RTI, and then RTS
_OPCODES = {
    (entry & 255, entry >> op.MODE_AT & 15): opcode
    for opcode, entry in reversed(op.KNOWN.items())
    if entry >> op.CHANGE_AT & 15 == op.KEEP
}
_ASL_A, _INC = 0x0A, 0xE6


def code(operation, mode=op.IMPLIED, operand=0):
    return encode(_OPCODES[operation, mode], operand)


def encode(opcode, operand):
    length = op.KNOWN[opcode] >> op.LENGTH_AT & 15
    return [opcode, int(operand) & 255, int(operand) >> 8 & 255][:length]


def store(value, address):
    return code(op.LDA, op.IMMEDIATE, value) + code(op.STA, op.ZERO_PAGE, address)


def fold(index):
    return code(op.EOR, op.ZERO_PAGE, SUMS + index) + code(op.STA, op.ZERO_PAGE, SUMS + index)


def loop(body, branch):
    return body + code(branch, op.IMMEDIATE, -len(body) - 2)


def _frame_start():
    sync = store(2, video.VSYNC) + code(op.STA, op.ZERO_PAGE, video.WSYNC) * 3
    stir = code(op.LDA, op.ZERO_PAGE_X, POOL) + [_ASL_A] * 2 + code(op.ADC, op.ZERO_PAGE_X, POOL)
    stir += code(op.ADC, op.ZERO_PAGE_X, POOL + 1) + code(op.ADC, op.IMMEDIATE, 59)
    stir += code(op.STA, op.ZERO_PAGE_X, POOL) + code(op.DEX)
    start = code(op.CLD) + code(op.LDX, op.IMMEDIATE, POOL_SIZE - 1)
    return sync + store(0, video.VSYNC) + start + loop(stir, op.BPL)


def cartridge(rng, add_case, room=3900, lead=()):
    """Fills a frame with what `add_case(address)` returns, and the rest of the ROM with noise."""
    program = _frame_start() + list(lead)
    while len(program) < room:
        program += add_case(ORIGIN + len(program))
    rom = bytearray(rng.bytes(SIZE))
    program += code(op.JMP, op.ABSOLUTE, ORIGIN)
    rom[: len(program)] = program
    rom[_HANDLER - ORIGIN : _HANDLER - ORIGIN + 2] = code(op.RTI) + code(op.RTS)
    rom[-4:] = np.array([ORIGIN, _HANDLER], "<u2").tobytes()
    return bytes(rom)


def _from_pool(rng, operation=op.LDA):
    return code(operation, op.ZERO_PAGE, POOL + rng.integers(POOL_SIZE))


def _instruction(rng, opcode, address):
    """One instruction, with what it needs to come back."""
    operation, mode = op.KNOWN[opcode] & 255, op.KNOWN[opcode] >> op.MODE_AT & 15
    if op.BPL <= operation <= op.BEQ:
        return encode(opcode, 1) + code(op.INY)
    if operation == op.JMP_INDIRECT:
        return encode(opcode, address + 3) + encode(0x4C, address + 5)[1:]
    if operation == op.JMP:
        return encode(opcode, address + 3)
    if operation in (op.JSR, op.RTS):
        return code(op.JSR, op.ABSOLUTE, _HANDLER + 1)
    if operation in (op.BRK, op.RTI):
        return code(op.BRK) + code(op.NOP)
    if mode in (op.ABSOLUTE, op.ABSOLUTE_X, op.ABSOLUTE_Y):
        return encode(opcode, rng.integers(256) + rng.choice([0, 0x100, 0x200, 0xF300]))
    return encode(opcode, rng.integers(256))


def for_processor(rng, opcodes):
    """Runs `opcodes` in turn from random registers, and sums the registers and the time after."""
    remaining = iter(list(opcodes) * SIZE)

    def add_case(address):
        case = code(op.LDX, op.IMMEDIATE, 0xFD) + code(op.TXS) + _from_pool(rng) + code(op.PHA)
        case += _from_pool(rng) + _from_pool(rng, op.LDX) + _from_pool(rng, op.LDY) + code(op.PLP)
        case += _instruction(rng, next(remaining), address + len(case))
        case += code(op.PHP) + fold(0) + code(op.PLA) + fold(1) + code(op.TXA) + fold(2)
        return case + code(op.TYA) + fold(3) + code(op.LDA, op.ABSOLUTE, INTIM) + fold(4)

    return cartridge(rng, add_case, lead=code(op.STA, op.ABSOLUTE, TIM1T))


def for_timer(rng):
    """Sets the timer, waits for it in each of the ways that are skipped, and reads it."""
    waits = [(INTIM, op.BNE), (INTIM, op.BPL), (INTIM, op.BMI), (TIMINT, op.BPL)]

    def add_case(address):
        interval = rng.integers(1, 3)
        case = _from_pool(rng) + code(op.AND, op.IMMEDIATE, 255 if interval == 1 else 31)
        case += code(op.ORA, op.IMMEDIATE, 2) + code(op.STA, op.ABSOLUTE, TIM1T + interval)
        register, branch = waits[rng.integers(len(waits))]
        case += loop(code(op.LDA, op.ABSOLUTE, register), branch) + fold(0)
        for index in range(1, 4):
            case += code(op.NOP) * rng.integers(9)
            case += code(op.LDA, op.ABSOLUTE, INTIM + rng.integers(2)) + fold(index)
        return case

    return cartridge(rng, add_case, room=520)


def with_uneven_frames(rng):
    """Frames end on any line. Some spend the processor's whole budget, and go on in the next."""
    line = code(op.STA, op.ZERO_PAGE, video.WSYNC) + code(op.ADC, op.ZERO_PAGE, POOL + 2)
    line += code(op.STA, op.ZERO_PAGE, video.COLUBK) + code(op.DEX)
    idle = code(op.LDY, op.IMMEDIATE, 60) + loop(loop(code(op.DEX), op.BNE) + code(op.DEY), op.BNE)
    case = (
        code(op.LDX, op.ZERO_PAGE, POOL) + loop(line, op.BNE) + code(op.LDA, op.ZERO_PAGE, POOL + 1)
    )
    case += code(op.CMP, op.IMMEDIATE, 20) + code(op.BCS, op.IMMEDIATE, len(idle)) + idle
    early = store(2, video.VSYNC) + code(op.NOP) * 55 + store(0, video.VSYNC)  # in mid-line
    case += code(op.CMP, op.IMMEDIATE, 200) + code(op.BCC, op.IMMEDIATE, len(early)) + early
    return cartridge(rng, lambda address: case, room=len(_frame_start()) + 1)


def recording_the_stick(rng):
    """Counts its frames at `SUMS`, and keeps the joystick's lines in the byte after."""
    case = (
        encode(_INC, SUMS) + code(op.LDA, op.ABSOLUTE, SWCHA) + code(op.STA, op.ZERO_PAGE, SUMS + 1)
    )
    return cartridge(rng, lambda address: case, room=len(_frame_start()) + 1)


def moving_on_white(origin):
    """A short program that shows the bars of HMOVE, which a game's black edge may hide."""
    line = code(op.STA, op.ZERO_PAGE, video.WSYNC) + code(op.STA, op.ZERO_PAGE, video.HMOVE)
    start = store(0, video.VBLANK) + store(14, video.COLUBK) + loop(line + code(op.DEX), op.BNE)
    return start + code(op.JMP, op.ABSOLUTE, origin)


def for_video(rng):
    """Writes to the video chip at random times, and sums the collisions."""
    registers = [*range(video.WSYNC, video.RESBL + 1), *range(video.GRP0, video.CXCLR + 1)]
    weights = rng.random(len(registers)) ** 2  # each program has its own favourites

    def add_case(address):
        kind = rng.random()
        if kind < 0.1:
            index = rng.integers(8)
            return code(op.LDA, op.ZERO_PAGE, index) + [_ASL_A] * rng.integers(2) + fold(index)
        if kind < 0.11:
            return store(2, video.VBLANK) + code(op.NOP) * rng.integers(20) + store(0, video.VBLANK)
        if kind < 0.2:
            return code(op.NOP) * rng.integers(4 if kind > 0.12 else 40)
        register = rng.choice(registers, p=weights / weights.sum())
        return _from_pool(rng) * (kind < 0.8) + code(op.STA, op.ZERO_PAGE, register)

    wait = code(op.STA, op.ZERO_PAGE, video.WSYNC) + code(op.DEX)
    return cartridge(rng, add_case, lead=code(op.LDX, op.IMMEDIATE, 18) + loop(wait, op.BNE))
