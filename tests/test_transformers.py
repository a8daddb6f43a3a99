"""Seeded transformers models give their stock logits after `enable`."""

import copy
import importlib

import pytest
import torch

from .test_deepseek_attention import YARN

INTEGRATION = "flash_mla_rocm.integrations.transformers"

VOCABULARY = 96
_GQA = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# The attention widths are the configurations' defaults: 512 + 64 cached, 128 + 64 and 128 a head.
_MLA = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 64,
    "first_k_dense_replace": 2,
}
_YARN = {"rope_parameters": YARN, "max_position_embeddings": 163_840}
MODELS = {
    "v2": ("deepseek_v2", _MLA | {"q_lora_rank": None}),
    "v3": ("deepseek_v3", _MLA | _YARN),
    "v3_halves": ("deepseek_v3", _MLA | {"rope_interleave": False}),
    "v32": ("deepseek_v32", _MLA | _YARN | {"index_topk": 24, "index_n_heads": 8}),
    "llama": ("llama", _GQA),
    "mistral": ("mistral", _GQA | {"sliding_window": None}),
    "qwen2": ("qwen2", _GQA),
    "qwen3": ("qwen3", _GQA),
}
each_family = pytest.mark.parametrize("name", ["v3", "v32", "llama"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def imported(name):
    """Not at collection, where every worker would spend many seconds on it."""
    pytest.importorskip("transformers")
    return importlib.import_module(name)


def enable(*arguments):
    return imported(INTEGRATION).enable(*arguments)


def disable(model):
    return imported(INTEGRATION).disable(model)


def seeded(name, device="cpu", dtype=torch.bfloat16, **changes):
    transformers, (model_type, options) = imported("transformers"), MODELS[name]
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(sizes | tokens | options | changes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        # Matrices keep the variance at 1, so that attention is far from uniform.
        reach = (3 / weight.shape[-1]) ** 0.5
        low, high = (-reach, reach) if weight.ndim == 2 else (0.5, 1.5)
        weight.copy_(torch.empty(weight.shape).uniform_(low, high, generator=generator))
    return model.to(device)


def padded(paddings, columns, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, VOCABULARY, (len(paddings), columns), generator=generator)
    mask = (torch.arange(columns) >= torch.tensor(paddings)[:, None]).long()
    return (ids * mask).to(device), mask.to(device)


def logits(model, ids, mask, steps):
    """The logits of the real tokens, when the columns are fed `steps` at a time."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, end, parts = None, 0, []
    for step in steps:
        start, end = end, end + step
        result = model(
            ids[:, start:end], mask[:, :end], positions[:, start:end], past_key_values=cache
        )
        cache = result.past_key_values
        parts.append(result.logits)
    return torch.cat(parts, dim=1)[mask.bool()].float()


def error(actual, exact):
    return float((actual - exact).norm() / exact.norm())


def replay_the_indexer(exact_model, others):
    """Makes `others` select as `exact_model` did: a near tie would hide every other error."""
    for number, layer in enumerate(exact_model.model.layers):
        chosen = []
        layer.self_attn.indexer.register_forward_hook(lambda _, __, out, c=chosen: c.append(out))
        for other in others:
            other.model.layers[number].self_attn.indexer.register_forward_hook(
                lambda *_, c=chosen, turn=iter(range(1000)): c[next(turn)]  # noqa: B008
            )


def check_logits(stock, ids, mask, steps, kv_format="auto"):
    """Against float32, we may be half as far again as the stock 16-bit model, plus FP8's error."""
    exact_model, ours = copy.deepcopy(stock).float(), enable(copy.deepcopy(stock), kv_format)
    if stock.config.model_type == "deepseek_v32":
        replay_the_indexer(exact_model, [stock, ours])
    exact = logits(exact_model, ids, mask, steps)
    allowed = 1.5 * error(logits(stock, ids, mask, steps), exact)
    allowed += 2**-4 * (kv_format == "fp8")  # the unit roundoff of e4m3
    assert error(logits(ours, ids, mask, steps), exact) < allowed < 0.12


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_a_chunk_and_decode_steps(name, device):
    # The last request has only padding in the first step, and some in the second.
    ids, mask = padded([0, 17, 62], 70, device)
    check_logits(seeded(name, device), ids, mask, [60, 6, 1, 1, 1, 1])


@pytest.mark.parametrize("name", ["v2", "v3", "v32"])
def test_an_fp8_cache(name, device):
    ids, mask = padded([0, 17], 68, device)
    model = seeded(name, device)
    check_logits(copy.deepcopy(model), ids, mask, [60, 6, 1, 1], "fp8")
    pages = enable(model, "fp8")(ids, mask).past_key_values.layers[0].buffers["latents"]
    assert (pages.dtype, pages.shape[-1]) == (torch.uint8, 656)


@each_family
def test_float16(name, device):
    check_logits(seeded(name, device, torch.float16), *padded([0, 5], 32, device), [30, 1, 1])


@each_family
def test_the_triton_kernels(name, portable_backend):
    device = portable_backend.device
    model = seeded(name, device, num_hidden_layers=1)
    check_logits(model, *padded([0, 2], 6, device), [3, 2, 1])


def test_the_indexer_selects_as_it_does_in_the_stock_model(device):
    """In a first layer its inputs are the same bits, so its choice must be the same."""
    model, (ids, mask) = seeded("v32", device, num_hidden_layers=1), padded([0, 3], 260, device)
    chosen = []
    indexer = model.model.layers[0].self_attn.indexer
    indexer.register_forward_hook(lambda _, __, out: chosen.append(out[:, -1].sort().values))
    steps = [250, 5, 1, 1, 1, 1, 1]
    logits(model, ids, mask, steps)
    logits(enable(model), ids, mask, steps)
    assert torch.equal(torch.stack(chosen[: len(steps)]), torch.stack(chosen[len(steps) :]))


@each_family
def test_the_cache_grows_without_losing_tokens(name, device):
    check_logits(seeded(name, device), *padded([1], 259, device), [254, 1, 1, 1, 1, 1])


@each_family
def test_decode_neither_moves_nor_expands_the_cache(name, device, monkeypatch):
    model, (ids, _) = enable(seeded(name, device)), padded([0, 0], 70, device)
    cache = model(ids[:, :60]).past_key_values

    def addresses():
        return [x.data_ptr() for layer in cache.layers for x in layer.buffers.values()]

    before = addresses()
    monkeypatch.delattr(f"{INTEGRATION}.mla._expanded")
    for column in range(60, 70):
        model(ids[:, column, None], past_key_values=cache)
        assert addresses() == before
    assert before and cache.get_seq_length() == 70


@pytest.mark.parametrize("name", ["v3", "llama"])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"prefill_chunk_size": 8}, {"prompt_lookup_num_tokens": 3}],
    ids=["greedy", "no_cache", "chunked", "speculative"],
)
def test_generate_picks_what_the_stock_model_ranks_first(name, options, device):
    stock = seeded(name, device)
    ids, mask = padded([0] if "prompt_lookup_num_tokens" in options else [0, 7], 20, device)
    ids[0, 10:] = ids[0, :10].clone()  # gives the lookup something to propose
    tokens = enable(copy.deepcopy(stock)).generate(
        ids, attention_mask=mask, max_new_tokens=6, do_sample=False, **options
    )
    mask = torch.cat([mask, torch.ones_like(tokens[:, 20:])], dim=1)
    exact = stock.float()(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 19:-1]
    picked = exact.gather(2, tokens[:, 20:, None])[..., 0]
    assert (exact.amax(2) - picked).max() < 0.1  # a near tie, among logits of deviation 1


@pytest.mark.parametrize("name", ["v3", "llama"])
def test_beam_search_scores_its_sequences_as_the_stock_model_does(name, device):
    stock, (ids, mask) = seeded(name, device), padded([0, 7], 20, device)
    result = enable(copy.deepcopy(stock)).generate(
        ids,
        attention_mask=mask,
        max_new_tokens=6,
        num_beams=3,
        output_scores=True,
        return_dict_in_generate=True,
    )
    tokens = result.sequences
    mask = torch.cat([mask, torch.ones_like(tokens[:, 20:])], dim=1)
    exact = stock.float()(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 19:-1]
    scores = exact.log_softmax(2).gather(2, tokens[:, 20:, None]).mean((1, 2))
    torch.testing.assert_close(result.sequences_scores, scores, atol=0.05, rtol=0)


@each_family
def test_a_failed_step_or_a_crop_leaves_the_cache_as_it_was(name):
    model, (ids, _) = enable(seeded(name)), padded([0, 0], 12)
    with torch.inference_mode():
        cache = model(ids[:, :8]).past_key_values
    expected = model(ids[:, 8:9], past_key_values=cache).logits
    cache.crop(-1)
    hook = model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(ids[:, 9:], past_key_values=cache)
    hook.remove()
    assert torch.equal(model(ids[:, 8:9], past_key_values=cache).logits, expected)


@each_family
def test_the_decoder_takes_its_cache_under_either_name(name):
    decoder, (ids, _) = enable(seeded(name)).model, padded([0], 9)
    cache = decoder(ids[:, :8]).past_key_values
    expected = decoder(ids[:, 8:], past_key_values=cache).last_hidden_state
    cache.crop(-1)
    assert torch.equal(decoder(ids[:, 8:], cache=cache).last_hidden_state, expected)
    assert cache.get_seq_length() == 9


@each_family
def test_disable_restores_the_model_and_no_copy_of_it(name):
    model, (ids, _) = seeded(name), padded([0], 12)
    before, keys = model(ids).logits, list(model.state_dict())
    twin = copy.deepcopy(enable(enable(model)))
    assert list(model.state_dict()) == keys
    switched = model(ids).logits
    assert torch.equal(disable(disable(model))(ids).logits, before)
    assert not any("forward" in vars(module) for module in model.modules())
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(twin(ids).logits, switched)


def _wrap_a_projection(model):
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    return model


def _patch_a_layer(model):
    attention = model.model.layers[1].self_attn
    attention.forward = attention.forward
    return model


def _offload_a_layer(model):
    model.model.layers[1].to("meta")
    return model


@pytest.mark.parametrize(
    ("make", "kv_format", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "auto", "must be built on .* got Linear"),
        (lambda: seeded("llama").float(), "auto", "bfloat16 or float16"),
        (lambda: seeded("llama"), "fp8", "no latents"),
        (lambda: seeded("llama"), "int4", "'auto' or 'fp8'"),
        (lambda: seeded("mistral", sliding_window=8), "auto", "sliding_window=8"),
        (lambda: seeded("v3", kv_lora_rank=64), "fp8", "kv_lora_rank"),
        (lambda: _wrap_a_projection(seeded("v3")), "auto", "kv_b_proj"),
        (lambda: _patch_a_layer(seeded("llama")), "auto", "another library"),
        (lambda: _offload_a_layer(seeded("llama")), "auto", "one device"),
    ],
)
def test_an_unsupported_model_is_refused_and_untouched(make, kv_format, message):
    model = make()
    before = [vars(module).get("forward") for module in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        enable(model, kv_format)
    assert [vars(module).get("forward") for module in model.modules()] == before


def test_unsupported_modes_are_refused():
    model, (ids, mask) = seeded("v3"), padded([0, 2], 6)
    stock_cache = model(ids).past_key_values
    cache = enable(model)(ids, mask).past_key_values
    ones = torch.ones(2, 12)
    for message, call in {
        "pad on the left": lambda: model(ids, mask.flip(1)),
        "padding mask of shape": lambda: model(ids, torch.ones(2, 1, 6, 6)),
        "must not change": lambda: model(ids, ones, past_key_values=cache),
        "holds 2 requests": lambda: model(ids[:1], past_key_values=cache),
        "passed once.*got memory": lambda: model(ids, memory=cache),
        "filled by stock": lambda: model(ids, past_key_values=stock_cache),
        "output_attentions": lambda: model(ids, output_attentions=True),
        "is_causal": lambda: model(ids, is_causal=False),
        "packed": lambda: model(ids, position_ids=torch.arange(6)[None] % 3, use_cache=False),
        "at least one token": lambda: model(ids[:, :0]),
        "StaticCache": lambda: model.generate(ids, max_new_tokens=1, cache_implementation="static"),
        "no_grad": torch.enable_grad()(lambda: model(ids)),
        "model.eval": lambda: copy.deepcopy(model).train()(ids),
        "'fp8'.*start a new cache": lambda: enable(model, "fp8")(ids, past_key_values=cache),
        "stock attention cannot read": lambda: disable(model)(ids, past_key_values=cache),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert cache.get_seq_length() == 6
