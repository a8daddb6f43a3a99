"""Switches one model's attention, by giving its modules a `forward` of their own."""

from collections import defaultdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache

from ... import checks
from . import gqa, mla
from .cache import Storage, make_paged
from .step import Step

Model = TypeVar("Model", bound=nn.Module)

_ATTENTION = {
    "DeepseekV2Model": mla,
    "DeepseekV3Model": mla,
    "DeepseekV32Model": mla,
    "LlamaModel": gqa,
    "MistralModel": gqa,
    "Qwen2Model": gqa,
    "Qwen3Model": gqa,
}


def enable(model: Model, kv_format: str = "auto") -> Model:
    """Makes `model` attend over a paged cache with this library, and returns it.

    The weights, the configuration and other models are untouched, and so is `model` on an error.

    Args:
        model: a bfloat16 or float16 DeepSeek-V2, V3, V3.2, Llama, Mistral, Qwen2 or Qwen3.
        kv_format: `"auto"` caches in the model's dtype; `"fp8"` packs DeepSeek's latent cache.
    """
    decoder = _decoder(model)
    attentions = [layer.self_attn for layer in decoder.layers]
    family = _ATTENTION[type(decoder).__name__]
    if kv_format not in ("auto", "fp8"):
        raise ValueError(f"kv_format must be 'auto' or 'fp8', got {kv_format!r}")
    if family is mla:
        _check_mla(attentions, kv_format)
    else:
        _check_gqa(decoder.config, kv_format)
    _check_placement(decoder, attentions)
    _storage(decoder, kv_format)

    decoder.forward = _Replacement(_decoder_forward, decoder, kv_format)
    for attention in attentions:
        attention.forward = _Replacement(family.forward, attention)
    return model


def disable(model: Model) -> Model:
    """Gives `model` its stock attention back, if it was switched, and returns it."""
    for module in _checked_module(model).modules():
        if isinstance(vars(module).get("forward"), _Replacement):
            del module.forward
    return model


class _Replacement(partial):
    """A `forward` of ours. Unlike a closure, it follows its module through `copy.deepcopy`."""


def _checked_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    return model


def _decoder(model: object) -> Any:
    decoder = getattr(_checked_module(model), "base_model", model)
    kind = type(decoder)
    if kind.__name__ not in _ATTENTION:
        raise TypeError(f"model must be built on {', '.join(_ATTENTION)}; got {kind.__name__}")
    if not kind.__module__.startswith("transformers.models."):
        raise TypeError(
            f"model must use transformers' own {kind.__name__}, got one from {kind.__module__}: "
            "load it without trust_remote_code"
        )
    return decoder


def _check_mla(attentions: list[Any], kv_format: str) -> None:
    for attention in attentions:
        projection = attention.kv_b_proj
        if type(projection) is not nn.Linear or projection.weight.element_size() < 2:
            raise TypeError(
                "kv_b_proj must be a plain 16-bit Linear, since its weight is absorbed, got "
                f"{type(projection).__name__}: dequantise it, or merge its adapter"
            )
        widths = attention.kv_lora_rank, attention.qk_rope_head_dim
        if kv_format == "fp8" and widths != mla.PACKED_WIDTHS:
            raise ValueError(
                f"kv_format='fp8' needs a kv_lora_rank and qk_rope_head_dim of "
                f"{mla.PACKED_WIDTHS}, got {widths}"
            )


def _check_gqa(config: Any, kv_format: str) -> None:
    if kv_format != "auto":
        raise ValueError(f"kv_format must be 'auto' for {config.model_type}: it has no latents")
    if window := getattr(config, "sliding_window", None):
        raise ValueError(f"model must have no sliding window, got sliding_window={window}")


def _check_placement(decoder: Any, attentions: list[Any]) -> None:
    devices = {str(weight.device) for weight in decoder.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(f"model must have its weights on one device, got {sorted(devices)}")
    for module in (decoder, *attentions):
        own = vars(module).get("forward")
        if own is not None and not isinstance(own, _Replacement):
            raise ValueError(
                f"another library has replaced the forward of {type(module).__name__}: "
                "load the model without offloading or patches"
            )


def _storage(decoder: Any, kv_format: str) -> Storage:
    """Read at each step, since a model can be moved or cast after the switch."""
    weight = decoder.embed_tokens.weight
    if weight.dtype not in checks.HALF_DTYPES:
        raise TypeError(
            f"model must be bfloat16 or float16, got {weight.dtype}: "
            "load it with dtype=torch.bfloat16"
        )
    return Storage(kv_format, weight.dtype, weight.device)


def _check_mode(decoder: Any, options: dict[str, Any]) -> None:
    if decoder.training:
        raise RuntimeError("flash_mla_rocm is for inference: call model.eval(), or disable(model)")
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in decoder.parameters()):
        raise RuntimeError(
            "flash_mla_rocm has no backward pass: call the model under torch.no_grad()"
        )
    if options.get("output_attentions", decoder.config.output_attentions):
        raise ValueError("output_attentions must be False: the kernels never form the weights")
    if options.get("is_causal", getattr(decoder.config, "is_causal", True)) is False:
        raise ValueError("is_causal must be True: bidirectional attention is not supported")
    if options.get("cu_seq_lens_q") is not None:
        raise ValueError("cu_seq_lens_q must be None: pass a left-padded batch, not a packed one")
    for name, value in options.items():
        if isinstance(value, Cache):
            raise ValueError(
                f"a cache must be passed once, as past_key_values or cache: got {name}"
            )


def _no_mask(decoder: Any, tokens: Tensor) -> object:
    """What transformers takes for a finished mask, so that it builds none."""
    if hasattr(decoder.layers[0].self_attn, "indexer"):
        return defaultdict(lambda: None)  # by the type of layer
    return tokens.new_empty(len(tokens), 1, tokens.shape[1], 0)


def _decoder_forward(
    decoder: Any,
    kv_format: str,
    input_ids: Tensor | None = None,
    attention_mask: object = None,
    position_ids: Tensor | None = None,
    past_key_values: Cache | None = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **options: Any,
) -> Any:
    """The stock `forward`, with a `Step` for the layers in place of a mask."""
    if past_key_values is None:
        past_key_values = options.pop("cache", None)  # its name from transformers 5.24 on
    _check_mode(decoder, options)
    tokens = inputs_embeds if input_ids is None else input_ids
    if tokens is None or tokens.ndim < 2 or not tokens.numel():
        raise ValueError("input_ids or inputs_embeds must hold a batch of at least one token")
    b, s = tokens.shape[:2]
    if use_cache is None:
        use_cache = decoder.config.use_cache
    # Attention reads the pages even when the caller keeps no cache.
    cache = DynamicCache() if past_key_values is None else past_key_values
    if use_cache:
        past_key_values = cache
    elif past_key_values is None and attention_mask is None and position_ids is not None:
        if (position_ids.diff() != 1).any():  # which transformers reads as packed sequences
            raise ValueError("position_ids must be consecutive: packed batches are not supported")
    make_paged(cache, len(decoder.layers), _storage(decoder, kv_format))
    step = Step(cache, b, s, attention_mask)

    result = type(decoder).forward(
        decoder,
        input_ids,
        _no_mask(decoder, tokens),
        position_ids,
        past_key_values,
        inputs_embeds=inputs_embeds,
        use_cache=use_cache,
        paged_step=step,
        **options,
    )
    step.commit()
    return result
