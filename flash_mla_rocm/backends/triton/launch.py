"""Turns a params struct into kernel launches."""

import torch

from ...device import Hardware, hardware
from ...params import (
    MergeParams,
    MlaDecodeParams,
    PagedAttentionParams,
    Params,
    ReadCacheParams,
    ScheduleParams,
    TopkToSlotsParams,
    WriteCacheParams,
    WritePagesParams,
)
from . import launch_attention, launch_caches, launch_paged, merge
from .arguments import Launch
from .schedule import schedule_kernel


def run(params: Params) -> None:
    device = params.device_tensor.device
    # Triton launches on the current device. An index of -1 leaves that as it is.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for launch in launches(params, hardware(device)):
            launch.start()


def launches(params: Params, gpu: Hardware) -> list[Launch]:
    """What running the call on `gpu` takes, in order. Allocates the scratch."""
    if isinstance(params, MlaDecodeParams):
        return launch_attention.dense(params, gpu)
    if isinstance(params, PagedAttentionParams):
        return launch_paged.attend(params, gpu)
    if isinstance(params, WritePagesParams):
        return [launch_paged.write(params, gpu)]
    if isinstance(params, ScheduleParams):
        parts, request_cost = params.sharing
        arguments = (params.lengths, params.plan, params.num_splits, len(params.lengths))
        return [Launch(schedule_kernel, parts + 1, (*arguments, request_cost))]
    if isinstance(params, WriteCacheParams):
        return [launch_caches.write(params, gpu)]
    if isinstance(params, ReadCacheParams):
        return [launch_caches.read(params, gpu)]
    if isinstance(params, TopkToSlotsParams):
        return [launch_caches.topk_to_slots(params)]
    if isinstance(params, MergeParams):
        return [merge.launch(params, gpu)]
    return launch_attention.sparse(params, gpu)
