"""Compilers, graphs, streams, threads and the modes of autograd."""

import doctest
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hipgrad
from calls import CALLS, WithoutGradient, every_call, everything, loss_and_gradients
from hipgrad._measure import step
from support import DEVICE, LAYOUTS, ON_GPU, assert_same_bits, randn

model = partial(everything, hipgrad)


def model_inputs(rows=4, columns=5):
    return [randn(3, rows, columns), randn(columns)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_every_call(dynamic):
    inputs = [call.inputs() for call in CALLS.values()]

    def all_calls(*flat):
        rest = iter(flat)
        return sum(
            call.ours(*(next(rest) for _ in call.shapes)).sin().sum() for call in CALLS.values()
        )

    torch.compiler.reset()
    compiled = torch.compile(all_calls, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    flat = [x for each in inputs for x in each]
    assert_close(loss_and_gradients(compiled, flat), loss_and_gradients(all_calls, flat))


def test_compile_once_for_all_shapes():
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in (model_inputs(4, 5), model_inputs(7, 9)):
            inputs = [x.double() for x in inputs]  # Inductor adds in another order
            assert_close(loss_and_gradients(compiled, inputs), loss_and_gradients(model, inputs))


def test_compile_blending():
    def blend(x, out):
        return hipgrad.softmax(x, 1, beta=2, out=out) + 1

    x, out = randn(3, 4), randn(3, 4)
    expected = x.softmax(1) + 2 * out
    assert_close(torch.compile(blend, fullgraph=True, backend="aot_eager")(x, out), expected + 1)
    assert_close(out, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Module(torch.nn.Module):
        def forward(self, x, w):
            return model(x, w)

    shapes = {"x": {1: torch.export.Dim.DYNAMIC}, "w": None}
    program = torch.export.export(
        Module(), tuple(model_inputs()), dynamic_shapes=shapes, strict=strict
    )
    assert "hipgrad" in str(program.graph)
    inputs = model_inputs(rows=7)
    assert_close(program.run_decompositions().module()(*inputs), everything(torch, *inputs))


@pytest.mark.gpu
def test_graph_capture_on_a_side_stream():
    inputs = model_inputs(300, 200)
    graph = torch.cuda.CUDAGraph()
    loss_and_gradients(model, inputs)
    with torch.cuda.graph(graph):
        captured = loss_and_gradients(model, inputs)
    inputs[0].normal_()
    graph.replay()
    for pair in zip(captured, loss_and_gradients(model, inputs), strict=True):
        assert_same_bits(*pair)


@pytest.mark.gpu
@every_call
def test_runs_on_the_current_stream_without_waiting(call):
    inputs = call.inputs()
    expected = loss_and_gradients(call.ours, inputs)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        torch._foreach_copy_(late, inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = loss_and_gradients(call.ours, late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(actual, expected, rtol=0, atol=0)


def test_threads():
    batches = [model_inputs(rows) for rows in range(2, 18)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(partial(loss_and_gradients, model), batches))
    assert_close(actual, [loss_and_gradients(model, each) for each in batches], rtol=0, atol=0)


@every_call
def test_inference_mode(call):
    with torch.inference_mode():
        inputs = call.inputs()
        assert_close(call.ours(*inputs), call.aten(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    inputs = [x.requires_grad_() for x in model_inputs()]
    checkpoint(model, *inputs, use_reentrant=reentrant).sin().backward()
    assert_close([x.grad for x in inputs], loss_and_gradients(model, inputs)[1:])


def test_strict_deterministic_mode():
    inputs = model_inputs()
    torch.use_deterministic_algorithms(True)
    assert_close(*(loss_and_gradients(model, inputs) for _ in range(2)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "name", ["cdist", "log_softmax", "add", "div", "baddbmm", "bmm", "matmul", "reorder"]
)
def test_autocast_gives_torchs_dtype(name, dtype):
    call = CALLS[name]
    inputs = call.inputs(dtype=dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert call.ours(*inputs).dtype == call.aten(*inputs).dtype


def test_subclasses_and_modes_see_the_call():
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        pass

    x = randn(3, 4)
    with Watcher():
        hipgrad.pdist(x)
    assert seen == ["hipgrad.pdist"]
    assert type(hipgrad.pdist(x.as_subclass(Subclass))) is Subclass


@pytest.mark.parametrize(
    "call", [lambda x: hipgrad.pdist([[1.0]]), lambda x: hipgrad.softmax(x, "1")]
)
def test_wrong_python_type(call):
    with pytest.raises(RuntimeError, match=re.escape("Expected a value of type")):
        call(randn(3, 4))


@every_call
def test_none_in_place_of_a_tensor_is_named(call):
    inputs = call.inputs()
    function = getattr(call.ours, "func", call.ours)
    names = list(inspect.signature(function).parameters)[len(getattr(call.ours, "args", ())) :]
    for index, name in enumerate(names[: len(inputs)]):
        if name in ("mask", "bias", "linear_bias"):  # which may be None
            continue
        with pytest.raises(TypeError, match=f": {name} must be a tensor, but is None"):
            call.ours(*inputs[:index], None, *inputs[index + 1 :])


@every_call
def test_a_freed_storage_is_named(call):
    for index in range(len(call.shapes)):
        inputs = call.inputs()
        inputs[index].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=r"hipgrad\.\w+: \w+ needs a storage of \d+ bytes"):
            call.ours(*inputs)


@every_call
def test_no_incoming_gradient_leaves_none(call):
    inputs = [x.requires_grad_() for x in call.inputs()]
    WithoutGradient.apply(call.ours(*inputs)).sum().backward()
    assert all(x.grad is None for x in inputs)


@every_call
def test_meta_tensors(call):
    inputs = [LAYOUTS["reversed"](x) for x in call.inputs()]
    on_meta = [x.to("meta") for x in inputs]
    real, meta = (step(call.ours, xs, torch.ones_like(call.ours(*xs))) for xs in (inputs, on_meta))
    assert [(x.shape, x.stride(), x.dtype) for x in meta] == [
        (x.shape, x.stride(), x.dtype) for x in real
    ]
    if len(inputs) > 1 and inputs[0].dim() > 0:
        with pytest.raises(RuntimeError, match="must be on the device of"):
            call.ours(inputs[0], *on_meta[1:])


@pytest.mark.parametrize("name", hipgrad.__all__)
def test_docstring(name):
    function = getattr(hipgrad, name)
    parameters = inspect.signature(function).parameters
    assert all(re.search(rf"Args:\n(.*\n)* +\**{each}: ", function.__doc__) for each in parameters)
    assert "Returns:" in function.__doc__
    names = {"torch": torch, "hipgrad": hipgrad}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > 0 == failed
