"""Integers that nobody would put in a table, a length, an index, a slot or a plan."""

import torch

_EDGES = [-(2**31), -(2**31) + 1, -2, -1, 0, 1, 2**15, 2**16, 2**24, 2**30, 2**31 - 64, 2**31 - 1]


def with_garbage(tensor, seed, share=0.5):
    """A copy in which about `share` of the entries are extreme, arbitrary, or nearly right."""
    generator = torch.Generator().manual_seed(seed)

    def below(bound):
        return torch.randint(bound, tensor.shape, generator=generator)

    kinds = [torch.tensor(_EDGES)[below(len(_EDGES))], below(2**32) - 2**31, below(40) - 4]
    kinds += [below(400), tensor.cpu() + below(5) - 2]
    garbage = torch.stack(kinds).gather(0, below(len(kinds))[None])[0]
    return torch.where((below(1000) < 1000 * share).to(tensor.device), garbage.to(tensor), tensor)
