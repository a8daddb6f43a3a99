"""Vector instructions that work on each lane alone: their sources, modifiers and results."""

import numpy as np

from .arithmetic import OPERATIONS, fma
from .lanes import DPP, shuffled
from .opcodes import executes, one_of
from .scalar import RELATIONS

_TYPES = {
    f"{letter}{bits}": np.dtype(f"{code}{size}")
    for letter, code in zip("buif", "uuif", strict=True)
    for bits, size in ((16, 2), (24, 4), (32, 4), (64, 8))
}
# The offset and the width of the parts of a register that SDWA selects.
_PARTS = {f"BYTE_{i}": (8 * i, 8) for i in range(4)}
_PARTS |= {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}
_SDWA = "src0_sel src1_sel dst_sel dst_unused"
_RELATIONS = RELATIONS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _typed(bits, operand, dtype):
    if dtype.itemsize == 2:
        bits = bits.astype(np.uint16)
    sign = 1 << 8 * dtype.itemsize - 1
    if operand.absolute:
        bits = bits & sign - 1
    return (bits ^ sign if operand.negated else bits).view(dtype)


def _sources(wave, op, operands, kind):
    dtype, values = _TYPES[kind], []
    if op.plain and dtype.itemsize == 4:
        return [wave.word(operand).view(dtype) for operand in operands]
    for index, operand in enumerate(operands):
        bits = wave.long(operand) if dtype.itemsize == 8 else wave.word(operand, 0, kind == "f16")
        if op.modifiers and (part := op.modifiers.get(f"src{index}_sel")):
            offset, width = _PARTS[part]
            top = (bits << 32 - offset - width).view("i4" if operand.sign_extended else "u4")
            bits = (top >> 32 - width).view(np.uint32)
        values.append(_typed(bits, operand, dtype))
    return values


def _set_result(wave, op, result, lanes=None):
    bits = result.view(np.uint16).astype(np.uint32) if result.itemsize == 2 else result
    if part := op.modifiers.get("dst_sel"):
        offset, width = _PARTS[part]
        field = np.uint32(2**width - 1 << offset)
        rest = {"UNUSED_PAD": 0, "UNUSED_PRESERVE": wave.word(op.operands[0]) & ~field}
        bits = bits.view(np.uint32) << offset & field | rest[op.modifiers["dst_unused"]]
    wave.set_words(op.operands[0], bits, lanes)


def _set_half(wave, operand, result, high=False):
    """Keeps the register's other half."""
    halves = wave.word(operand).copy().view(np.uint16)
    halves[int(high) :: 2] = result.view(np.uint16)
    wave.set_words(operand, halves)


@executes("v_" + one_of(OPERATIONS), f"{_SDWA} {DPP}")
def elementwise(wave, op, name):
    operands = op.operands[1:] + (op.operands[:1] if name in ("fmac_f32", "mac_f32") else ())
    values, lanes = _sources(wave, op, operands, name[-3:]), None
    if "row_mask" in op.modifiers:
        values[0], lanes = shuffled(wave, op, values[0])
    _set_result(wave, op, OPERATIONS[name](*values), lanes)


@executes("v_sub_u32", "clamp")
def saturating_subtract(wave, op):
    a, b = _sources(wave, op, op.operands[1:], "u32")
    wave.set_words(op.operands[0], a - np.minimum(a, b))


@executes("v_pk_(sub_u16)", "op_sel op_sel_hi clamp")
@executes("v_pk_" + one_of(OPERATIONS), "op_sel op_sel_hi neg_lo neg_hi")
def packed(wave, op, name):
    """Two results, each from the halves of the sources that its `op_sel` names."""
    dtype, results = _TYPES[name[-3:]], []
    for halves, signs in (
        (op.each("op_sel"), op.each("neg_lo")),
        (op.each("op_sel_hi", 1), op.each("neg_hi")),
    ):
        values = []
        for operand, half, negated in zip(op.operands[1:], halves, signs, strict=False):
            if dtype.itemsize == 4:
                value = wave.word(operand, half).view(dtype)
            else:
                value = wave.word(operand, 0, dtype.kind == "f").view(dtype)[half::2]
            values.append(-value if negated else value)
        results.append(values)
    if name == "mov_b32":  # takes one word from each source
        results = [[source] for source in results[0]]
    if "clamp" in op.modifiers:
        results = [[a, np.minimum(a, b)] for a, b in results]
    both = np.array([OPERATIONS[name](*values) for values in results])
    wave.set_words(op.operands[0], both if dtype.itemsize == 4 else both.T.ravel())


@executes("v_fma_mix(lo_f16|hi_f16|_f32)", "op_sel op_sel_hi")
def mixed_fma(wave, op, result):
    values = []
    for operand, high, half in zip(
        op.operands[1:], op.each("op_sel"), op.each("op_sel_hi"), strict=False
    ):
        bits = wave.word(operand, 0, half) >> 16 * (high and half)
        values.append(_typed(bits, operand, _TYPES["f16" if half else "f32"]).astype(np.float32))
    if result == "_f32":
        wave.set_words(op.operands[0], fma(*values))
    else:
        _set_half(wave, op.operands[0], fma(*values).astype(np.float16), result == "hi_f16")


@executes("v_cndmask_b32", _SDWA)
def select(wave, op):
    if_clear, if_set = _sources(wave, op, op.operands[1:3], "b32")
    _set_result(wave, op, np.where(wave.mask(op.operands[3]), if_set, if_clear))


@executes("v_bitop3_(b16|b32)", "bitop3")
def truth_table(wave, op, kind):
    a, b, c = _sources(wave, op, op.operands[1:], kind)
    result, table = np.zeros_like(a), op.number("bitop3")
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    if kind == "b16":
        _set_half(wave, op.operands[0], result)
    else:
        wave.set_words(op.operands[0], result)


@executes(f"v_cmp_(n?){one_of(_RELATIONS)}_{one_of(_TYPES)}", _SDWA)
def compare(wave, op, negated, relation, kind):
    holds = _RELATIONS[relation](*_sources(wave, op, op.operands[1:], kind))
    wave.set_mask(op.operands[0], ~holds if negated else holds)


@executes("v_(add|sub)[cb]?(rev)?_co_u32", _SDWA)
def with_carry(wave, op, name, swapped):
    a, b = (x.astype(np.int64) for x in _sources(wave, op, op.operands[2:4], "u32"))
    if swapped:
        a, b = b, a
    if len(op.operands) == 5:
        b += wave.mask(op.operands[4])
    result = a + b if name == "add" else a - b
    _set_result(wave, op, result.astype(np.uint32))
    wave.set_mask(op.operands[1], result >> 32 != 0)


@executes("v_mad_[ui]64_([ui]32)")
def long_multiply_add(wave, op, kind):
    a, b = (x.astype(f"{kind[0]}8") for x in _sources(wave, op, op.operands[2:4], kind))
    addend = wave.long(op.operands[4])
    result = (a * b).view(np.uint64) + addend
    wave.set_long(op.operands[0], result)
    wave.set_mask(op.operands[1], result < addend)


@executes("v_(lshl|lshr|ashr)rev_([bi]64)")
def long_shift(wave, op, name, kind):
    count, value = wave.word(op.operands[1]) & 63, wave.long(op.operands[2]).view(_TYPES[kind])
    wave.set_long(op.operands[0], value << count if name == "lshl" else value >> count)


@executes("v_lshl_add_u64")
def long_shift_add(wave, op):
    result, value, count, addend = op.operands
    wave.set_long(result, (wave.long(value) << (wave.word(count) & 7)) + wave.long(addend))


@executes("v_mov_b64")
def long_move(wave, op):
    wave.set_long(op.operands[0], wave.long(op.operands[1]))


@executes("v_div_scale_f32")
def unscaled(wave, op):
    """Scaling only protects the steps of a division that `v_div_fixup_f32` here does not need."""
    wave.set_words(op.operands[0], wave.word(op.operands[2]))
    wave.set_scalar(op.operands[1], 0)
