"""State that a forward reads is followed wherever it is kept, or the forward is refused by name."""

import array
import collections
import configparser
import ctypes
import enum
import functools
import gc
import io
import logging
import multiprocessing
import queue
import re
import sqlite3
import sys
import threading
import types
import weakref
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from tests.capture.toys import Around, Middle, assert_alike, assert_refused, batch, compiled, compiles
from tests.reference import assert_trains_alike


class Trainer:
    def __init__(self):
        self.epoch, self.steps, self.database = 0, 0, sqlite3.connect(":memory:")
        self.batches, self.prefetched = (x for x in range(9)), queue.Queue()


def set_epoch(trainer, value):
    trainer.epoch = value


def parser():
    found = configparser.ConfigParser()
    found.read_string("[model]\nscale = 1")
    return found


def scheduler():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    optimizer.step()
    return torch.optim.lr_scheduler.StepLR(optimizer, 1)


def local_class(settings):
    class Local:
        @property
        def scale(self):
            return settings["scale"]

    return Local()


def objects():
    held = np.empty(1, dtype=object)
    held[0] = types.SimpleNamespace(epoch=0)
    return held


def set_item(key):
    return lambda held, value: held.__setitem__(key, value)


def fill(tensor, value):
    tensor.fill_(value)


ONE = functools.partial(torch.ones, 1, dtype=torch.float64)
# How to make the state, what the model holds of it, how the forward reads that, and how the state is changed.
STATES = {
    "a weak proxy": (Trainer, weakref.proxy, lambda t: t.epoch, set_epoch),
    "a weak reference": (Trainer, weakref.ref, lambda t: t().epoch, set_epoch),
    "a weak dict": (Trainer, lambda t: weakref.WeakValueDictionary(t=t), lambda d: d["t"].epoch, set_epoch),
    "a computed name": (Trainer, None, lambda t: getattr(t, "EPOCH".lower()), set_epoch),
    "a Python module": (lambda: types.ModuleType("settings"), None, lambda m: m.epoch, set_epoch),
    "a module's dict": (lambda: types.ModuleType("settings"), None, lambda m: vars(m)["epoch"], set_epoch),
    "a ConfigParser": (
        parser,
        None,
        lambda p: p.getint("model", "scale"),
        lambda p, n: p.set("model", "scale", str(n)),
    ),
    "a section": (
        parser,
        lambda p: p["model"],
        lambda s: int(s["scale"]),
        lambda p, n: p.set("model", "scale", str(n)),
    ),
    "a UserDict": (collections.UserDict, None, lambda d: d["scale"], set_item("scale")),
    "a read-only dict": (dict, types.MappingProxyType, lambda d: d["scale"], set_item("scale")),
    "a method's closure": (dict, local_class, lambda held: held.scale, set_item("scale")),
    "an event": (threading.Event, None, lambda e: 1 + e.is_set(), lambda e, n: n > 1 and e.set()),
    "a lock": (threading.Lock, None, lambda lock: 1 + lock.locked(), lambda lock, n: n == 2 and lock.acquire()),
    "a queue's size": (queue.Queue, None, lambda q: q.qsize(), lambda q, n: q.put(n)),
    "a logger's level": (lambda: logging.Logger("a"), None, lambda log: log.level, lambda log, n: log.setLevel(n)),
    "a scheduler": (scheduler, None, lambda s: s.get_last_lr()[0], lambda s, n: s.step()),
    "a distribution": (
        lambda: torch.distributions.Normal(ONE(), ONE()),
        None,
        lambda d: d.log_prob(ONE()),
        lambda d, n: setattr(d, "scale", ONE() * n),
    ),
    "an array of objects": (objects, None, lambda a: a[0].epoch, lambda a, n: set_epoch(a[0], n)),
    "a C array": (lambda: array.array("d", [0]), None, lambda a: a[0], set_item(0)),
    "a C number": (ctypes.c_double, None, lambda c: c.value, lambda c, n: setattr(c, "value", n)),
    "a number shared between processes": (
        lambda: multiprocessing.Value("d"),
        None,
        lambda c: c.value,
        lambda c, n: setattr(c, "value", n),
    ),
    "an event between processes": (
        multiprocessing.Event,
        None,
        lambda e: 1 + e.is_set(),
        lambda e, n: n > 1 and e.set(),
    ),
    "text in memory": (io.StringIO, None, lambda text: len(text.getvalue()), lambda text, n: text.write("a")),
    "an object in a set": (Trainer, lambda t: weakref.WeakSet([t]), lambda held: next(iter(held)).epoch, set_epoch),
    "a formatted attribute": (types.SimpleNamespace, None, lambda held: int(repr(held)[-2]), set_epoch),
    "an order": (
        lambda: collections.OrderedDict(a=1, b=2),
        None,
        lambda d: next(iter(d.values())),
        lambda d, n: d.move_to_end(next(iter(d))),
    ),
    "tolist()": (ONE, None, lambda t: t.tolist()[0], fill),
    "numpy()": (ONE, None, lambda t: float(t.numpy()[0]), fill),
    "a list of tensors": (lambda: ONE()[0], None, lambda t: torch.tensor([t]), fill),
    "a tensor's attribute": (ONE, None, lambda t: t.epoch, set_epoch),
}


@pytest.mark.parametrize("case", STATES)
def test_a_change_is_followed(case):
    make, hold, read, change = STATES[case]

    def build():
        state = make()
        model = Around(Middle(lambda self, x: x * read(self.held), held=hold(state) if hold else state))
        model.state = state
        return model

    assert_alike(build, lambda model, step: change(model.state, step + 1))


@pytest.mark.parametrize("hold", [weakref.proxy, lambda trainer: trainer])
def test_the_rest_of_a_trainer_may_change(hold):
    def build():
        trainer = Trainer()
        model = Around(Middle(lambda self, x: x * getattr(self.trainer, "epoch", 0) + x, trainer=hold(trainer)))
        model.trainer = trainer
        return model

    def change(model, step):
        model.trainer.steps, model.trainer.epoch = next(model.trainer.batches), step // 2
        model.trainer.prefetched.put(step)

    assert compiles(assert_alike(build, change, steps=4)) == 2


def test_a_weak_reference_that_dies():
    def build():
        trainer = Trainer()
        model = Around(Middle(lambda self, x: x if self.trainer() else -x, trainer=weakref.ref(trainer)))
        model.trainer = trainer
        return model

    assert_alike(build, lambda model, step: step and (setattr(model, "trainer", None), gc.collect()))


class Kind(enum.Enum):
    PLAIN = 1


def ordinary(self, x):
    with self.lock:
        self.log.warning("%s in %s", self.kind, self.folder / "run")
    scale = float(self.ratio) * self.wait.seconds * len(self.pattern.findall("aa")) * float(self.table.sum())
    return x * scale * self.options["scale"] if self.kind is Kind.PLAIN else x


def test_ordinary_objects_compile_once():
    def build():
        held = {"lock": threading.Lock(), "log": logging.getLogger(__name__), "kind": Kind.PLAIN, "folder": Path("a")}
        held |= {"ratio": Fraction(1, 3), "wait": timedelta(seconds=2), "pattern": re.compile("a"), "table": np.ones(2)}
        return Around(Middle(ordinary, options={"scale": 0.5, "out": sys.stderr}, unread=Trainer().database, **held))

    assert compiles(assert_alike(build)) == 1


def test_a_module_that_forward_imports(tmp_path, monkeypatch):
    def forward(self, x):
        from imported_settings import SCALE

        return x * SCALE

    (tmp_path / "imported_settings.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    model, reference = compiled(Around(Middle(forward))), Around(Middle(forward))
    for scale in (3, 4):
        torch.testing.assert_close(model.step(batch()), reference(batch()))
        sys.modules["imported_settings"].SCALE = scale
    assert type(sys.modules.pop("imported_settings")) is types.ModuleType


@pytest.mark.parametrize("registered", [False, True])
def test_an_attribute_that_points_at_another_buffer(registered):
    def build():
        model = Around(Middle(lambda self, x: x * self.active + self.low, {"low": ONE(), "high": ONE() * 5}))
        if registered:
            model.middle.register_buffer("active", model.middle.low)
        return model

    assert_alike(
        build, lambda model, step: setattr(model.middle, "active", getattr(model.middle, ("low", "high")[step % 2]))
    )


def test_a_buffer_that_is_replaced_while_an_attribute_keeps_the_old_one():
    def build():
        model = Around(Middle(lambda self, x: x * self.old + self.scale, {"scale": ONE()}))
        model.middle.old = model.middle.scale
        return model

    assert_alike(build, lambda model, step: step and setattr(model.middle, "scale", ONE() * 3 * step))


def test_the_default_type():
    model, reference = (Around(Middle(lambda self, x: x * torch.tensor([0.1]))) for _ in range(2))
    model = compiled(model)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(model.step(batch()), reference(batch()), rtol=1e-13, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def rewrites(convert):
    def forward(self, x):
        scratch = np.ones(4)
        x = x * convert(scratch)
        scratch += 1
        return x + convert(scratch)

    return forward


def test_an_array_that_is_rewritten_after_it_was_copied():
    assert_alike(lambda: Around(Middle(rewrites(torch.tensor))))

    def build():
        return Around(Middle(lambda self, x: x * torch.tensor(self.array), array=np.ones(4)))

    assert_alike(build, lambda model, step: model.middle.array.fill(1 + step % 2), steps=4)


def viewed(view):
    def forward(self, x):
        self.counts.add_(1)
        return x * float(self.view.sum())

    counts = torch.ones(4, dtype=torch.float64)
    return Middle(forward, {"counts": counts}, view=view(counts))


def replaced():
    def forward(self, x):
        self.mean = self.mean + 1
        return x * self.initial

    middle = Middle(forward, {"mean": ONE()})
    middle.initial = middle.mean
    return middle


def writes_bytes(self, x):
    self.raw[0] += 1
    return x * self.raw[0]


REFUSED = {
    "a database": (
        lambda: Middle(lambda self, x: x * self.db.execute("select 2").fetchone()[0], db=Trainer().database),
        "reads the Connection in 'db'.*pass it in",
    ),
    "a generator": (lambda: Middle(lambda self, x: x * sum(self.rest), rest=Trainer().batches), "iterator 'rest'"),
    "a C queue": (lambda: Middle(lambda self, x: x * self.jobs.qsize(), jobs=queue.SimpleQueue()), "'jobs'"),
    "a write to a C object": (lambda: Middle(writes_bytes, raw=bytearray(1)), "changes 'raw'"),
    "a view of a written buffer": (lambda: viewed(lambda x: x[:2]), "counts', and 'view' is a view"),
    "an array on a written buffer": (lambda: viewed(torch.Tensor.numpy), "counts', and 'view' is a view"),
    "a replaced buffer that is still held": (replaced, "'initial' keeps the old one"),
    "a rewritten array": (lambda: Middle(rewrites(torch.from_numpy)), r"torch.tensor\(array\)"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    build, match = REFUSED[case]
    assert_refused(Around(build()), match, __file__)


def cached(make, read=lambda table, x: table[: x.shape[0]]):
    def forward(self, x):
        if x.shape[0] > self.longest:
            self.longest = x.shape[0]
            self.table = make(torch.arange(self.longest).to(x)[:, None] * self.rates, self.longest)
        return x * read(self.table, x)

    return Around(Middle(forward, {"rates": torch.arange(4.0)}, longest=0, table=None))


@pytest.mark.parametrize("read", [lambda table, x: table[: x.shape[0]], lambda table, x: table[(x[:, 0] > 0).long()]])
def test_a_cache_that_only_grows_is_right(read):
    model, reference = compiled(cached(lambda x, _: x.cos(), read)), cached(lambda x, _: x.cos(), read)
    for rows in (4, 8, 6, 12, 4):
        torch.testing.assert_close(model.step(batch(rows=rows)), reference(batch(rows=rows)))
    assert compiles(model) == 2


@pytest.mark.parametrize("order", [(4, 8), (8, 4)])
def test_a_cache_whose_values_depend_on_the_longest_input_is_refused(order):
    model, reference = compiled(cached(lambda x, n: (x / n).cos())), cached(lambda x, n: (x / n).cos())
    torch.testing.assert_close(model.step(batch(rows=order[0])), reference(batch(rows=order[0])))
    with pytest.raises(autopar.Error, match=f"module 'middle' at {__file__}:.* caches.*which came before"):
        model.step(batch(rows=order[1]))


def test_a_cache_of_the_latest_length_is_right():
    def forward(self, x):
        if x.shape[0] != self.length:
            self.length, self.table = x.shape[0], torch.arange(x.shape[0]).to(x)[:, None] / x.shape[0]
        return x * self.table

    model, reference = compiled(Around(Middle(forward, length=0))), Around(Middle(forward, length=0))
    for rows in (4, 8, 6, 12, 4):
        torch.testing.assert_close(model.step(batch(rows=rows)), reference(batch(rows=rows)))
    assert compiles(model) == 2


def test_a_native_enum_is_an_ordinary_value():
    def attend(self, x):
        with torch.nn.attention.sdpa_kernel(self.backend):
            return torch.nn.functional.scaled_dot_product_attention(*[x[:, None, :, None].flatten(3)] * 3).view_as(x)

    model = Around(Middle(attend)).double()
    model.middle.backend = torch.nn.attention.SDPBackend.MATH
    assert_trains_alike(model, autopar.FakeMesh(dp=2), (batch(),))
