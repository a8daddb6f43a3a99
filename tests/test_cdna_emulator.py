"""The emulator computes what small programs should, and objects to broken ones."""

import numpy as np
import pytest
import torch

from .cdna.kernel import Kernel
from .cdna.memory import Fault

THREADS = 128
INPUT = np.arange(THREADS, dtype=np.uint32) * 3 + 1
# A thread starts with its number in v0, its byte offset in v1 and its input in v2. It stores v3.
FRAME = """
    .amdgcn_target "amdgcn-amd-amdhsa--{arch}"
    s_load_dwordx4 s[4:7], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 2, v0
    global_load_dword v2, v1, s[4:5]
    {body}
    global_store_dword v1, v3, s[6:7]
    s_endpgm
    .amdhsa_kernel test
    .amdhsa_user_sgpr_count 2
    - .offset: 0 .size: 8 .value_kind: global_buffer
    - .offset: 8 .size: 8 .value_kind: global_buffer
"""
WRITE = "ds_write_b32 v1, v2"
READ_MIRRORED = "v_sub_u32_e32 v4, 0x1fc, v1\nds_read_b32 v3, v4"


def run(*lines, lds=4 * THREADS, arch="gfx942"):
    arrays = [INPUT.copy().view(np.uint8), np.zeros(4 * THREADS, np.uint8)]
    arguments = [array.ctypes.data.to_bytes(8, "little") for array in arrays]
    kernel = Kernel(FRAME.format(arch=arch, body="\n".join(lines)))
    kernel.launch((1, 1, 1), THREADS // 64, lds, arguments, arrays)
    return arrays[1].view(np.uint32)


def test_waves_exchange_values_across_a_barrier():
    assert run(WRITE, "s_barrier", READ_MIRRORED).tolist() == INPUT[::-1].tolist()


def test_a_missing_barrier_is_caught():
    with pytest.raises(Fault, match="LDS race.*ds_write_b32.*wave 1"):
        run(WRITE, READ_MIRRORED)


def test_a_missing_barrier_is_caught_when_the_writer_happens_to_run_first():
    only_first_wave = "v_cmp_gt_u32_e32 vcc, 64, v0\ns_and_saveexec_b64 s[8:9], vcc"
    with pytest.raises(Fault, match="LDS race.*ds_read_b32.*wave 1"):
        run(only_first_wave, WRITE, "s_mov_b64 exec, s[8:9]", READ_MIRRORED)


def test_a_missing_barrier_before_reuse_is_caught():
    with pytest.raises(Fault, match="LDS race"):
        run(WRITE, "s_barrier", READ_MIRRORED, "ds_write_b32 v1, v0")


@pytest.mark.parametrize(
    "access",
    [
        "global_load_dword v3, v1, s[4:5] offset:1",
        "global_load_dword v3, v1, s[4:5] offset:-4",
        "global_store_dword v1, v2, s[6:7] offset:4",
        "s_load_dword s8, s[4:5], 0x200",
        "ds_read_b32 v3, v1 offset:4",
    ],
)
def test_an_access_out_of_bounds_is_caught(access):
    with pytest.raises(Fault, match=f"out of bounds.*{access.split()[0]}"):
        run(access)


def buffer_load(size, offset):
    descriptor = f"s_mov_b64 s[8:9], s[4:5]\ns_mov_b32 s10, {size}\ns_mov_b32 s11, 0x27000"
    return run(descriptor, f"buffer_load_dword v3, v1, s[8:11], 0 offen offset:{offset}")


def test_a_buffer_load_past_the_descriptor_gives_zero():
    assert buffer_load(4 * THREADS, 4).tolist() == [*INPUT[1:], 0]


def test_a_buffer_load_past_the_tensor_is_caught():
    with pytest.raises(Fault, match="out of bounds"):
        buffer_load(2**31 - 2, 4)


def test_too_much_lds_is_caught():
    with pytest.raises(Fault, match="do not fit gfx942"):
        run(lds=64 * 1024 + 1)


@pytest.mark.parametrize("line", ["v_sin_f32_e32 v3, v2", "v_add_f32_e64 v3, v2, v2 mul:2"])
def test_an_unknown_instruction_raises_even_if_never_reached(line):
    with pytest.raises(NotImplementedError, match=line):
        run("s_endpgm", line)


def test_what_was_never_written_is_nan():
    assert np.isnan(run().view(np.float32)).all()
    assert np.isnan(run("ds_read_b32 v3, v1").view(np.float32)).all()


def test_lanes_leave_a_loop_one_by_one():
    result = run(
        "v_mov_b32_e32 v3, 0",
        ".Lagain:",
        "v_add_u32_e32 v3, 5, v3",
        "v_cmp_lt_u32_e32 vcc, v3, v2",
        "s_and_b64 exec, exec, vcc",
        "s_cbranch_execnz .Lagain",
        "s_mov_b64 exec, -1",
    )
    assert result.tolist() == [-(-value // 5) * 5 for value in INPUT.tolist()]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("v_bfe_i32 v3, 0xa50, 4, 8", 0xFFFFFFA5),
        ("v_perm_b32 v3, 0x77665544, 0x83221100, 0x0d0c0904", 0xFF00FF44),
        ("v_mul_hi_i32 v3, -2, 3", 0xFFFFFFFF),
        ("v_sub_u32_e64 v3, 0, 1 clamp", 0),
        ("v_mul_f16_e32 v3, 2.0, 0x4200", 0x4600),
        ("v_add_f32_e64 v3, -|-2.0|, 1.0", 0xBF800000),
        ("v_cvt_pk_bf16_f32 v3, 0x3f808000, 0x3f818000", 0x3F823F80),  # ties go to even
        ("v_cvt_pkrtz_f16_f32 v3, 0xbf803fff, 0x49000000", 0x7BFFBC01),
        ("v_pk_sub_u16 v3, 5, 0x70002 op_sel_hi:[0,1] clamp", 3),
        ("v_pk_fma_f16 v3, 0x42004000, 2.0, 0x3c000000 op_sel_hi:[1,0,1]", 0x47004400),
        ("v_pk_add_f16 v3, 0x42004000, 1.0 op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[0,1]", 0x3C004400),
        ("s_mov_b32 s8, 0\ns_mov_b32 s9, 12\ns_ff1_i32_b64 s8, s[8:9]\nv_mov_b32 v3, s8", 34),
        ("s_ff1_i32_b64 s8, 0\nv_mov_b32 v3, s8", 0xFFFFFFFF),
        ("s_bcnt1_i32_b64 s8, -2\nv_mov_b32 v3, s8", 63),
        ("s_lshl2_add_u32 s8, 3, 5\nv_mov_b32 v3, s8", 17),
    ],
)
def test_arithmetic(line, expected):
    assert set(run(line).tolist()) == {expected}


@pytest.mark.parametrize("first", [0, 128])
@pytest.mark.parametrize(
    ("arch", "dtype", "widen"),
    [
        ("gfx942", torch.float8_e4m3fnuz, "v_cvt_pk_f32_fp8 v[3:4], v5 src0_sel:WORD_1"),
        (
            "gfx950",
            torch.float8_e4m3fn,
            "v_cvt_scalef32_pk_f16_fp8 v3, v5, 1.0 op_sel:[1,0,0]\nv_cvt_f32_f16 v3, v3",
        ),
    ],
)
def test_each_target_reads_its_own_fp8(arch, dtype, widen, first):
    result = run(f"v_add_lshl_u32 v5, v0, {first}, 16", widen, arch=arch).view(np.float32)
    codes = torch.arange(first, first + THREADS).to(torch.uint8)
    np.testing.assert_array_equal(result, codes.view(dtype).float().numpy())


@pytest.mark.parametrize(("arch", "expected"), [("gfx90a", 0), ("gfx942", 16 * 2.0**-24)])
def test_only_gfx90a_drops_subnormal_factors(arch, expected):
    factors = [f"v_mov_b32 v{4 + i}, {0x10001 if i < 2 else 0x3C003C00}" for i in range(4)]
    product = "v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], 0\nv_mov_b32 v3, v8"
    assert set(run(*factors, product, arch=arch).view(np.float32)) == {expected}
