"""Attention in float64, sharing no code with the library.

`attend` is the definition. A kind of call only adds a way to gather the tokens that it sees.
"""

import torch

_GROUP_ELEMENTS = 2**24  # of the largest float64 temporary, unless one request is larger


def attend(q, keys, visible, scale, d_v, cap=0.0, adjust=None):
    """Attends `q [n, s_q, h_q, d]` to the `visible [n, s_q, t]` of `keys [n, t, h_kv, d]`.

    Returns `out [n, s_q, h_q, d_v]`, the natural `lse [n, h_q, s_q]` and the largest scores in
    that shape; 0, +inf and -inf for a row that sees nothing. A key that no query sees may hold
    anything. `adjust` changes the scores, as `[n, s_q, h_q, t]`, after the cap.
    """
    keys = keys.double().masked_fill(~visible.any(1)[:, :, None, None], 0)
    grouped = q.double().unflatten(2, (keys.shape[2], -1))
    scores = torch.einsum("nshgd,nthd->nshgt", grouped, keys) * scale
    if cap:
        scores = cap * (scores / cap).tanh()
    if adjust:
        scores = adjust(scores.flatten(2, 3)).view(scores.shape)
    scores.masked_fill_(~visible[:, :, None, None], -torch.inf)
    lse = scores.logsumexp(-1).masked_fill(~visible.any(2)[:, :, None, None], torch.inf)
    weights = (scores - lse[..., None]).exp()
    out = torch.einsum("nshgt,nthd->nshgd", weights, keys[..., :d_v])
    return out.flatten(2, 3), *(x.flatten(2, 3).transpose(1, 2) for x in (lse, scores.amax(-1)))


def gather_pages(cache, table, lengths, tokens):
    """The first `tokens` keys of each request, `[n, tokens, h_kv, d]`, and which of them exist."""
    position = torch.arange(tokens, device=cache.device)
    page = table.long()[:, position // cache.shape[1]]
    exists = (position < lengths[:, None]) & (page >= 0)
    return cache[page * exists, position % cache.shape[1]], exists


def causal_mask(lengths, s_q, tokens):
    """`[n, s_q, tokens]`, aligned so that the last query sees the last token."""
    last_seen = lengths[:, None] - s_q + torch.arange(s_q, device=lengths.device)
    return torch.arange(tokens, device=lengths.device) <= last_seen[:, :, None]


def dense_decode(q, cache, table, lengths, d_v, scale, causal, cap=0.0):
    b, s_q, h_q, d = q.shape
    out = q.new_zeros((b, s_q, h_q, d_v), dtype=torch.float64)
    lse = q.new_full((b, h_q, s_q), torch.inf, dtype=torch.float64)
    per_token = max(cache.shape[2] * d, s_q * h_q)
    for group, tokens in _similar_lengths(lengths, per_token, s_q * h_q * d):
        keys, exists = gather_pages(cache, table[group], lengths[group], tokens)
        visible = exists[:, None].expand(-1, s_q, -1)
        if causal:
            visible = visible & causal_mask(lengths[group], s_q, tokens)
        out[group], lse[group], _ = attend(q[group], keys, visible, scale, d_v, cap)
    return out, lse


def gather_slots(cache, indices, lengths):
    """The keys that `indices [n, topk]` name, `[n, topk, h_kv, d]`, and which of them count."""
    tokens = cache.flatten(0, 1)
    counts = (indices >= 0) & (indices < len(tokens))
    if lengths is not None:
        counts &= torch.arange(indices.shape[1], device=indices.device) < lengths[:, None]
    return tokens[indices.long() * counts], counts


def sparse_attention(q, selections, scale, d_v, sink):
    """`attend` for selections of `(cache, indices [b, s_q, topk], lengths [b] or None)`."""
    b, s_q, h_q, d = q.shape
    queries = q.flatten(0, 1)[:, None]
    lists = [
        (cache, indices.flatten(0, 1), None if lengths is None else lengths.repeat_interleave(s_q))
        for cache, indices, lengths in selections
    ]
    per_query = sum(cache.shape[2] * indices.shape[1] for cache, indices, _ in lists) + h_q
    results = []
    for group in torch.arange(b * s_q, device=q.device).split(
        _GROUP_ELEMENTS // per_query // d + 1
    ):
        gathered = [
            gather_slots(cache, indices[group], None if lengths is None else lengths[group])
            for cache, indices, lengths in lists
        ]
        keys, visible = (torch.cat(parts, 1) for parts in zip(*gathered, strict=True))
        results.append(attend(queries[group], keys, visible[:, None], scale, d_v))
    out, lse, largest = (torch.cat(parts) for parts in zip(*results, strict=True))
    out, lse, largest = out.view(b, s_q, h_q, d_v), lse.view(b, s_q, h_q), largest.view(b, s_q, h_q)
    if sink is not None:
        out = _sunk(out, lse, sink)
    return out, lse.transpose(1, 2), largest.transpose(1, 2)


def paged_request(q, keys, values, exists, options):
    """`out [s_q, h_q, d_v]` and `lse [h_q, s_q]` of a request whose values are not its keys.

    `options` has the fields of `paged_cases.Options`.
    """
    (s_q, h_q, _), length, d_v = q.shape, len(keys), values.shape[2]
    if not s_q or not length:
        out = q.new_zeros((s_q, h_q, d_v), dtype=torch.float64)
        return out, out.new_full((h_q, s_q), torch.inf)
    positions = torch.arange(length - s_q, length, device=q.device)
    behind = positions[:, None] - torch.arange(length, device=q.device)
    visible = exists & (behind >= (0 if options.causal else -s_q))
    if options.window_left >= 0:
        visible &= behind <= options.window_left
    if options.window_right >= 0:
        visible &= -behind <= options.window_right
    if options.shown:
        visible &= options.shown(s_q, length).to(q.device)

    def adjust(scores):
        if options.slopes is not None:
            scores = scores - options.slopes.double()[:, None] * behind.abs()[:, None]
        return options.rescored(scores, behind[:, None]) if options.rescored else scores

    # `attend` takes a value from the front of its key, where this query has zeros.
    padded = torch.nn.functional.pad(q, (d_v, 0))[None]
    tokens = torch.cat([values, keys], -1)[None]
    out, lse, _ = attend(padded, tokens, visible[None], options.scale, d_v, options.cap, adjust)
    if options.sinks is not None:
        out = _sunk(out, lse.mT, options.sinks)
    return out[0], lse[0]


def _sunk(out, lse, sink):
    """`out [..., h_q, d_v]` with a key of logit `sink [h_q]` and value 0 beside the others."""
    return out * (lse - sink.double()).sigmoid().masked_fill(lse == torch.inf, 0)[..., None]


def _similar_lengths(lengths, elements_per_token, elements_per_request):
    """Yields the non-empty requests in groups that fit in memory, with each group's longest."""
    descending, order = lengths.sort(descending=True)
    descending = descending.tolist()
    first = 0
    while first < len(descending) and descending[first] > 0:
        elements = max(descending[first] * elements_per_token, elements_per_request)
        count = max(_GROUP_ELEMENTS // elements, 1)
        yield order[first : first + count], descending[first]
        first += count
