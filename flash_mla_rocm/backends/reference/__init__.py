"""The reference backend: every call in plain PyTorch, on any device, in bounded memory."""

import torch

from ...params import Params, ScheduleParams
from .mla import mla_decode
from .schedule import schedule


def why_not(params: Params) -> str | None:
    return None


def describe(params: Params) -> str:
    return "plain PyTorch, no splits"


def run(params: Params) -> None:
    with torch.no_grad(), torch.autocast(params.device_tensor.device.type, enabled=False):
        if isinstance(params, ScheduleParams):
            schedule(params)
        else:
            mla_decode(params)
