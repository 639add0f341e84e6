"""A model cannot tell a trace from eager mode by its sizes or by catching exceptions, and no patch gets out of one."""

import contextlib
import functools
import json
import numbers
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

import autopar
from tests.capture.toys import Around, Middle, assert_alike, assert_refused, batch, compiled, compiles


@functools.lru_cache
def half(size):
    return size / 2


def or_else(function):
    def guarded(size):
        try:
            return function(size)
        except Exception:
            return -1

    return guarded


def matched(size):
    match size:
        case int():
            return 2
    return 3


# What is done with a size, and whether one symbolic program can still serve all sizes.
SIZES = {
    "isinstance": (lambda n: 2 if isinstance(n, int) else 3, True),
    "an abstract class": (lambda n: 2 if isinstance(n * 2, numbers.Integral) and isinstance(n / 2, float) else 3, True),
    "type": (lambda n: 2 if type(n) is int and isinstance(type(n), type) else 3, True),
    "match": (matched, True),
    "a cached function": (or_else(lambda n: half(n)), True),
    "str": (lambda n: ord(str(n)[0]) / 50, False),
    "an f-string": (lambda n: {"r6": 2, "r08": 3}.get(f"r{n}", 1) + {"08": 3}.get(f"{n:02d}", 1), False),
    "a shape's text": (lambda n: 1 + ("6" in repr(torch.empty(n).shape)), False),
    "a key": (or_else(lambda n: {6: 2, 8: 3}.get(n, 1)), False),
    "JSON": (or_else(lambda n: int(json.dumps(n))), False),
    "a method of int": (or_else(lambda n: len(n.to_bytes(2))), False),
}


@pytest.mark.parametrize("case", SIZES)
def test_a_size_acts_as_an_int(case):
    function, symbolic = SIZES[case]
    model, reference = (Around(Middle(lambda self, x: x * function(x.shape[0]))) for _ in range(2))
    model = compiled(model)
    for rows in (4, 6, 8):
        torch.testing.assert_close(model.step(batch(rows=rows)), reference(batch(rows=rows)))
    assert compiles(model) == 2 or not symbolic
    assert "type" not in globals()


def test_a_tensor_has_its_eager_type():
    def forward(self, x):
        return x * (2 if type(x) is torch.Tensor else 3) + (type(self.layer.bias) is nn.Parameter) * self.layer(x)

    assert_alike(lambda: Around(Middle(forward, layer=torch.manual_seed(0) and nn.Linear(4, 4))), steps=1)


def catches(function, kind=Exception):
    def forward(self, x):
        try:
            return x * function(x)
        except kind:
            return -x

    return forward


def suppresses(self, x):
    with contextlib.suppress(RuntimeError):
        x = x * 2 if x.sum().item() > 0 else x
    return x


def forks(self, x):
    with torch.random.fork_rng():
        first = F.dropout(x)
    return first + F.dropout(x)


def replays(get, put):
    def forward(self, x):
        state, first = get(), F.dropout(x)
        put(state)
        return first + F.dropout(x)

    return forward


def reseeds(self, x):
    torch.default_generator.manual_seed(99)
    return F.dropout(x)


def in_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(getattr, self, "training").result()


def raises(self, x):
    raise ValueError("the text of the user's")


REFUSED = {
    "a caught branch": (catches(lambda x: 2 if x.sum() > 0 else 3), "torch.cond"),
    "a bare except": (catches(lambda x: 2 if x.sum() > 0 else 3, BaseException), "torch.cond"),
    "a suppressed branch": (suppresses, "torch.cond"),
    "a caught numpy()": (catches(lambda x: float(x.detach().numpy().sum())), "numpy"),
    "a caught refusal": (catches(lambda x: x.sum().backward() or 1), r"calls backward\(\)"),
    "a caught generator=": (catches(lambda x: torch.rand(4, generator=torch.Generator())), "torch.Generator"),
    "a caught seed": (catches(lambda x: torch.manual_seed(5) and 2), "seeds torch's generator"),
    "fork_rng": (forks, "fork_rng"),
    "set_rng_state": (replays(torch.get_rng_state, torch.set_rng_state), "set_rng_state"),
    "set_state": (
        replays(lambda: torch.default_generator.get_state(), lambda x: torch.default_generator.set_state(x)),
        "state",
    ),
    "the generator's own seed": (reseeds, "seeds torch's generator"),
    "a thread": (in_a_thread, "another thread"),
    "the user's exception": (raises, "raised ValueError: the text of the user's\nCheck .* arguments.$"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    function, match = REFUSED[case]
    model, seed = Around(Middle(function)), torch.initial_seed()
    assert_refused(model, match, __file__)
    assert torch.initial_seed() == seed


def forks_without_drawing(self, x):
    with torch.random.fork_rng():
        return x.sin()


@pytest.mark.parametrize(
    "function", [catches(lambda x: x.t().view(-1).sum()), catches(lambda x: {}["key"]), forks_without_drawing]
)
def test_what_eager_mode_catches_too(function):
    assert_alike(lambda: Around(Middle(function)), steps=1)


IMPORTED = """
import torch
from torch import compile
from torch.compiler import is_compiling

TABLE, WHILE_COMPILING, graphs = torch.arange(4.0), is_compiling(), []
double = compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
"""


def test_a_module_first_imported_by_a_trace_is_as_if_imported_before(tmp_path, monkeypatch):
    def forward(self, x):
        import imported_late

        return imported_late.double(x) + imported_late.TABLE

    (tmp_path / "imported_late.py").write_text(IMPORTED)
    monkeypatch.syspath_prepend(tmp_path)
    loss = compiled(Around(Middle(forward))).step(batch())
    torch.testing.assert_close(loss, Around(Middle(forward))(batch()))
    module = sys.modules.pop("imported_late")
    assert module.TABLE.tolist() == [0, 1, 2, 3] and not module.WHILE_COMPILING and len(module.graphs) == 1
    module.compile(lambda x: x + 1, backend=lambda graph, _: module.graphs.append(graph) or graph)(torch.ones(1))
    assert len(module.graphs) == 2 and not module.is_compiling()


PRINTS = """
import torch
from tests.capture.toys import Around, Middle, assert_alike

def forward(self, x):
    print(self.scale, x, f"{x.sum()}")
    return x * self.scale

assert assert_alike(lambda: Around(Middle(forward, scale=torch.tensor(2.0)))).compiles == 1
"""


def test_printing_tensors_in_the_first_trace_of_a_process():
    """torch imports some of its own modules on first use."""
    subprocess.run([sys.executable, "-c", PRINTS], check=True, cwd=Path(__file__).parents[2])


class Settings:
    scale = 2


def test_no_patch_outlives_a_trace():
    def forward(self, x):
        (slope,) = torch.autograd.grad(x.sin().sum(), x, retain_graph=True)
        return torch.compile(torch.mul)(x * self.settings.scale, slope) if torch.compiler.is_compiling() else type(x)

    owners = (
        torch,
        torch.autograd,
        torch.compiler,
        torch.Tensor,
        torch.SymInt,
        nn.Module,
        Settings,
        sys.modules[__name__],
    )

    def functions():
        return [{name: x for name, x in vars(owner).items() if callable(x)} for owner in owners]

    model, before = compiled(Around(Middle(forward, settings=Settings()))), functions()
    model.step(batch())
    assert functions() == before and type(pytest) is type(sys)


def test_other_threads_are_not_affected():
    started, finished, seen = threading.Lock(), threading.Lock(), []

    def elsewhere():
        x, runs = torch.ones(2, 2, requires_grad=True), []
        with started:
            try:
                checkpoint(lambda x: runs.append(1) or x.sin().sin(), x, use_reentrant=False).sum().backward()
                doubled = torch.compile(lambda x: x * 2, backend="eager")(x)
                seen.extend([is_compiling(), torch.compiler.is_compiling(), len(runs), doubled.sum().item()])
                seen.append(nn.BatchNorm1d(2)(x).sum().item())
            finally:
                finished.release()

    def forward(self, x):
        self.started.release()
        self.finished.acquire(timeout=60)
        return x * 2 if is_compiling() else x

    started.acquire(), finished.acquire()
    (thread := threading.Thread(target=elsewhere, daemon=True)).start()
    loss = compiled(Around(Middle(forward, started=started, finished=finished))).step(batch())
    thread.join()
    assert seen == [False, False, 2, 8, 0]
    torch.testing.assert_close(loss, Around(Middle(lambda self, x: x * 2))(batch()))


def small(x):
    assert (x.abs() < 50).all(), "too large"
    return x.sin()


def in_scan(self, x):
    return scan(lambda h, column: (h + small(column), h.clone()), torch.zeros_like(x[:, 0]), x.t())[1].t()


def in_while_loop(body):
    return lambda self, x: torch.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, body(i, h)), (torch.tensor(0), x))[
        1
    ]


def in_a_branch(i, h):
    return torch.cond(i == 0, small, lambda h: small(h + 1000 * (i == 0)), (h,))


@pytest.mark.parametrize(
    "function",
    [
        in_scan,
        in_while_loop(lambda i, h: small(h)),
        in_while_loop(in_a_branch),
        in_while_loop(lambda i, h: in_scan(None, h)),
    ],
)
def test_an_assertion_in_a_loop_is_checked(function):
    model, x = autopar.compile(Around(Middle(function)), autopar.FakeMesh(dp=2, tp=2)), batch()
    assert model.step(x).isfinite()
    x[-1] = 1e5
    with pytest.raises(autopar.Error, match=f"check in module 'middle' at {__file__}:.*too large"):
        model.step(x)


def checks(x):
    torch._check(x.abs().max().item() < 50, lambda: "too large")
    return x.sin()


@pytest.mark.parametrize("function", [lambda self, x: checks(x), in_while_loop(lambda i, h: checks(h))])
def test_a_check_on_a_number_from_data(function):
    model, x = autopar.compile(Around(Middle(function)), autopar.FakeMesh(dp=2)), batch()
    assert model.step(x).isfinite()
    x[-1] = 1e5
    with pytest.raises(autopar.Error, match=f"module 'middle' at {__file__}:.*too large"):
        model.step(x)


def test_an_assertion_ends_an_endless_loop():
    def body(h):
        small(h)
        return (h.abs() * 2,)

    model = compiled(Around(Middle(lambda self, x: torch.while_loop(lambda h: h.abs().sum() > 0, body, (x,))[0])))
    with pytest.raises(autopar.Error, match="too large"):
        model.step(batch())


class Gridded(Around):
    def forward(self, x, grid):
        return super().forward(x) * self.use(grid.tolist())


def test_an_input_read_with_tolist():
    model, grid = Gridded(nn.Tanh()), torch.tensor([[2, 3], [4, 5]])
    model.use = lambda grid: sum(height * width for height, width in grid)
    expected = model(batch(), grid)
    torch.testing.assert_close((model := compiled(model)).step(batch(), grid), expected)
    model.module.use = lambda grid: len(range(grid[0][0]))
    with pytest.raises(autopar.Error, match=f"argument 'grid', read into Python at {__file__}:.*Python numbers"):
        model.step(batch(), grid)


def test_a_transform_around_the_model():
    with pytest.raises(autopar.Error, match=r"torch\.func"):
        torch.func.jvp(compiled(Around(nn.Tanh())), (batch(),), (batch(),))


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_detect_anomaly():
    with torch.autograd.detect_anomaly():
        assert_alike(lambda: Around(nn.Tanh()), steps=1)
        assert torch.is_anomaly_check_nan_enabled()


def test_a_hook_that_checks_values_keeps_its_text():
    def hook(module, args, output):
        if output.isnan().any():
            raise FloatingPointError(f"NaN after {module}; lower the rate")

    model = Around(nn.Tanh())
    model.middle.register_forward_hook(hook)
    with pytest.raises(autopar.Error, match=r"FloatingPointError: NaN after .*; lower the rate"):
        compiled(model).step(batch() * torch.nan)
