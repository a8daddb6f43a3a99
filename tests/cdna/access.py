"""Loads and stores. Each takes effect at once, whatever `s_waitcnt` says."""

import numpy as np

from .assembly import LDS_APERTURE
from .banks import extra_cycles
from .opcodes import executes, one_of
from .wave import POISON, WORD

SCRATCH_DESCRIPTOR = 1 << 119  # ADD_TID_ENABLE: each lane has memory of its own
_SIZES = {
    name: size
    for size, names in {
        1: "byte ubyte sbyte b8 u8 i8",
        2: "short ushort sshort b16 u16 i16",
        4: "dword b32",
        8: "dwordx2 b64",
        12: "dwordx3 b96",
        16: "dwordx4 b128",
    }.items()
    for name in names.split()
}
_SIGNED = {"sbyte", "sshort", "i8", "i16"}
_KIND = one_of(_SIZES)
_CACHING = "glc slc sc0 sc1 nt"


def _set_loaded(wave, operand, kind, data):
    """`data` has the bytes of the active lanes."""
    if data.shape[1] < 4:
        data = data.view(f"{'i' if kind in _SIGNED else 'u'}{data.shape[1]}").astype(np.int32)
    lanes = slice(None) if wave.all_active else wave.active
    wave.registers(operand)[:, lanes] = data.view(np.uint32).T


def _load(wave, addresses, size):
    wave.counts.loaded(addresses, size)
    return wave.memory.read(addresses, size)


def _stored(wave, operand, kind, high):
    start = 2 if high else 0
    return wave.lane_bytes(operand)[:, start : start + _SIZES[kind]]


@executes(r"s_load_dword(?:x\d+)?", "offset")
def scalar_load(wave, op):
    result, base, offset = op.operands
    address = wave.scalar(base) + wave.scalar(offset) + op.number("offset") & ~3
    data = wave.memory.read(np.array([address]), 4 * result.count)
    wave.set_scalar(result, int.from_bytes(data.tobytes(), "little"))


def _global_addresses(wave, op, address, base=None):
    if base is None or base.kind == "word":
        addresses = wave.long(address)
    else:
        addresses = wave.long(base) + wave.word(address)
    return addresses.view(np.int64)[wave.active] + op.number("offset")


@executes(f"(?:global|flat)_load_{_KIND}", f"offset {_CACHING}")
def global_load(wave, op, kind):
    addresses = _global_addresses(wave, op, *op.operands[1:])
    if (
        op.name.startswith("flat")
        and len(addresses)
        and (addresses & -(2**32) == LDS_APERTURE).all()
    ):
        data = wave.lds.read(wave.number, addresses.astype(np.uint32), _SIZES[kind])
    else:
        data = _load(wave, addresses, _SIZES[kind])
    _set_loaded(wave, op.operands[0], kind, data)


@executes(f"(?:global|flat)_store_{_KIND}(_d16_hi)?", f"offset {_CACHING}")
def global_store(wave, op, kind, high):
    address, source, *base = op.operands
    data = _stored(wave, source, kind, high)[wave.active]
    wave.memory.write(_global_addresses(wave, op, address, *base), data)


@executes(f"buffer_(load|store)_{_KIND}(_d16_hi)?", f"offen offset {_CACHING}")
def buffer_access(wave, op, direction, kind, high):
    """Past the descriptor's size, loads give 0 and stores do nothing. Triton masks lanes so."""
    registers, address, descriptor, shift = op.operands
    descriptor, shift, size = wave.scalar(descriptor), wave.scalar(shift), _SIZES[kind]
    private, per_lane = descriptor & SCRATCH_DESCRIPTOR, "offen" in op.modifiers
    if (private and per_lane) or (high and direction == "load"):
        raise NotImplementedError(op.text)
    if private:
        return _spill(wave, direction, registers, shift // 64 + op.number("offset"))
    offsets = wave.word(address) if per_lane else np.zeros(64, np.uint32)
    offsets = (offsets + op.number("offset")).astype(np.int64)
    lanes = wave.active & (offsets + size <= descriptor >> 64 & WORD)
    addresses = descriptor % 2**48 + shift + offsets[lanes]
    if direction == "store":
        return wave.memory.write(addresses, _stored(wave, registers, kind, high)[lanes])
    data = np.zeros((64, size), np.uint8)
    data[lanes] = _load(wave, addresses, size)
    _set_loaded(wave, registers, kind, data[wave.active])


def _spill(wave, direction, operand, offset):
    for index, register in enumerate(wave.registers(operand)):
        slot = wave.spilled.setdefault(offset + 4 * index, np.full(64, POISON, np.uint32))
        target, source = (register, slot) if direction == "load" else (slot, register)
        np.copyto(target, source, where=wave.active)


@executes(r"scratch_(load|store)_dword(?:x\d)?", "offset")
def scratch_access(wave, op, direction):
    """Only for spills, whose address is a constant."""
    operands = [operand for operand in op.operands if operand.kind != "word"]
    if len(operands) > 1:
        raise NotImplementedError(op.text)
    _spill(wave, direction, operands[0], op.number("offset"))


def _lds_addresses(wave, op, address, kind, pair):
    """One array of addresses, or two for the instructions that move a pair."""
    base = wave.word(address)[wave.active]
    size, reading = _SIZES[kind], op.name.startswith("ds_read")
    if cycles := extra_cycles(wave.arch, size, reading, base, wave.active):
        wave.counts.conflicts[op.text] += 2 * cycles if pair else cycles
    if not pair:
        return [base + op.number("offset")]
    unit = size * (64 if pair == "2st64" else 1)
    return [base + unit * op.number(name) for name in ("offset0", "offset1")]


@executes(f"ds_read(2|2st64)?_{_KIND}", "offset offset0 offset1")
def lds_read(wave, op, pair, kind):
    places = _lds_addresses(wave, op, op.operands[1], kind, pair)
    data = np.concatenate([wave.lds.read(wave.number, each, _SIZES[kind]) for each in places], 1)
    _set_loaded(wave, op.operands[0], kind, data)


@executes("ds_read_b64_tr_b16", "offset")
def lds_read_transposed(wave, op):
    """Each 16 lanes read a 4 x 16 matrix by rows, and each of them gets a column."""
    (addresses,) = _lds_addresses(wave, op, op.operands[1], "b64", None)
    matrices = wave.lds.read(wave.number, addresses, 8).view(np.uint16).reshape(4, 4, 16)
    columns = matrices.swapaxes(1, 2).copy().reshape(64, 4)
    _set_loaded(wave, op.operands[0], "b64", columns.view(np.uint8))


@executes(f"ds_write(2|2st64)?_{_KIND}(_d16_hi)?", "offset offset0 offset1")
def lds_write(wave, op, pair, kind, high):
    places = _lds_addresses(wave, op, op.operands[0], kind, pair)
    for addresses, source in zip(places, op.operands[1:], strict=True):
        wave.lds.write(wave.number, addresses, _stored(wave, source, kind, high)[wave.active])
