"""The instruction set of the 6507, as a table with one packed entry for each opcode."""

import numpy as np

(
    IMPLIED,
    IMMEDIATE,
    ZERO_PAGE,
    ZERO_PAGE_X,
    ZERO_PAGE_Y,
    ABSOLUTE,
    ABSOLUTE_X,
    ABSOLUTE_Y,
    INDIRECT_X,
    INDIRECT_Y,
) = range(10)

# What is done to an operand before it is written back.
KEEP, ASL, ROL, LSR, ROR, DEC, INC = range(7)

# What is done with it then. The groups are told apart by their first members.
NOP, LDA, LDX, LDY, LAX, ORA, AND, EOR, ADC, SBC, CMP, CPX, CPY, BIT, ANC, ASR, SBX = range(17)
STA, STX, STY, SAX = range(17, 21)
TAX, TAY, TXA, TYA, TSX, TXS, INX, INY, DEX, DEY, CLC, SEC, CLV, CLD, SED, CLI, SEI = range(21, 38)
BPL, BMI, BVC, BVS, BCC, BCS, BNE, BEQ = range(38, 46)
JMP, JMP_INDIRECT, JSR, RTS, BRK, RTI, PHA, PHP, PLA, PLP, UNKNOWN = range(46, 57)

# The lowest bit of each field of an entry. The operation is in the low byte.
CHANGE_AT, MODE_AT, LENGTH_AT, CYCLES_AT = 8, 12, 16, 20

_LENGTHS = (1, 2, 2, 2, 2, 3, 3, 3, 2, 2)  # by mode
_READ_CYCLES = (2, 2, 3, 4, 4, 4, 4, 4, 6, 5)
_MAY_CROSS_PAGES = (ABSOLUTE_X, ABSOLUTE_Y, INDIRECT_Y)
_OWN_CYCLES = {JMP: 3, JMP_INDIRECT: 5, JSR: 6, RTS: 6, BRK: 7, RTI: 6}
_OWN_CYCLES |= {PHA: 3, PHP: 3, PLA: 4, PLP: 4}

# Most opcodes are the bits `aaabbbcc`: a row `aaa`, a mode `bbb` and a family `cc`.
_ROW_OPERATIONS = (ORA, AND, EOR, ADC, STA, LDA, CMP, SBC)
_ROW_CHANGES = {0: ASL, 1: ROL, 2: LSR, 3: ROR, 6: DEC, 7: INC}
_COLUMN_MODES = (
    *(INDIRECT_X, ZERO_PAGE, IMMEDIATE, ABSOLUTE),
    *(INDIRECT_Y, ZERO_PAGE_X, ABSOLUTE_Y, ABSOLUTE_X),
)
_IRREGULAR = {
    LDX: {0xA2: IMMEDIATE, 0xA6: ZERO_PAGE, 0xB6: ZERO_PAGE_Y, 0xAE: ABSOLUTE, 0xBE: ABSOLUTE_Y},
    LDY: {0xA0: IMMEDIATE, 0xA4: ZERO_PAGE, 0xB4: ZERO_PAGE_X, 0xAC: ABSOLUTE, 0xBC: ABSOLUTE_X},
    STX: {0x86: ZERO_PAGE, 0x96: ZERO_PAGE_Y, 0x8E: ABSOLUTE},
    STY: {0x84: ZERO_PAGE, 0x94: ZERO_PAGE_X, 0x8C: ABSOLUTE},
    CPX: {0xE0: IMMEDIATE, 0xE4: ZERO_PAGE, 0xEC: ABSOLUTE},
    CPY: {0xC0: IMMEDIATE, 0xC4: ZERO_PAGE, 0xCC: ABSOLUTE},
    BIT: {0x24: ZERO_PAGE, 0x2C: ABSOLUTE},
    JMP: {0x4C: ABSOLUTE},
    JMP_INDIRECT: {0x6C: ABSOLUTE},
    JSR: {0x20: ABSOLUTE},
    **{BPL + index: {0x10 + 0x20 * index: IMMEDIATE} for index in range(8)},
}
_WITHOUT_OPERAND = {
    0xAA: TAX,
    0xA8: TAY,
    0x8A: TXA,
    0x98: TYA,
    0xBA: TSX,
    0x9A: TXS,
    0xEA: NOP,
    0xE8: INX,
    0xC8: INY,
    0xCA: DEX,
    0x88: DEY,
    0x18: CLC,
    0x38: SEC,
    0xB8: CLV,
    0xD8: CLD,
    0xF8: SED,
    0x58: CLI,
    0x78: SEI,
    0x60: RTS,
    0x00: BRK,
    0x40: RTI,
    0x48: PHA,
    0x08: PHP,
    0x68: PLA,
    0x28: PLP,
}
_UNDOCUMENTED = {
    LAX: {0xA7: ZERO_PAGE, 0xB7: ZERO_PAGE_Y, 0xAF: ABSOLUTE, 0xBF: ABSOLUTE_Y}
    | {0xA3: INDIRECT_X, 0xB3: INDIRECT_Y},
    SAX: {0x87: ZERO_PAGE, 0x97: ZERO_PAGE_Y, 0x8F: ABSOLUTE, 0x83: INDIRECT_X},
    ANC: {0x0B: IMMEDIATE, 0x2B: IMMEDIATE},
    ASR: {0x4B: IMMEDIATE},
    SBX: {0xCB: IMMEDIATE},
    SBC: {0xEB: IMMEDIATE},
    NOP: dict.fromkeys((0x1A, 0x3A, 0x5A, 0x7A, 0xDA, 0xFA), IMPLIED)
    | dict.fromkeys((0x80, 0x82, 0x89, 0xC2, 0xE2), IMMEDIATE)
    | dict.fromkeys((0x04, 0x44, 0x64), ZERO_PAGE)
    | dict.fromkeys((0x14, 0x34, 0x54, 0x74, 0xD4, 0xF4), ZERO_PAGE_X)
    | dict.fromkeys((0x1C, 0x3C, 0x5C, 0x7C, 0xDC, 0xFC), ABSOLUTE_X)
    | {0x0C: ABSOLUTE},
}


def _entry(operation: int, mode: int = IMPLIED, change: int = KEEP) -> int:
    cycles = _READ_CYCLES[mode]
    if change != KEEP or STA <= operation <= SAX:  # a write always waits for the address's carry
        cycles += mode in _MAY_CROSS_PAGES
    if change != KEEP and mode != IMPLIED:
        cycles += 2
    cycles = _OWN_CYCLES.get(operation, cycles)
    sizes = _LENGTHS[mode] << LENGTH_AT | cycles << CYCLES_AT
    return operation | change << CHANGE_AT | mode << MODE_AT | sizes


def _listed(listing: dict[int, dict[int, int]]) -> dict[int, int]:
    return {
        opcode: _entry(operation, mode)
        for operation, modes in listing.items()
        for opcode, mode in modes.items()
    }


def _documented() -> dict[int, int]:
    entries = _listed(_IRREGULAR) | {code: _entry(each) for code, each in _WITHOUT_OPERAND.items()}
    for row, operation in enumerate(_ROW_OPERATIONS):
        for column, mode in enumerate(_COLUMN_MODES):
            if (operation, mode) != (STA, IMMEDIATE):
                entries[row << 5 | column << 2 | 1] = _entry(operation, mode)
    for row, change in _ROW_CHANGES.items():
        for column in (1, 3, 5, 7):
            entries[row << 5 | column << 2 | 2] = _entry(NOP, _COLUMN_MODES[column], change)
        if change < DEC:
            entries[row << 5 | 0x0A] = _entry(LDA, IMPLIED, change)  # of the accumulator
    return entries


def _undocumented() -> dict[int, int]:
    """Those that behave alike on every chip. The fourth family does the work of two others."""
    return _listed(_UNDOCUMENTED) | {
        row << 5 | column << 2 | 3: _entry(_ROW_OPERATIONS[row], mode, change)
        for row, change in _ROW_CHANGES.items()
        for column, mode in enumerate(_COLUMN_MODES)
        if mode != IMMEDIATE
    }


DOCUMENTED = _documented()
KNOWN = DOCUMENTED | _undocumented()
KNOWN[0xA7] += 1 << CYCLES_AT  # ALE takes a cycle more than the chip for this LAX
INSTRUCTIONS = np.array([KNOWN.get(opcode, _entry(UNKNOWN)) for opcode in range(256)], np.int64)
