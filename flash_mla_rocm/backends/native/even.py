"""Cuts for sparse decode in which every query has the same number of tiles.

The plan's line cuts such a batch anywhere, so nearly every part begins two pieces and leaves both
to the combine. Cuts between the queries, or at the same places in each, are worth some idle time.
"""

from ...params import TILE_TOKENS, Sharing, SparseDecodeParams

# Estimates, in tiles, of what a part's second piece costs, and with the combine.
_SECOND_PIECE, _SPLITTING = 2, 5


def evened(params: SparseDecodeParams) -> SparseDecodeParams:
    """The same call, with such cuts in place of its plan where they are quicker."""
    if not params.split or any(each.lengths is not None for each in params.selections):
        return params
    parts, request_cost = params.sharing
    requests = params.out.shape[0] * params.out.shape[1]
    tiles = max(-(-sum(each.indices.shape[2] for each in params.selections) // TILE_TOKENS), 1)
    pieces = min(max(parts // requests, 1), tiles)

    on_the_line = requests * (tiles + request_cost) / parts
    longest = -(-requests // parts) * (-(-tiles // pieces) + request_cost)
    if longest - on_the_line > min(_SECOND_PIECE if pieces > 1 else _SPLITTING, on_the_line / 4):
        return params
    if pieces == 1:
        return params._replace(split=False)
    # This cost rounds a query up to a whole number of shares.
    return params._replace(sharing=Sharing(requests * pieces, -tiles % pieces), plan=None)
