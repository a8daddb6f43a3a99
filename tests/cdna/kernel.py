"""Launches a kernel: workgroups one after another, and their waves in turn between barriers."""

import numpy as np

from . import access, scalar, vector  # noqa: F401 (they register the instructions)
from .assembly import Operand, parse
from .memory import Fault, GlobalMemory, Lds
from .opcodes import decode
from .wave import LANES, Wave

LDS_BYTES = {"gfx90a": 64 * 1024, "gfx942": 64 * 1024, "gfx950": 160 * 1024}
_NOT_PROVIDED = (
    "user_sgpr_dispatch_ptr",
    "user_sgpr_queue_ptr",
    "user_sgpr_dispatch_id",
    "system_sgpr_workgroup_id_y",
    "system_sgpr_workgroup_id_z",
)


class Kernel:
    def __init__(self, assembly):
        self.program = parse(assembly)
        self.handlers = decode(self.program.instructions)
        if wanted := [name for name in _NOT_PROVIDED if self.program.settings.get(name)]:
            raise NotImplementedError(f"the emulator lacks: {wanted}")

    def launch(self, groups, waves, lds_bytes, arguments, arrays):
        """`arguments` are the bytes of each; `arrays` are all the memory that it may touch."""
        arch, settings = self.program.arch, self.program.settings
        lds_bytes += settings.get("group_segment_fixed_size", 0)
        if lds_bytes > LDS_BYTES[arch]:
            raise Fault(f"{lds_bytes} bytes of LDS do not fit {arch}")
        segment = self._argument_segment(arguments, groups)
        memory = GlobalMemory([*arrays, segment])
        with np.errstate(all="ignore"):
            for group in range(groups):
                lds = Lds(lds_bytes)
                running = [self._wave(n, group, segment, memory, lds) for n in range(waves)]
                while running:
                    for wave in running:
                        self._advance(wave, group)
                    lds.barrier()
                    running = [wave for wave in running if not wave.ended]

    def _argument_segment(self, arguments, groups):
        places = self.program.arguments
        explicit = [place for place in places if not place[2].startswith("hidden")]
        if [size for _, size, _ in explicit] != [len(argument) for argument in arguments]:
            raise Fault("the arguments are not those that the kernel declares")
        # Wide scalar loads may reach past the last argument.
        segment = bytearray(b"\xff" * (max((place[0] for place in places), default=0) + 64))
        for (offset, size, _), argument in zip(explicit, arguments, strict=True):
            segment[offset : offset + size] = argument
        hidden = {"hidden_block_count_x": groups, "hidden_remainder_x": 0}
        for offset, size, kind in places:
            if kind in hidden:
                segment[offset : offset + size] = hidden[kind].to_bytes(size, "little")
        return np.frombuffer(segment, np.uint8)

    def _wave(self, number, group, segment, memory, lds):
        """Arguments are not preloaded: such kernels begin with code that loads them instead."""
        settings = self.program.settings
        wave = Wave(number, self.program.labels, memory, lds)
        wave.vectors[0] = 64 * number + LANES
        first = 4 * settings.get("user_sgpr_private_segment_buffer", 0)
        wave.set_scalar(Operand("s", 0, first), access.SCRATCH_DESCRIPTOR)
        wave.set_scalar(Operand("s", first, 2), segment.ctypes.data)
        wave.scalars[settings["user_sgpr_count"]] = group
        return wave

    def _advance(self, wave, group):
        """To the next barrier, or the end."""
        wave.waiting = False
        while not wave.waiting:
            instruction = self.program.instructions[wave.pc]
            function, groups = self.handlers[wave.pc]
            wave.pc += 1
            try:
                function(wave, instruction, *groups)
            except Fault as fault:
                where = f"`{instruction.text}` in wave {wave.number} of workgroup {group}"
                raise Fault(f"{fault}, at {where}") from None
