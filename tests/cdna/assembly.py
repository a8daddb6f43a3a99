"""Reads the assembly text of one kernel."""

import re
import struct
from functools import cache
from typing import NamedTuple

VCC, EXEC = 106, 126  # as scalar registers
LDS_APERTURE = 1 << 48  # where flat addresses find LDS: above any that the host has
_ALIASES = {
    "vcc": "s[106:107]",
    "vcc_lo": "s106",
    "vcc_hi": "s107",
    "exec": "s[126:127]",
    "exec_lo": "s126",
    "exec_hi": "s127",
}
_REGISTERS = re.compile(r"([sva])\[?(\d+)(?::(\d+)\])?")
_MODIFIER = re.compile(r" ([a-z]\w+):(\S+)| ([a-z]\w+)(?= |$)")
_ARGUMENT = re.compile(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)")
_TIMING_ONLY = {"s_waitcnt", "s_nop", "s_setprio"}


class Operand(NamedTuple):
    kind: str  # "s", "v", "number" or "word" (a label, or `off`)
    value: int | float | str  # of registers, the first; accumulators follow the 256 vector ones
    count: int = 1
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    def bits(self, half=False):
        """Of a number. `1.0` stands for other bits in a 16-bit instruction."""
        if isinstance(self.value, int):
            return self.value
        return int.from_bytes(struct.pack("<e" if half else "<f", self.value), "little")


class Instruction(NamedTuple):
    name: str
    operands: tuple[Operand, ...]
    modifiers: dict[str, str]
    text: str
    plain: bool  # neither it nor an operand has a modifier

    def number(self, modifier):
        return int(self.modifiers.get(modifier, "0"), 0)

    def each(self, modifier, default=0):
        """A modifier such as `op_sel:[0,1]`, which has an entry for each source."""
        if modifier not in self.modifiers:
            return [default] * 4
        return [int(entry) for entry in self.modifiers[modifier].strip("[]").split(",")]


class Program(NamedTuple):
    arch: str
    instructions: list[Instruction]
    labels: dict[str, int]
    settings: dict[str, int]  # the .amdhsa_ directives
    arguments: list[tuple[int, int, str]]  # offset, bytes, kind


@cache
def _operand(text):
    if text.startswith("sext("):
        return _operand(text[5:-1])._replace(sign_extended=True)
    if text.startswith("|"):
        return _operand(text[1:-1])._replace(absolute=True)
    if re.match(r"-[^\d]", text):
        return _operand(text[1:])._replace(negated=True)
    if match := _REGISTERS.fullmatch(_ALIASES.get(text, text)):
        file, first, last = match[1], int(match[2]), int(match[3] or match[2])
        return Operand("s" if file == "s" else "v", first + 256 * (file == "a"), last - first + 1)
    if text == "src_shared_base":
        return Operand("number", LDS_APERTURE)
    if text == "off" or text.startswith("."):
        return Operand("word", text)
    return Operand("number", float(text) if "." in text else int(text, 0))


@cache
def _instruction(text):
    name, _, rest = text.partition(" ")
    operands, tail = re.fullmatch(r"((?:\S+, )*\S*)(.*)", rest).groups()
    operands = tuple(_operand(each) for each in operands.split(", ") if each)
    modifiers = {key or flag: value for key, value, flag in _MODIFIER.findall(tail)}
    plain = not modifiers and not any(each.negated or each.absolute for each in operands)
    return Instruction(re.sub(r"_(e32|e64|sdwa|dpp)$", "", name), operands, modifiers, text, plain)


def parse(text):
    instructions, labels = [], {}
    for line in text.partition(".amdhsa_kernel")[0].splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith(".") and line.split()[0] not in _TIMING_ONLY:
            instructions.append(_instruction(line))
    return Program(
        re.search(r"amdhsa--(gfx\w+)", text)[1],
        instructions,
        labels,
        {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", text)},
        [(int(offset), int(size), kind) for offset, size, kind in _ARGUMENT.findall(text)],
    )
