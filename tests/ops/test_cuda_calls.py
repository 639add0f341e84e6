"""What is asked of the kernels that a GPU runs, checked on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from autopar.ops import attention, decoding, experts, head, host
from autopar.ops.routing import route_all

aten = torch.ops.aten


class Calls(TorchDispatchMode):
    """Lists the sizes, strides and types of one op's arguments."""

    def __init__(self, op):
        super().__init__()
        self.op, self.forms = op, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is self.op:
            self.forms.append([(x.shape, x.stride(), x.dtype) for x in args])
        return op(*args, **(kwargs or {}))


def expert_layer(monkeypatch, generation, width=16, count=4, by_column=False, transposed=True):
    """Checks a matmul of experts and its gradients against a loop. Returns the operands and the grouped calls."""
    monkeypatch.setattr(experts, "_generation", lambda _: generation)
    torch.manual_seed(0)
    route = route_all(torch.tensor([0] * 3 + [2] * 17 + [3] * 20)[:, None], count)
    rows, gradient = (torch.randn(n, 40).t() if by_column else torch.randn(40, n) for n in (width, 24))
    weight = torch.randn(count, *((24, width) if transposed else (width, 24)))
    rows, gradient, weight = (x.bfloat16() for x in (rows, gradient, weight))
    with Calls(aten._grouped_mm.default) as calls:
        found = [
            experts.sorted_matmul(rows, route, weight, transposed),
            experts.sorted_outer(*((gradient, rows) if transposed else (rows, gradient)), route),
            experts.sorted_matmul(gradient, route, weight, not transposed),
        ]
    x, w = (each.float().requires_grad_() for each in (rows, weight))
    y = torch.cat([own @ matrix for own, matrix in zip(x.split(route.sizes), w.mT if transposed else w)])
    for ours, expected in zip(found, (y, *torch.autograd.grad(y, (w, x), gradient.float()))):
        torch.testing.assert_close(ours.float(), expected, rtol=1e-2, atol=1e-2)
    return (rows, weight, gradient, route.ends), calls.forms


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_matmuls_are_called_as_torch_calls_them(transposed, by_column, monkeypatch):
    (rows, weight, gradient, ends), ours = expert_layer(monkeypatch, 9, by_column=by_column, transposed=transposed)
    rows, weight = rows.contiguous().requires_grad_(), weight.requires_grad_()
    with Calls(aten._grouped_mm.default) as calls:
        aten._grouped_mm(rows, weight.mT if transposed else weight, ends).backward(gradient.contiguous())
    assert len(ours) == 3 and all(form in calls.forms for form in ours)


@pytest.mark.parametrize("untried", ["", "grouped"])
@pytest.mark.parametrize(("generation", "width"), [(10, 16), (9, 13), (9, 1)])
def test_other_grouped_matmuls_are_untried(generation, width, untried, monkeypatch):
    monkeypatch.setenv("AUTOPAR_UNTRIED", untried)
    _, forms = expert_layer(monkeypatch, generation, width)
    assert len(forms) == 3 * bool(untried)


def test_too_many_experts_for_the_grouped_kernel(monkeypatch):
    assert not expert_layer(monkeypatch, 9, count=1024)[1]


@pytest.mark.parametrize("keys", [32, 37])
def test_a_bias_is_copied_only_to_align_it(keys):
    query, key, bias = torch.randn(2, 4, 5, 8), torch.randn(2, 4, keys, 8), torch.randn(2, 1, 5, keys)
    given = attention._efficient_operands(query, key, key, bias)[-1]
    assert torch.equal(given, bias.expand(2, 4, 5, keys)) and all(n % 16 == 0 for n in given.stride()[:-1])
    assert (given.data_ptr() == bias.data_ptr()) == (keys == 32)


def test_one_token_does_not_attend_by_cudnn(monkeypatch):
    allowed = []

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return F.scaled_dot_product_attention(*args, **kwargs)

    monkeypatch.setattr(host, "HOST_DEVICES", set())
    monkeypatch.setattr(decoding, "scaled_dot_product_attention", watched)
    query = torch.randn(2, 4, 1, 8)
    for key in torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8):
        expected = F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        torch.testing.assert_close(decoding.attend_one(query, key, key, None, None), expected)
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("padding", [0, 5])
def test_a_compiled_head_is_one_graph_and_one_call_a_chunk(padding, monkeypatch):
    graphs, calls, compile = [], [], torch.compile

    def backend(graph, examples):
        graphs.append([x.meta["example_value"] for x in graph.graph.find_nodes(op="placeholder")])
        return lambda *args: calls.append(1) or graph(*args)

    monkeypatch.setattr(host, "HOST_DEVICES", set())
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    monkeypatch.setattr(head, "_kernel", head.cache(head._kernel.__wrapped__))
    monkeypatch.setattr(head, "chunk_length", lambda *_: 16)
    monkeypatch.setattr(head, "padding_of", lambda *_: padding)
    torch.compiler.reset()
    x, weight, labels = torch.randn(41, 4).requires_grad_(), torch.randn(11, 4).requires_grad_(), torch.arange(41) % 11
    with torch.no_grad():
        options = None, None, (True, True, False), 1.0, 0.0, torch.float32, 0, 11
        _, *slopes = head.sweep((x, weight, None, labels, *options), compiled=True)
    expected = torch.autograd.grad(-F.cross_entropy(x @ weight.t(), labels, reduction="sum"), (x, weight))
    torch.testing.assert_close(slopes, expected)
    ((logits,),) = ([x for x in inputs if isinstance(x, torch.Tensor) and x.ndim == 2] for inputs in graphs)
    assert len(calls) == 3 and [type(size) for size in logits.shape] == [torch.SymInt, int]
