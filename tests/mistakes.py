"""Ways to spoil an argument, and what a call must then do."""

import pytest
import torch


def elsewhere(tensor):
    return tensor.to("cpu" if tensor.is_cuda else "meta")


def with_gradient(tensor):
    return tensor.clone().requires_grad_()


def each_mistake(**mistakes):
    """Takes, for each argument, `{id: (error, what to make of the right value)}`."""
    return pytest.mark.parametrize(
        ("name", "error", "spoil"),
        [
            pytest.param(name, *mistake, id=f"{name}-{label}")
            for name, labelled in mistakes.items()
            for label, mistake in labelled.items()
        ],
    )


REFUSALS = (TypeError, ValueError)  # for a mistake that is fairly called either
ANY_TENSOR = {
    "list": (TypeError, lambda x: [1, 2]),
    "float32": (TypeError, lambda x: x.float()),
    "extra_axis": (ValueError, lambda x: x[None]),
}
PLACED = ANY_TENSOR | {"device": (ValueError, elsewhere)}
REQUIRED = {"none": (TypeError, lambda x: None)}
LIKE_Q = PLACED | {
    "other_half": (TypeError, lambda x: x.half()),
    "gradient": (ValueError, with_gradient),
}
FEWER_ROWS = {"fewer_rows": (ValueError, lambda x: x[:-1])}
MORE_ROWS = {"more_rows": (ValueError, lambda x: torch.cat([x, x]))}
NARROWER = {"narrower": (ValueError, lambda x: x[..., :-1])}
COUNT = REQUIRED | {
    "zero": (ValueError, lambda x: 0),
    "negative": (ValueError, lambda x: -x),
    "float": (TypeError, float),
}
FLAG = {"text": (TypeError, lambda x: "no"), "scale": (TypeError, lambda x: 0.1)}


def assert_refused(function, arguments, name, error, value):
    out = next(arguments[each] for each in ("o", "out", "out_") if each in arguments)
    with pytest.raises(error, match=rf"^{name}\b"):
        function(**arguments | {name: value})
    assert out.isnan().all()
