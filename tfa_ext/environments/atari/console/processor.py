"""The 6507 processor.

As in ALE, all of an instruction's reads and writes happen at its last cycle. The program counter
and the cycle are passed around, so that they stay in the host's registers.
"""

from tfa_ext.environments.atari.console import bus, cartridges, compiling, timer
from tfa_ext.environments.atari.console import opcodes as op
from tfa_ext.environments.atari.console.compiling import compiled, inlined, rare, to_int
from tfa_ext.environments.atari.console.records import Game, Machine, Television

FRAME_BUDGET = 25_000  # instructions after which ALE returns a frame that has not ended
RESET_VECTOR, _BREAK_VECTOR = 0xFFFC, 0xFFFE
FAULT = 0x100  # `m.fault` is this plus an opcode that cannot be run
_STACK_PAGE = 0x100
_CARRY, _ZERO, _INTERRUPT, _DECIMAL, _ALWAYS_SET, _OVERFLOW, _NEGATIVE = 1, 2, 4, 8, 0x30, 64, 128
_NEGATIVE_RESULT = 0x180


@inlined
def _from_decimal(byte: int) -> int:
    return (byte >> 4) * 10 + (byte & 15)


@rare
def _add_decimal(m: Machine, value: int, subtracts: bool) -> None:
    """ALE's results for bytes that are not decimal differ from the chip's, and these are ALE's."""
    if subtracts:
        total = _from_decimal(m.a) - _from_decimal(value) - 1 + m.carry
        m.carry = to_int(m.a >= value + 1 - m.carry)
        total += 100 if total < 0 else 0
    else:
        total = _from_decimal(m.a) + _from_decimal(value) + m.carry
        m.carry = to_int(total > 99)
        total &= 255
    total = _from_decimal(total & 255) if total < 0 else total % 100 // 10 << 4 | total % 10
    m.overflow = (m.a ^ total) & (value ^ total) & 128
    m.a = m.result = total


@inlined
def _add(m: Machine, value: int, subtracts: bool) -> None:
    if m.modes & _DECIMAL:
        _add_decimal(m, value, subtracts)
    else:
        value ^= 255 if subtracts else 0
        total = m.a + value + m.carry
        m.carry = total >> 8
        m.overflow = (m.a ^ total) & (value ^ total) & 128
        m.a = m.result = total & 255


@inlined
def _compare(m: Machine, register: int, value: int) -> None:
    m.carry = to_int(register >= value)
    m.result = register - value & 255


@inlined
def _change(m: Machine, change: int, value: int) -> int:
    """Returns `value` shifted, rotated or counted."""
    if change <= op.ROL:
        changed = value << 1 | (m.carry if change == op.ROL else 0)
        m.carry = value >> 7
    elif change <= op.ROR:
        changed = value >> 1 | (m.carry << 7 if change == op.ROR else 0)
        m.carry = value & 1
    else:
        changed = value + (1 if change == op.INC else -1)
    m.result = changed & 255
    return changed & 255


@inlined
def _use(m: Machine, operation: int, value: int) -> None:
    """Does an operation that reads its operand."""
    if operation == op.LDA:
        m.a = m.result = value
    elif operation == op.LDX:
        m.x = m.result = value
    elif operation == op.LDY:
        m.y = m.result = value
    elif operation == op.LAX:
        m.a = m.x = m.result = value
    elif operation == op.ORA:
        m.a = m.result = m.a | value
    elif operation == op.AND:
        m.a = m.result = m.a & value
    elif operation == op.EOR:
        m.a = m.result = m.a ^ value
    elif op.ADC <= operation <= op.SBC:
        _add(m, value, operation == op.SBC)
    elif op.CMP <= operation <= op.CPY:
        _compare(m, m.a if operation == op.CMP else m.x if operation == op.CPX else m.y, value)
    elif operation == op.BIT:
        m.overflow = value & _OVERFLOW
        m.result = to_int(m.a & value != 0) | (value & _NEGATIVE) << 1
    elif operation == op.ANC:
        m.a = m.result = m.a & value
        m.carry = m.a >> 7
    elif operation == op.ASR:
        m.a = _change(m, op.LSR, m.a & value)
    elif operation == op.SBX:
        _compare(m, m.a & m.x, value)
        m.x = m.result


@inlined
def _stored(m: Machine, operation: int) -> int:
    if operation == op.STA:
        return m.a
    if operation == op.STX:
        return m.x
    return m.y if operation == op.STY else m.a & m.x


@inlined
def _set_register(m: Machine, operation: int) -> None:
    """Does an operation that touches only registers and flags."""
    if operation == op.TAX:
        m.x = m.result = m.a
    elif operation == op.TAY:
        m.y = m.result = m.a
    elif operation == op.TXA:
        m.a = m.result = m.x
    elif operation == op.TYA:
        m.a = m.result = m.y
    elif operation == op.TSX:
        m.x = m.result = m.stack
    elif operation == op.TXS:
        m.stack = m.x
    elif operation == op.INX:
        m.x = m.result = m.x + 1 & 255
    elif operation == op.INY:
        m.y = m.result = m.y + 1 & 255
    elif operation == op.DEX:
        m.x = m.result = m.x - 1 & 255
    elif operation == op.DEY:
        m.y = m.result = m.y - 1 & 255
    elif operation <= op.SEC:
        m.carry = operation - op.CLC
    elif operation == op.CLV:
        m.overflow = 0
    elif operation <= op.SED:
        m.modes = m.modes & _INTERRUPT | _DECIMAL * (operation - op.CLD)
    else:
        m.modes = m.modes & _DECIMAL | _INTERRUPT * (operation - op.CLI)


@inlined
def _is_taken(m: Machine, branch: int) -> bool:
    """Branches come in pairs, of which the second is taken if the flag is set."""
    if branch <= op.BMI:
        is_set = m.result & _NEGATIVE_RESULT != 0
    elif branch <= op.BVS:
        is_set = m.overflow != 0
    elif branch <= op.BCS:
        is_set = m.carry != 0
    else:
        is_set = m.result & 255 == 0
    return is_set == (branch - op.BPL & 1 == 1)


@inlined
def _status(m: Machine) -> int:
    negative = _NEGATIVE if m.result & _NEGATIVE_RESULT else 0
    overflow = _OVERFLOW if m.overflow else 0
    return negative | overflow | _ALWAYS_SET | m.modes | (0 if m.result & 255 else _ZERO) | m.carry


@inlined
def _set_status(m: Machine, status: int) -> None:
    m.result = (status & _NEGATIVE) << 1 | ~status & _ZERO
    m.overflow = status & _OVERFLOW
    m.modes = status & (_DECIMAL | _INTERRUPT)
    m.carry = status & _CARRY


@inlined
def _push(m: Machine, tv: Television, game: Game, value: int, cycle: int) -> int:
    address = _STACK_PAGE | m.stack & 255
    m.stack = m.stack - 1 & 255
    return bus.write(m, tv, game, address, value & 255, cycle)


@inlined
def _pull(m: Machine, tv: Television, game: Game, cycle: int, last: int) -> int:
    m.stack = m.stack + 1 & 255
    return bus.read(m, tv, game, _STACK_PAGE | m.stack, cycle, last)


@rare
def _read_vector(m: Machine, tv: Television, game: Game, address: int, cycle: int) -> int:
    """The second byte comes from the same page as the first."""
    low = bus.read(m, tv, game, address, cycle, address >> 8)
    return low | bus.read(m, tv, game, address & 0xFF00 | address + 1 & 255, cycle, low) << 8


@inlined
def _call(
    m: Machine, tv: Television, game: Game, operation: int, target: int, pc: int, cycle: int
) -> tuple[int, int]:
    """Does JSR or BRK."""
    back = pc - 1 if operation == op.JSR else pc + 1
    cycle = _push(m, tv, game, back, _push(m, tv, game, back >> 8, cycle))
    if operation == op.JSR:
        return target, cycle
    cycle = _push(m, tv, game, _status(m), cycle)
    m.modes |= _INTERRUPT
    return _read_vector(m, tv, game, _BREAK_VECTOR, cycle), cycle


@inlined
def _unstack(
    m: Machine, tv: Television, game: Game, operation: int, opcode: int, pc: int, cycle: int
) -> int:
    """Does an operation that pulls, and returns the program counter."""
    value = bus.read(m, tv, game, _STACK_PAGE | m.stack & 255, cycle, opcode)  # and thrown away
    value = _pull(m, tv, game, cycle, value)
    if operation == op.PLA:
        m.a = m.result = value
        return pc
    if operation != op.RTS:
        _set_status(m, value)
        if operation == op.PLP:
            return pc
        value = _pull(m, tv, game, cycle, value)
    return (value | _pull(m, tv, game, cycle, value) << 8) + to_int(operation == op.RTS)


@inlined
def _locate(
    m: Machine, tv: Television, game: Game, mode: int, operand: int, cycle: int
) -> tuple[int, int, int]:
    """Returns the operand's address, 1 if indexing crossed a page, and the last byte on the bus."""
    low, high = operand & 255, operand >> 8 & 255
    if mode <= op.ZERO_PAGE_Y:
        index = 0 if mode == op.ZERO_PAGE else m.x if mode == op.ZERO_PAGE_X else m.y
        return low + index & 255, 0, low
    if mode >= op.INDIRECT_X:
        pointer = low + (m.x if mode == op.INDIRECT_X else 0) & 255
        low = bus.read(m, tv, game, pointer, cycle, low)
        high = bus.read(m, tv, game, pointer + 1 & 255, cycle, low)
    if mode == op.ABSOLUTE_X:
        low += m.x
    elif mode == op.ABSOLUTE_Y or mode == op.INDIRECT_Y:
        low += m.y
    return (high << 8) + low, low >> 8, high


@inlined
def _execute(
    entry: int, m: Machine, tv: Television, game: Game, word: int, pc: int, cycle: int
) -> tuple[int, int]:
    """Runs the instruction whose bytes are in `word`, and returns the next `pc` and `cycle`."""
    operation, change, mode = entry & 255, entry >> op.CHANGE_AT & 15, entry >> op.MODE_AT & 15
    pc += entry >> op.LENGTH_AT & 15
    cycle += entry >> op.CYCLES_AT
    operand = word >> 8 & 0xFFFF
    if operation < op.TAX:
        value = m.a if mode == op.IMPLIED else operand & 255
        if mode > op.IMMEDIATE:
            address, crossed, last = _locate(m, tv, game, mode, operand, cycle)
            if operation >= op.STA:
                return pc, bus.write(m, tv, game, address, _stored(m, operation), cycle)
            cycle += crossed if change == op.KEEP else 0
            value = bus.read(m, tv, game, address, cycle, last)
            if change != op.KEEP:
                value = _change(m, change, value)
                cycle = bus.write(m, tv, game, address, value, cycle)
        elif change != op.KEEP:
            value = _change(m, change, value)
        _use(m, operation, value)
    elif operation < op.BPL:
        _set_register(m, operation)
    elif operation < op.JMP:
        if _is_taken(m, operation):
            target = pc + (operand & 255 ^ 128) - 128
            return target, cycle + 1 + ((target ^ pc) >> 8 & 1)
    elif operation == op.JMP:
        pc = operand
    elif operation == op.JMP_INDIRECT:
        pc = _read_vector(m, tv, game, operand, cycle)
    elif operation == op.JSR or operation == op.BRK:
        return _call(m, tv, game, operation, operand, pc, cycle)
    elif op.PHA <= operation <= op.PHP:
        cycle = _push(m, tv, game, m.a if operation == op.PHA else _status(m), cycle)
    elif operation == op.UNKNOWN:
        m.fault, m.budget = FAULT | word & 255, 0
    else:
        pc = _unstack(m, tv, game, operation, word & 255, pc, cycle)
    return pc, cycle


_dispatch = compiling.specialised(_execute, op.INSTRUCTIONS, op.DOCUMENTED)


@rare
def _fetch_by_byte(m: Machine, tv: Television, game: Game, pc: int, cycle: int) -> int:
    word = last = bus.read(m, tv, game, pc, cycle, 0)
    for index in range(1, op.INSTRUCTIONS[word] >> op.LENGTH_AT & 15):
        last = bus.read(m, tv, game, pc + index, cycle, last)
        word |= last << 8 * index
    return word


@compiled
def run(m: Machine, tv: Television, game: Game) -> None:
    """Runs until the video chip ends the frame, or the budget is spent."""
    pc, cycle = m.pc, m.cycle
    m.budget = FRAME_BUDGET
    while m.budget:
        m.budget -= 1
        word = cartridges.fetch(m, game, pc)
        if word >= cartridges.BY_BYTE:
            if word >= cartridges.WAIT:
                cycle = timer.skip_wait(m, word // cartridges.WAIT, pc, cycle)
            else:
                word = _fetch_by_byte(m, tv, game, pc, cycle)
        pc, cycle = _dispatch(word & 255, (m, tv, game, word, pc, cycle))
    m.pc, m.cycle = pc & 0xFFFF, cycle
