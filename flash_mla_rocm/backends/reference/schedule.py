"""The definition of a plan. The schedulers of the other backends give the same integers.

Requests lie end to end on a line. Each takes `request_cost` units and then one unit for each of
its tiles (an empty request has one tile). The line is cut every `share` units, and row `p` of the
plan holds the cuts on both sides of part `p`, each as (request, tile). The end is exclusive.
"""

import torch

from ...params import TILE_TOKENS, ScheduleParams


def schedule(params: ScheduleParams) -> None:
    parts, request_cost = params.sharing
    tiles = ((params.lengths.long() + TILE_TOKENS - 1) // TILE_TOKENS).clamp(min=1)
    starts = torch.cat([tiles.new_zeros(1), (tiles + request_cost).cumsum(0)])
    total = starts[-1]
    share = ((total + parts - 1) // parts).clamp(min=1)

    cuts = torch.minimum(torch.arange(parts + 1, device=tiles.device) * share, total)
    request = torch.searchsorted(starts, cuts, right=True) - 1
    tile = (cuts - starts[request] - request_cost).clamp(min=0)
    params.plan.zero_()
    params.plan[:, :4] = torch.stack([request[:-1], tile[:-1], request[1:], tile[1:]], dim=1)

    first_part = (starts[:-1] + request_cost) // share
    last_part = (starts[1:] - 1) // share
    params.num_splits[0] = 0
    params.num_splits[1:] = (last_part - first_part + 1).cumsum(0)
