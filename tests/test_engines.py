"""The call patterns of vLLM and SGLang, through the modules that each of them imports.

test_decode_calls.py, test_quantized_calls.py and test_sparse_calls.py have more of their calls,
made straight to the library.
"""

import importlib.util
import sys
from types import ModuleType

import pytest
import torch

import flash_mla_rocm
from examples import engine_imports
from flash_mla_rocm.device import hardware
from flash_mla_rocm.integrations import vllm

from .accuracy import assert_same_bits
from .cases import int32, make_case, one_row_plan
from .quantized_cases import make_quantized
from .sparse_cases import Prefill, Selection, make_sparse

FUSED = "fused_norm_rope_attn_rope_cast"
MODULES = ("flash_mla", "flash_mla.flash_mla_interface", f"flash_mla.{FUSED}")
FP8 = ("e4m3fn", "e4m3fn")


@pytest.fixture
def no_flash_mla():
    assert "flash_mla" not in sys.modules, "only a request may install it"
    yield
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def sglang(no_flash_mla):
    flash_mla_rocm.install_as_flash_mla()
    return importlib.import_module("flash_mla")


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    return vllm if request.param == "vllm" else request.getfixturevalue("sglang")


def replayable(step, device):
    """`step` as a graph on a GPU. On the CPU it runs again, over the same static tensors."""
    if device.type != "cuda":
        return step
    step()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay():
        graph.replay()
        return result

    return replay


def assert_padded_batches_replay(case, get_metadata, decode, padding):
    """Plans are copied into static buffers, and requests past the batch have `padding` tokens."""
    device, b = case.q.device, len(case.q)
    lengths, table = case.lengths.clone(), case.table.clone()
    buffers = lengths.new_zeros(hardware(device).processors, 8), lengths.new_zeros(65)

    def fill(live):
        case.lengths.copy_(lengths)[live:] = padding
        case.table.copy_(table)[live:] = -1
        case.table[live:, 0] = table[0, 0]
        made = get_metadata(case.lengths, case.q.shape[1] * case.q.shape[2], 1)
        return [buffer[: len(x)].copy_(x) for buffer, x in zip(buffers, made, strict=True)]

    plan = fill(0)
    replay = replayable(lambda: decode(**case.arguments(plan)), device)
    for live in (b, 2):
        fill(live)
        case.check(replay())


def test_installing(sglang):
    import flash_mla.flash_mla_interface
    from flash_mla.flash_mla_interface import FlashMLASchedMeta, get_mla_decoding_metadata

    assert FlashMLASchedMeta is flash_mla_rocm.FlashMLASchedMeta
    assert get_mla_decoding_metadata is flash_mla_rocm.get_mla_decoding_metadata
    for name in flash_mla_rocm.__all__:
        assert getattr(flash_mla.flash_mla_interface, name) is getattr(sglang, name)
    assert importlib.util.find_spec("flash_mla").name == "flash_mla"
    flash_mla_rocm.install_as_flash_mla()
    assert sys.modules["flash_mla"] is sglang


def test_another_flash_mla_is_not_replaced(no_flash_mla):
    other = sys.modules["flash_mla"] = ModuleType("flash_mla")
    with pytest.raises(RuntimeError, match="already imported"):
        flash_mla_rocm.install_as_flash_mla()
    assert [sys.modules.get(name) for name in MODULES] == [other, None, None]


def test_the_fused_operation_imports_and_raises(sglang):
    from flash_mla import fused_norm_rope_attn_rope_cast as fused
    from flash_mla.fused_norm_rope_attn_rope_cast import decode, prefill

    for call in (fused, decode, prefill, fused.permute_q_b_proj, fused.permute_wv_proj):
        with pytest.raises(NotImplementedError, match=FUSED):
            call(torch.zeros(1), rope_dim=64)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_sglang_replays_padded_dense_batches(backend, sglang, fp8):
    shape = {"lengths": [130, 7, 70], "s_q": 2, "h_q": 8, "causal": True}
    options = {"use_legacy": True}
    if fp8:
        case = make_quantized(backend.device, FP8, **shape)
        case = case.but(q_scale=case.k_scale)
        options |= {"is_fp8_kvcache": True, "descale_q": case.k_scale, "descale_k": case.k_scale}
    else:
        case = make_case(backend.device, **shape)
    case = case.but(table=case.table.repeat(1, 2)[:, : case.table.shape[1]])

    def decode(tile_scheduler_metadata, num_splits, **arguments):
        metadata = sglang.FlashMLASchedMeta(
            tile_scheduler_metadata=tile_scheduler_metadata, num_splits=num_splits
        )
        out, lse = sglang.flash_mla_with_kvcache(
            tile_scheduler_metadata=metadata, **arguments, **options
        )
        return out.view(-1, 8 * 512).view_as(out), lse

    def get_metadata(*arguments):
        return sglang.get_mla_decoding_metadata(*arguments, None, fp8, None, use_legacy=True)

    assert_padded_batches_replay(case, get_metadata, decode, padding=1)


@pytest.mark.parametrize("use_legacy", [False, True])
def test_sglang_s_flag_places_v41_under_its_own_schedule(cpu_backend, sglang, use_legacy):
    placement = "_split" * use_legacy
    case = make_sparse(cpu_backend.device, "v41" + placement, topk=64)
    case = case.with_extra(64, "v41_fp4" + placement).with_every_option()
    metadata, _ = sglang.get_mla_metadata()
    metadata.have_initialized = True
    metadata.tile_scheduler_metadata = int32([[0, 2, 0, 2, 0, 0, 0, 0]] * 8, "cpu")
    metadata.num_splits = int32(range(4), "cpu")
    *positional, _, _ = (arguments := case.arguments((metadata, None))).values()
    result = sglang.flash_mla_with_kvcache(*positional, use_legacy=use_legacy)
    case.check(result)
    for name in (None, "V41"):
        formats = {"kv_format": name, "extra_kv_format": None, "use_legacy": use_legacy}
        assert_same_bits(sglang.flash_mla_with_kvcache(**arguments | formats), result)


@pytest.mark.parametrize("kv_format", ["V32", "V32_NO_ROPE"])
def test_sglang_s_flag_leaves_other_formats_alone(cpu_backend, sglang, kv_format):
    case = make_sparse(cpu_backend.device, kv_format.lower()).with_each(Selection.with_holes)
    changes = {"kv_format": kv_format, "block_table": int32([[]] * 3, "cpu"), "use_legacy": True}
    case.check(sglang.flash_mla_with_kvcache(**case.arguments(case.plan()) | changes))


def test_sglang_prefill(backend, sglang):
    case = make_sparse(backend.device, "bf16", call=Prefill)
    result = sglang.flash_mla_sparse_fwd(**case.arguments(), use_legacy=True, return_log2_lse=True)
    out, max_logits, lse = result[0], *(x[..., None] * 0.6931471805599453 for x in result[1:])
    case.check((out[:, None], lse, max_logits))


def test_vllm_gets_an_object_for_any_arguments(backend):
    case = make_case(backend.device, [130, 7], h_q=8, s_q=2, causal=True)
    plan = vllm.get_mla_metadata(case.lengths, 16, 1, is_fp8_kvcache=False)
    assert plan == (vllm.FlashMLASchedMeta(), None)
    arguments = case.arguments(plan) | {"is_fp8_kvcache": False}
    case.check(vllm.flash_mla_with_kvcache(**arguments))

    plan[0].tile_scheduler_metadata, plan[0].num_splits = one_row_plan(case)
    assert_same_bits(vllm.flash_mla_with_kvcache(**arguments), case.decode(one_row_plan(case)))


def test_vllm_replays_padded_fp8_batches(backend):
    case = make_quantized(backend.device, FP8, [130, 7, 70], causal=True)

    def decode(**arguments):
        scales = {"descale_q": case.q_scale, "descale_k": case.k_scale}
        return vllm.flash_mla_with_kvcache_fp8(**arguments, **scales)

    assert_padded_batches_replay(case, vllm.get_mla_metadata_dense_fp8, decode, padding=0)


def test_vllm_replays_sparse_decode_with_uninitialised_heads(backend):
    case = make_sparse(backend.device, "v32", b=1, s_q=3, h_q=64, topk=128)
    case.q[:, :, 16:] = torch.nan
    indices, out = case.main.indices.clone(), case.nan_out()
    case.main.indices.fill_(-1)

    def step():
        return vllm.flash_mla_with_kvcache(**case.arguments(vllm.get_mla_metadata()), out=out)

    replay = replayable(step, backend.device)
    case.main.indices[:, :2] = indices[:, :2]  # the last token is padding
    lse = replay()[1]
    case.but(q=case.q[:, :, :16]).check((out[:, :, :16], lse[:, :16]))


def test_vllm_asks_whether_there_is_a_gpu(monkeypatch):
    for ask in (vllm.is_flashmla_dense_supported, vllm.is_flashmla_sparse_supported):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert ask() == (False, "flash_mla_rocm found no GPU")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        has_triton = importlib.util.find_spec("triton") is not None
        assert (ask() == (True, None)) == has_triton


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_batch_invariance(backend, engine, kind):
    if kind == "dense":
        batch = make_case(backend.device, [400, 70, 300])
    else:
        batch = make_sparse(backend.device, "v32", topk=256)

    def decode(case):
        arguments = case.arguments(case.plan())
        return engine.flash_mla_with_kvcache(**arguments, enable_batch_invariant=True)

    together = decode(batch)
    batch.check(together)
    assert_same_bits(together, batch.decode(enable_batch_invariant=True))
    assert_same_bits(decode(batch.requests(slice(2, 3))), [part[2:] for part in together])


def test_keywords_are_never_ignored(engine):
    arguments = make_case("cpu", [5]).arguments()
    for keyword in ("enable_batch_invariant", "use_legacy", "heads_per_group"):
        with pytest.raises(TypeError, match=keyword):
            engine.flash_mla_with_kvcache(**arguments, **{keyword: "yes"})


def test_the_example(no_flash_mla, capsys):
    engine_imports.main()
    assert capsys.readouterr().out == "out [2, 1, 16, 512], same for both: True\n"
