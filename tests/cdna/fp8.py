"""Conversions from FP8, which means e4m3fnuz on gfx942 and e4m3fn on gfx950."""

from functools import cache

import numpy as np

from .opcodes import executes


@cache
def _values(arch):
    """Of each code."""
    codes = np.arange(256)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    bias, nan = {"gfx942": (8, codes == 0x80), "gfx950": (7, codes & 0x7F == 0x7F)}[arch]
    size = np.ldexp((exponent > 0) + mantissa / 8, np.maximum(exponent, 1) - bias)
    return np.where(nan, np.nan, np.where(codes & 0x80, -size, size)).astype(np.float32)


def _pair(wave, operand, high):
    """`[64, 2]`, from one half of a register."""
    return _values(wave.arch)[wave.word(operand).view(np.uint8).reshape(64, 2, 2)[:, int(high)]]


@executes("v_cvt_pk_f32_fp8", "src0_sel")
def to_floats(wave, op):
    high = {"WORD_0": False, "WORD_1": True}[op.modifiers.get("src0_sel", "WORD_0")]
    wave.set_words(op.operands[0], _pair(wave, op.operands[1], high).T)


@executes("v_cvt_scalef32_pk_f16_fp8", "op_sel")
def to_scaled_halves(wave, op):
    """Only the exponent of the scale counts."""
    result, codes, scale = op.operands
    powers = (wave.word(scale) & 0x7F800000).view(np.float32)[:, None]
    halves = (_pair(wave, codes, op.each("op_sel")[0]) * powers).astype(np.float16)
    wave.set_words(result, halves.ravel())
