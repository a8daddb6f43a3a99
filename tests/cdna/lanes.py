"""Instructions in which lanes exchange values, the matrix products among them."""

import re

import numpy as np

from .opcodes import executes
from .wave import LANES

DPP = "quad_perm row_shl row_shr row_ror row_bcast row_mask bank_mask bound_ctrl"
_LEAST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}
_ROW, _COLUMN = divmod(LANES, 16)


def _dpp_sources(op):
    """The lane that each lane reads, and whether there is one."""
    if "quad_perm" in op.modifiers:
        return LANES // 4 * 4 + np.tile(op.each("quad_perm"), 16), True
    if "row_ror" in op.modifiers:
        return 16 * _ROW + (_COLUMN - op.number("row_ror")) % 16, True
    if last := op.number("row_bcast"):
        return LANES // (last + 1) * (last + 1) - 1, LANES > last
    sources = LANES + op.number("row_shl") - op.number("row_shr")
    return sources % 64, sources // 16 == _ROW


def shuffled(wave, op, values):
    """The first source of a DPP instruction, and the lanes that take its result."""
    sources, valid = _dpp_sources(op)
    valid = valid & wave.active[sources]
    enabled = op.number("row_mask") >> _ROW & op.number("bank_mask") >> _COLUMN // 4 & 1 == 1
    lanes = wave.active & enabled & (valid | ("bound_ctrl" in op.modifiers))
    return np.where(valid, values[sources], 0), lanes


def _gather(wave, result, source, lanes):
    wave.set_words(result, np.where(wave.active, wave.word(source), 0)[lanes])


@executes("ds_bpermute_b32", "offset")
def permute(wave, op):
    result, address, source = op.operands
    _gather(wave, result, source, (wave.word(address) + op.number("offset")) // 4 % 64)


@executes("ds_swizzle_b32", "offset")
def swizzle(wave, op):
    if not (swap := re.fullmatch(r"swizzle\(SWAP,(\d+)\)", op.modifiers["offset"])):
        raise NotImplementedError(op.text)
    _gather(wave, *op.operands, LANES ^ int(swap[1]))


@executes("v_permlane(16|32)_swap_b32")
def swap_runs(wave, op, run):
    """The odd runs of lanes of the first register trade places with the even ones of the second."""
    first, second = (wave.word(operand).copy() for operand in op.operands)
    odd, partner = LANES & int(run) != 0, LANES ^ int(run)
    wave.set_words(op.operands[0], np.where(odd, second[partner], first))
    wave.set_words(op.operands[1], np.where(odd, second, first[partner]))


@executes("v_read(first)?lane_b32")
def read_lane(wave, op, first):
    lane = wave.active.argmax() if first else wave.scalar(op.operands[2]) % 64
    wave.set_scalar(op.operands[0], int(wave.word(op.operands[1])[lane]))


@executes("v_writelane_b32")
def write_lane(wave, op):
    result, value, lane = op.operands
    wave.set_words(result, wave.word(value), LANES == wave.scalar(lane) % 64)


def _factor(wave, operand, n, kind):
    """`[n, k]`. Lane `l` holds run `l // n` of row `l % n`."""
    halves = wave.lane_bytes(operand).view(np.uint16)
    numbers = halves.view(np.float16) if kind == "f16" else (halves.astype("u4") << 16).view("f4")
    numbers = numbers.astype(np.float32)
    if wave.arch == "gfx90a":  # its matrix cores take subnormal numbers for zero
        numbers[np.abs(numbers) < _LEAST_NORMAL[kind]] = 0
    return numbers.reshape(64 // n, n, -1).swapaxes(0, 1).reshape(n, -1)


@executes("v_mfma_f32_(16x16x16|16x16x32|32x32x8|32x32x16)_?(f16|bf16)(?:_1k)?")
def matrix_product(wave, op, shape, kind):
    """A lane holds one column of the result, in runs of four rows. EXEC is ignored."""
    result, a, b, addend = op.operands
    n = int(shape[:2])
    wave.counts.products += n // 16
    product = _factor(wave, a, n, kind) @ _factor(wave, b, n, kind).T
    by_register = product.reshape(-1, 64 // n, 4, n).swapaxes(1, 2).reshape(-1, 64)
    before = wave.registers(addend) if addend.kind == "v" else wave.word(addend)
    wave.set_words(result, before.view(np.float32) + by_register, True)
