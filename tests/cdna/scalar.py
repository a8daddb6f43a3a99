"""Scalar arithmetic and control flow, on Python's integers."""

import operator

from .assembly import VCC, Operand
from .opcodes import executes, one_of
from .wave import EXEC_MASK

RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_RELATIONS = RELATIONS | {"lg": operator.ne}
_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nor": lambda a, b: ~(a | b),
    "nand": lambda a, b: ~(a & b),
    "xnor": lambda a, b: ~(a ^ b),
}
# SCC tells whether the result is not zero.
_TESTED = _LOGIC | {"not": operator.invert, "abs": abs, "bcnt1_i32": int.bit_count}
# SCC tells whether the result did not fit.
_SUMS = {
    "add": lambda a, b, carry: a + b,
    "sub": lambda a, b, carry: a - b,
    "addc": lambda a, b, carry: a + b + carry,
    "subb": lambda a, b, carry: a - b - carry,
}
# SCC stays.
_PLAIN = {
    "mov": lambda a: a,
    "movk": lambda a: _as("i16", a),
    "mul": operator.mul,
    "mul_hi": lambda a, b: a * b >> 32,
    "brev": lambda a: int(f"{a:032b}"[::-1], 2),
    "ff1_i32": lambda a: (a & -a).bit_length() - 1,
    "bfm": lambda width, offset: (1 << width % 32) - 1 << offset % 32,
}
_TYPE = "_([biu](?:32|64))"


def _as(kind, value):
    """The value that a type such as "i32" makes of the low bits."""
    size = 1 << int(kind[1:])
    return (value + size // 2) % size - size // 2 if kind[0] == "i" else value % size


def _values(wave, operands, kind):
    return [_as(kind, wave.scalar(operand)) for operand in operands]


def _set_tested(wave, op, kind, result):
    wave.set_scalar(op.operands[0], result)
    wave.scc = _as(kind, result) != 0


@executes("s_" + one_of(_PLAIN) + _TYPE)
def plain(wave, op, name, kind):
    wave.set_scalar(op.operands[0], _PLAIN[name](*_values(wave, op.operands[1:], kind)))


@executes("s_" + one_of(_TESTED) + _TYPE)
def tested(wave, op, name, kind):
    _set_tested(wave, op, kind, _TESTED[name](*_values(wave, op.operands[1:], kind)))


@executes("s_(lshl|lshr|ashr)" + _TYPE)
def shift(wave, op, name, kind):
    value, count = _values(wave, op.operands[1:], kind)
    count %= int(kind[1:])
    _set_tested(wave, op, kind, value << count if name == "lshl" else value >> count)


@executes("s_bfe" + _TYPE)
def bit_field(wave, op, kind):
    value, field = _values(wave, op.operands[1:], kind)
    offset, width = field % int(kind[1:]), field >> 16 & 127
    _set_tested(wave, op, kind, width and _as(f"{kind[0]}{width}", value >> offset))


@executes("s_bitcmp([01])_b32")
def bit_is(wave, op, wanted):
    value, bit = _values(wave, op.operands, "b32")
    wave.scc = value >> bit % 32 & 1 == int(wanted)


@executes("s_bitset([01])_b32")
def set_bit(wave, op, new):
    value, bit = _values(wave, op.operands, "b32")
    wave.set_scalar(op.operands[0], value & ~(1 << bit % 32) | int(new) << bit % 32)


@executes("s_" + one_of(_SUMS) + _TYPE)
def add(wave, op, name, kind):
    result = _SUMS[name](*_values(wave, op.operands[1:], kind), wave.scc)
    wave.set_scalar(op.operands[0], result)
    wave.scc = result != _as(kind, result)


@executes("s_lshl([1-4])_add_u32")
def shift_and_add(wave, op, count):
    a, b = _values(wave, op.operands[1:], "u32")
    result = (a << int(count)) + b
    wave.set_scalar(op.operands[0], result)
    wave.scc = result != _as("u32", result)


@executes("s_(add|mul)k_i32")
def with_constant(wave, op, name):
    value, constant = _values(wave, op.operands, "i32")
    result = getattr(operator, name)(value, _as("i16", constant))
    wave.set_scalar(op.operands[0], result)
    if name == "add":
        wave.scc = result != _as("i32", result)


@executes("s_(min|max|cselect)" + _TYPE)
def choose(wave, op, name, kind):
    a, b = _values(wave, op.operands[1:], kind)
    wave.scc = {"min": a < b, "max": a > b, "cselect": wave.scc}[name]
    wave.set_scalar(op.operands[0], a if wave.scc else b)


@executes("s_cmp(k?)_" + one_of(_RELATIONS) + _TYPE)
def compare(wave, op, short, relation, kind):
    a, b = _values(wave, op.operands, kind)
    wave.scc = _RELATIONS[relation](a, _as(kind[0] + "16", b) if short else b)


@executes("s_" + one_of(_LOGIC) + "_saveexec_b64")
def save_exec(wave, op, name):
    source, before = _values(wave, (op.operands[1], EXEC_MASK), "b64")
    wave.set_scalar(op.operands[0], before)
    wave.set_scalar(EXEC_MASK, _LOGIC[name](source, before))
    wave.scc = bool(wave.active.any())


@executes("s_branch")
def branch(wave, op):
    wave.pc = wave.labels[op.operands[0].value]


@executes("s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def branch_if(wave, op, source, wanted):
    pair = EXEC_MASK if source == "exec" else Operand("s", VCC, 2)
    value = wave.scc if source == "scc" else wave.scalar(pair)
    if bool(value) == (wanted in ("1", "nz")):
        branch(wave, op)


@executes("s_(barrier|endpgm)")
def stop(wave, op, name):
    wave.waiting, wave.ended = True, name == "endpgm"
