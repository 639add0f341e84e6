"""Text made from data is refused unless it is only a message, and a trace that loses its trace function is too."""

import logging
import sys
import warnings
from sys import settrace

import pytest
import torch
from transformers.utils import torch_compilable_check

import autopar
from tests.capture.toys import Around, Middle, assert_alike, assert_refused, batch, compiled

LOG = logging.getLogger(__name__)


def positives(x):
    return (x > 0).sum().item()


def described(x):
    return f"{positives(x)} positive"


def kept(self, x):
    self.total += len(str(positives(x)))
    return x


def asserted(self, x):
    assert str(positives(x)) != "0"
    return x


def printed_call(self, x):
    print(kept(self, x))
    return x


USED = {
    "str": lambda self, x: x * len(str(positives(x))),
    "an f-string": lambda self, x: x * {"12": 2}.get(f"{positives(x)}", 1),
    "a format spec": lambda self, x: x * float(format(x.sum().item(), ".1f")),
    "a tensor": lambda self, x: x * ("-" in f"{x.sum()}"),
    "a list": lambda self, x: x * len(repr(x[0].tolist())),
    "a shape": lambda self, x: x * len(str(x[x > 0].shape)),
    "a helper's result": lambda self, x: x * len(described(x)),
    "an assert's condition": asserted,
    "an effect inside a print": printed_call,
}


@pytest.mark.parametrize("function", USED.values(), ids=USED)
def test_text_of_data_that_the_model_uses_is_refused(function):
    assert_refused(Around(Middle(function, {"total": torch.zeros(())})), "makes text of a value", __file__)


@pytest.mark.filterwarnings("ignore:sum")
def test_messages_may_show_data(caplog, capsys):
    def talkative(self, x):
        print("count", positives(x), x, described(x), f"{x.sum():.3f} {x.sum().item():.3f}")
        print([f"{value:.2f}" for value in x[0].tolist()] if self.training else "")
        LOG.warning("logged %s of %s", positives(x), x)
        self.log.info(f"{positives(x)}")
        logging.getLogger(__name__).info(str(x))
        warnings.warn(f"sum {x.sum().item()}", stacklevel=1)
        torch._check(positives(x) >= 0, lambda: f"{positives(x)} is negative")
        torch_compilable_check(x.shape[1] == 4, f"found {x.sum()}")
        return x.tanh()

    assert_alike(lambda: Around(Middle(talkative, log=LOG)))
    assert "positive" in capsys.readouterr().out
    assert "logged" in caplog.text


def test_an_exception_with_data_in_its_text_is_the_one_reported():
    def raising(self, x):
        message = f"too wide, at {x.sum().item()}"
        raise ValueError(message)

    assert_refused(Around(Middle(raising)), "ValueError: too wide", __file__)


def tool(frame, event, argument):
    return None


@pytest.fixture
def own_trace_function():
    before = sys.gettrace()
    yield
    sys.settrace(before)


def for_a_while():
    before = sys.gettrace()
    sys.settrace(tool)
    sys.settrace(before)


def scaled(self, x):
    return x * SCALE[0]


SCALE = [1.0]


def rescale(model, step):
    SCALE[0] = 1.0 + step


@pytest.mark.usefixtures("own_trace_function")
@pytest.mark.parametrize("start", [lambda: sys.settrace(tool), lambda: settrace(None), for_a_while])
def test_a_tool_that_starts_during_a_trace_is_refused_and_the_next_call_is_right(start):
    def debugged(self, x):
        if self.debug:
            start()
        return scaled(self, x)

    model, reference = compiled(Around(Middle(debugged, debug=True))), Around(Middle(scaled))
    with pytest.raises(autopar.Error, match="replaces Python's trace function"):
        model.step(batch())
    model.middle.debug = False
    for step in range(2):
        rescale(model, step)
        torch.testing.assert_close(model.step(batch()), reference(batch()))


@pytest.mark.usefixtures("own_trace_function")
def test_a_tool_that_started_before_the_call_is_kept():
    sys.settrace(tool)
    assert_alike(lambda: Around(Middle(scaled)), rescale)
    assert sys.gettrace() is tool
