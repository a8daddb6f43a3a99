"""The calls trace as whole graphs with a dynamic batch, and give their eager results."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_mla_rocm as mla
from examples import compiled_decode
from flash_mla_rocm import tracing
from flash_mla_rocm.paged import traced

from .compiled_calls import CALLS, HEADS, PAGE_SIZE, PAGES, Inputs


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    """Keeps the library's operators that are called, with copies of their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "flash_mla_rocm":
            self.calls.append((operator, copy.deepcopy(args)))
        return operator(*args, **kwargs or {})


def operators_of(function, arguments, monkeypatch):
    with monkeypatch.context() as patch, Recorder() as recorder:
        # Inside an operator no mode is active, so the calls that it makes are eager.
        for module in (tracing, traced):
            patch.setattr(module, "is_compiling", torch._C._len_torch_dispatch_stack)
        function(*arguments)
    return recorder.calls


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got is wanted is None or (got.dtype == wanted.dtype and torch.equal(got, wanted))


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_any_batch(name, device):
    function, inputs = CALLS[name]
    graph = compiled(function)
    for b, stance in ((11, "default"), (13, "fail_on_recompile")):
        ours, eager = inputs(b, device), inputs(b, device)
        with torch.compiler.set_stance(stance):
            assert_same(graph(*ours), function(*eager))
        assert_same(ours, eager)


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, device, monkeypatch):
    function, inputs = CALLS[name]
    calls = operators_of(function, inputs(3, device), monkeypatch)
    assert calls
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments)


def planned(attention, b, **options):
    x = Inputs(b, "cpu")
    sizes = HEADS, 2, 32, 32, PAGE_SIZE
    attention.plan(
        x.steps(2), x.steps(3), x.ints(0, PAGES, 3 * b), x.ints(2, 48, b), *sizes, **options
    )
    return attention


def _even_keys(ops, at):
    return at.key % 2 == 0


@pytest.mark.parametrize("pair", [False, True])
def test_batch_attention_runs_its_latest_plan(pair, device, monkeypatch):
    original = planned(mla.BatchAttention(device=device), 3)
    attention, x = copy.deepcopy(original), Inputs(1, device)
    cache = x.floats(PAGES, 2, PAGE_SIZE, 2, 32)

    def step(q, cache):
        return attention.run(q, cache.unbind(1) if pair else cache, k_scale=0.5)

    graph = compiled(step)
    for b, options, stance in (
        (5, {}, "default"),
        (9, {"variant": mla.Variant(mask=_even_keys)}, "fail_on_recompile"),
        (9, {"o_data_type": torch.float16}, "default"),
    ):
        planned(attention, b, **options)
        q = x.floats(2 * b, HEADS, 32)
        with torch.compiler.set_stance(stance):
            assert_same(graph(q, cache), step(q, cache))
    torch.library.opcheck(*operators_of(step, (q, cache), monkeypatch)[0])


def test_a_filled_plan_object_and_a_parameter_as_sink():
    x = Inputs(3, "cpu")
    q, cache, slots = x.query(), x.latents(), x.slots(3, 2, 70)
    plan, sink = mla.FlashMLASchedMeta(), torch.nn.Parameter(x.floats(HEADS))

    def step(q):
        return mla.flash_mla_with_kvcache(
            q, cache, None, None, 512, plan, indices=slots, attn_sink=sink
        )

    expected, actual = step(q), compiled(step)(q)
    assert_same(actual, expected)
    assert plan.have_initialized and not actual[0].requires_grad


def test_mistakes_keep_their_messages():
    function, inputs = CALLS["dense"]
    q, cache, table, lengths = inputs(3, "cpu")
    with pytest.raises(ValueError, match="block_table must have b = 3 rows"):
        compiled(function)(q, cache, table[:2], lengths)
    with pytest.raises(TypeError, match="unexpected keyword argument 'size'"):
        torch.compile(lambda: mla.topk_to_slots(table, table, size=1), backend="eager")()
    with pytest.raises(ValueError, match="q requires a gradient"):
        torch.compile(function, backend="eager")(q.requires_grad_(), cache, table, lengths)


def test_eager_calls_use_no_operator():
    function, inputs = CALLS["dense"]
    with Recorder() as recorder:
        function(*inputs(3, "cpu"))
    assert not recorder.calls


def test_importing_the_library_does_not_import_the_compiler():
    code = "import sys, flash_mla_rocm; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_compiles_with_inductor(capsys):
    compiled_decode.main()
    assert capsys.readouterr().out.count("same as eager: True") == 3
