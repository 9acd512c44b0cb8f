"""Turns a game's formulas, which are Python expressions, into a program that compiled code runs.

A formula has whole numbers, `+ - * & >>`, comparisons, `and`, `or`, `x if c else y`, and these:

- `ram[a]` is the byte at the address `a`, from 0x80 to 0xFF.
- `bcd(a, ...)` is the number with two decimal digits at each address, the lowest first.
- `nibbles(a, ...)` has one digit in the low half of each byte, and 10 is a blank.
- `glyphs(a, ...)` has eight times one digit in each byte, and anything above 72 is a blank.
- `memo`, `score` and `lives` are the results of earlier formulas. `last_memo`, `last_score` and
  `last_lives` are those of the frame before.
"""

import ast
import functools
from collections.abc import Sequence

import numpy as np

from tfa_ext.environments.atari.console import records
from tfa_ext.environments.atari.console.compiling import compiled, to_int
from tfa_ext.environments.atari.console.records import RAM_BYTES, Game, Machine, Television

OUTPUTS = ("memo", "score", "lives", "end", "reward")  # in the order in which they are worked out
_MEMO, _SCORE, _LIVES, _END, _REWARD = range(len(OUTPUTS))
_LAST = ("last_memo", "last_score", "last_lives")  # the first slots of `tv.values`
_NUM_LAST = len(_LAST)
_CONSTANT, _RAM, _BCD, _ADD, _SUBTRACT, _MULTIPLY, _AND, _SHIFT, _EQUAL, _LESS, _CHOOSE = range(11)
_ARITHMETIC = {
    ast.Add: _ADD,
    ast.Sub: _SUBTRACT,
    ast.Mult: _MULTIPLY,
    ast.BitAnd: _AND,
    ast.RShift: _SHIFT,
}
_DIGITS = {
    "nibbles": "0 if ram[{0}] & 15 == 10 else ram[{0}] & 15",
    "glyphs": "0 if ram[{0}] > 72 else ram[{0}] >> 3",
}


class _Program:
    """Operations of up to three operands, which are the slots of earlier results."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, int, int, int], int] = {}
        self.names = {name: slot for slot, name in enumerate(_LAST)}

    def parse(self, formula: str) -> int:
        """Adds a formula, and returns the slot of its result."""
        return self._add(ast.parse(formula, mode="eval").body)

    def _emit(self, operation: int, a: int, b: int = 0, c: int = 0) -> int:
        return self.slots.setdefault((operation, a, b, c), _NUM_LAST + len(self.slots))

    def _add(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value)):
                return self._emit(_CONSTANT, value)
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Subscript(ast.Name("ram"), address):
                return self._emit(_RAM, _index(address))
            case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
                return self._emit(_ARITHMETIC[type(operator)], self._add(left), self._add(right))
            case ast.Compare(left, [operator], [right]):
                return self._compare(operator, self._add(left), self._add(right))
            case ast.BoolOp(ast.And(), parts):
                slots = map(self._add, parts)
                return functools.reduce(lambda a, b: self._emit(_CHOOSE, a, b, a), slots)
            case ast.BoolOp(ast.Or(), parts):
                slots = map(self._add, parts)
                return functools.reduce(lambda a, b: self._emit(_CHOOSE, a, a, b), slots)
            case ast.IfExp(test, body, other):
                return self._emit(_CHOOSE, self._add(test), self._add(body), self._add(other))
            case ast.Call(ast.Name("bcd"), addresses):
                return self._number([self._emit(_BCD, _index(each)) for each in addresses], 100)
            case ast.Call(ast.Name(name), addresses) if name in _DIGITS:
                digits = [_DIGITS[name].format(ast.unparse(each)) for each in addresses]
                return self._number([self.parse(each) for each in digits], 10)
        raise ValueError(f"A game's formula cannot have `{ast.unparse(node)}`.")

    def _compare(self, operator: ast.cmpop, a: int, b: int) -> int:
        match operator:
            case ast.Eq() | ast.NotEq():
                slot = self._emit(_EQUAL, a, b)
            case ast.Lt() | ast.GtE():
                slot = self._emit(_LESS, a, b)
            case ast.Gt() | ast.LtE():
                slot = self._emit(_LESS, b, a)
            case _:
                raise ValueError(f"A game's formula cannot compare with {type(operator).__name__}.")
        is_negated = isinstance(operator, ast.NotEq | ast.GtE | ast.LtE)
        return self._emit(_EQUAL, slot, self._emit(_CONSTANT, 0)) if is_negated else slot

    def _number(self, digits: Sequence[int], base: int) -> int:
        total = digits[-1]
        for digit in reversed(digits[:-1]):
            scaled = self._emit(_MULTIPLY, total, self._emit(_CONSTANT, base))
            total = self._emit(_ADD, scaled, digit)
        return total


def _index(address: ast.expr) -> int:
    match address:
        case ast.Constant(int(value)) if RAM_BYTES <= value < 2 * RAM_BYTES:
            return value - RAM_BYTES
    raise ValueError(f"RAM is at 0x80 to 0xFF, not at `{ast.unparse(address)}`.")


def install(formulas: Sequence[str], game: Game) -> None:
    """Puts into `game` a formula for each of `OUTPUTS`."""
    program = _Program()
    for index, (name, formula) in enumerate(zip(OUTPUTS, formulas, strict=True)):
        game.outputs[index] = program.names[name] = program.parse(formula)
    game.num_formulas = len(program.slots)
    if _NUM_LAST + len(program.slots) > records.LONGEST_FORMULAS:
        raise ValueError(f"The formulas {formulas} are too long. Raise LONGEST_FORMULAS.")
    game.formulas[: len(program.slots)] = list(program.slots)


@compiled
def evaluate(m: Machine, tv: Television, game: Game) -> int:
    """Updates the score, the lives and the end from RAM, and returns the frame's reward."""
    values = tv.values
    values[_MEMO], values[_SCORE], values[_LIVES] = m.memo, m.score, m.lives
    for index in range(game.num_formulas):
        operation, value = game.formulas[index, 0], game.formulas[index, 1]
        if operation > _BCD:
            a, b = values[np.uint64(value)], values[np.uint64(game.formulas[index, 2])]
            if operation == _ADD:
                value = a + b
            elif operation == _SUBTRACT:
                value = a - b
            elif operation == _MULTIPLY:
                value = a * b
            elif operation == _AND:
                value = a & b
            elif operation == _SHIFT:
                value = a >> b
            elif operation == _EQUAL:
                value = to_int(a == b)
            elif operation == _LESS:
                value = to_int(a < b)
            else:
                value = b if a else values[np.uint64(game.formulas[index, 3])]
        elif operation != _CONSTANT:
            byte = to_int(m.ram[value & RAM_BYTES - 1])
            value = byte if operation == _RAM else (byte >> 4) * 10 + (byte & 15)
        values[_NUM_LAST + index] = value
    m.memo, m.score = values[game.outputs[_MEMO]], values[game.outputs[_SCORE]]
    m.is_terminated = to_int(values[game.outputs[_END]] != 0)
    m.lives = 0 if m.is_terminated else values[game.outputs[_LIVES]]
    return values[game.outputs[_REWARD]]
