"""Cuts for calls whose tiles the host can count: sparse queries of one length, and short tables.

The plan's line cuts such a batch anywhere, so nearly every part begins two pieces and leaves both
to the combine. Cuts between the queries, or at the same places in each, are worth some idle time.
"""

from ...params import TILE_TOKENS, MlaDecodeParams, Sharing, SparseDecodeParams

# Estimates, in tiles, of what a part's second piece costs, and with the combine.
_SECOND_PIECE, _SPLITTING = 2, 5
_FEW_TILES = 4


def _too_short_to_split(requests: int, tiles: int, parts: int) -> bool:
    """Whether splitting requests of at most `tiles` would save less than two tiles' time."""
    return tiles <= _FEW_TILES and tiles - max(requests * tiles / parts, 1) < 2


def table_tiles(params: MlaDecodeParams) -> int:
    """The most that a request can have."""
    return -(-params.block_table.shape[1] * params.cache.data.shape[1] // TILE_TOKENS)


def unsplit_if_short(params: MlaDecodeParams) -> MlaDecodeParams:
    if _too_short_to_split(len(params.lengths), table_tiles(params), params.sharing.parts):
        return params._replace(split=False)
    return params


def evened(params: SparseDecodeParams) -> SparseDecodeParams:
    """The same call, with such cuts in place of its plan where they are quicker."""
    if any(each.lengths is not None for each in params.selections):
        return params
    parts, request_cost = params.sharing
    requests = params.out.shape[0] * params.out.shape[1]
    tiles = listed_tiles(params)
    if params.cutting and params.cutting.pieces(tiles) == 2 and 2 * requests <= parts:
        # The same halves, and so the same bits, with no kernel to list them.
        return _in_pieces(params._replace(split=True, cutting=None), requests, tiles, 2)
    if not params.split:
        return params
    if _too_short_to_split(requests, tiles, parts):
        return params._replace(split=False)
    pieces = min(max(parts // requests, 1), tiles)

    on_the_line = requests * (tiles + request_cost) / parts
    longest = -(-requests // parts) * (-(-tiles // pieces) + request_cost)
    if longest - on_the_line > min(_SECOND_PIECE if pieces > 1 else _SPLITTING, on_the_line / 4):
        return params
    if pieces == 1:
        return params._replace(split=False)
    return _in_pieces(params, requests, tiles, pieces)


def _in_pieces(
    params: SparseDecodeParams, requests: int, tiles: int, pieces: int
) -> SparseDecodeParams:
    return params._replace(sharing=pieces_sharing(requests, tiles, pieces), plan=None)


def pieces_sharing(requests: int, tiles: int, pieces: int) -> Sharing:
    # This cost rounds a query up to a whole number of shares.
    return Sharing(requests * pieces, -tiles % pieces)


def listed_tiles(params: SparseDecodeParams) -> int:
    """Of each query, if its lists have no lengths."""
    return max(-(-sum(each.indices.shape[2] for each in params.selections) // TILE_TOKENS), 1)
