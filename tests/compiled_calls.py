"""Every traceable call, as a function of tensors whose first axis or batch grows with `b`."""

import torch

import flash_mla_rocm as mla

PAGES, PAGE_SIZE, HEADS = 7, 16, 4
FP8 = torch.float8_e4m3fn
CALLS = {}


class Inputs:
    def __init__(self, b, device):
        self.b, self.device = b, device
        self.generator = torch.Generator().manual_seed(b)

    def floats(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def ints(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).int().to(self.device)

    def steps(self, step, count=None):
        count = self.b + 1 if count is None else count
        return torch.arange(count, dtype=torch.int32, device=self.device) * step

    def bytes(self, *shape):
        return self.floats(*shape, dtype=FP8).view(torch.uint8)

    def paging(self):
        return self.ints(0, PAGES, self.b, 9), self.ints(2, 9 * PAGE_SIZE, self.b)

    def query(self, width=576):
        return self.floats(self.b, 2, HEADS, width)

    def latents(self):
        return self.floats(PAGES, PAGE_SIZE, 1, 576)

    def byte_latents(self):
        return self.bytes(PAGES, PAGE_SIZE, 1, 576)

    def slots(self, *shape):
        return self.ints(-1, PAGES * PAGE_SIZE, *shape)

    def state(self, *states):
        shape = self.b, *states, HEADS
        return self.floats(*shape, 32), self.floats(*shape, dtype=torch.float32)

    def tokens(self):
        return self.floats(self.b, 2, 32), self.floats(self.b, 2, 32), self.steps(3, self.b)

    def aiter_caches(self, shuffled):
        values = (2, 32, 8) if shuffled else (32, PAGE_SIZE)
        return self.floats(PAGES, 2, 4, PAGE_SIZE, 8), self.floats(PAGES, 2, *values)


def takes(inputs):
    def register(function):
        CALLS[function.__name__] = function, lambda b, device: inputs(Inputs(b, device))
        return function

    return register


@takes(lambda x: (x.query(), x.latents(), *x.paging()))
def dense(q, cache, table, lengths):
    plan = mla.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    return *plan, *mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan, causal=True)


@takes(lambda x: (x.query(512), x.query(64), x.latents(), *x.paging(), x.query(512)))
def two_parts_into_out(q_nope, q_pe, cache, table, lengths, out):
    rest = cache, table, lengths, 512, *mla.get_mla_metadata(), 0.05
    return mla.flash_mla_with_kvcache_q_nope_pe(q_nope, q_pe, *rest, out=out)


@takes(lambda x: (x.query(), x.byte_latents(), *x.paging(), x.floats(x.b, dtype=torch.float32)))
def eight_bits(q, cache, table, lengths, scales):
    rest = cache, table, lengths, 512, *mla.get_mla_metadata_dense_fp8(lengths, 2 * HEADS, 1)
    parts, named = (q[..., :512], q[..., 512:]), {"kv_cache_dtype": "fp8_e4m3"}
    return (
        *mla.flash_mla_with_kvcache_fp8(q, *rest, descale_q=0.5, descale_k=scales),
        *mla.flash_mla_with_kvcache_fp8_with_cat(*parts, *rest, descale_q=scales),
        *mla.flash_mla_with_kvcache_quantization(q, *rest, k_scale=2, **named),
        *mla.flash_mla_with_kvcache_quantization_q_nope_pe(*parts, *rest, **named),
    )


@takes(lambda x: (x.query(), x.latents(), *x.paging(), x.ints(0, 99, x.b, 2, 70), x.floats(HEADS)))
def sparse(q, cache, table, lengths, positions, sink):
    packed = mla.quantize_k_cache(cache, mla.KVFormat.V32)
    plan = mla.get_mla_decoding_metadata(lengths, 2 * HEADS, 1, HEADS, True, positions.shape[2])
    options = {"indices": mla.topk_to_slots(positions, table, PAGE_SIZE), "attn_sink": sink}
    results = mla.flash_mla_with_kvcache(
        q, packed, None, None, 512, *plan, topk_length=lengths, kv_format="v32", **options
    )
    return *plan, *results


@takes(lambda x: (x.floats(x.b, 3, 1, 512),))
def padded_pages(cache):
    packed = mla.quantize_k_cache(cache, "v4")
    return packed, mla.dequantize_k_cache(packed)


@takes(lambda x: (x.floats(x.b, HEADS, 576), x.floats(99, 1, 576), x.slots(x.b, 1, 70)))
def sparse_prefill(q, kv, indices):
    bare = mla.flash_mla_sparse_fwd(q, kv, indices, 0.1, return_log2_lse=False)
    return *mla.flash_mla_sparse_fwd(q, kv, indices, 0.05), *bare


@takes(lambda x: (x.query(), x.latents(), x.query(512), x.steps(2), x.ints(0, PAGES, 2 * x.b)))
def aiter(q, cache, out, starts, ids):
    arguments = q.flatten(0, 1), cache, out.flatten(0, 1), starts, starts, ids, ids[::2] + 1, 2
    first = mla.mla_decode_fwd(*arguments, PAGE_SIZE)
    return first[0].clone(), first[1], *mla.mla_decode_fwd(*arguments, PAGE_SIZE, return_lse=True)


@takes(lambda x: (x.floats(x.b, 576), x.byte_latents(), x.steps(3, x.b)))
def write_latents(tokens, cache, slots):
    return (mla.concat_and_cache_mla(tokens[:, :512], tokens[:, 512:], cache, slots, "fp8", 0.5),)


@takes(lambda x: (x.floats(5 * x.b, 2, 96), x.steps(5)))
def varlen(qkv, starts):
    q, kv = qkv[..., :32], qkv[..., 32:]
    return (
        *mla.flash_attn_varlen_func(q, q, kv, starts, starts, q.shape[0], 5, causal=True),
        *mla.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, 32),
        *mla.flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 5, 5, 32),
    )


@takes(lambda x: (x.query(32), x.floats(2, PAGES, PAGE_SIZE, 2, 32), *x.paging(), *x.tokens()))
def hygon(q, cache, table, lengths, key, value, slots):
    mla.reshape_and_cache_flash(key, value, cache[0], cache[1], slots, "auto")
    out, views = torch.empty_like(q), (cache[0].transpose(1, 2), cache[1].permute(0, 2, 3, 1))
    mla.paged_attention(out, q, *views, None, table, lengths, k_scale=0.5)
    return (out,)


@takes(lambda x: (x.floats(x.b, HEADS, 32), *x.aiter_caches(True), *x.paging(), *x.tokens()))
def pa_fwd(q, keys, values, table, lengths, key, value, slots):
    mla.reshape_and_cache(key, value, keys, values, slots, "auto", asm_layout=True)
    arguments = q, keys, values, table, lengths, table.stride(0)
    return mla.pa_fwd_asm(*arguments), mla.pa_fwd(*arguments, out_=torch.empty_like(q))


@takes(lambda x: (x.floats(x.b, HEADS, 32), *x.aiter_caches(False), *x.paging()))
def pa_fwd_naive(q, *paged):
    return (mla.pa_fwd_naive(q, *paged, None, None, 0, 2, 0.2, 1.0, 1.0, PAGE_SIZE, 0),)


@takes(lambda x: (*x.tokens(), x.bytes(PAGES, 2, 2, PAGE_SIZE, 16), x.bytes(PAGES, 2, 32, 16)))
def write_with_scales(key, value, slots, *caches):
    scales = [key.new_ones((2, PAGES * PAGE_SIZE), dtype=torch.float32) for _ in caches]
    mla.reshape_and_cache_with_pertoken_quant(key, value, *caches, *scales, slots, False)
    return scales


@takes(lambda x: (*x.state(), *x.state(6)))
def merges(v, s, several_v, several_s):
    other_v, other_s = mla.merge_states(several_v, several_s)
    mla.merge_state_in_place(v, s, other_v, other_s)
    out = torch.empty_like(v)
    mla.merge_attn_states(out, v, s.T, other_v, other_s.T)
    return out, *mla.merge_state(v, s, other_v, other_s)
