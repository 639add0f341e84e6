"""What went wrong in a trace, in the user's terms; and failures that the model caught, which must not pick a path.

try:
    positive = bool(x.sum() > 0)    # raises while tracing, and never in eager mode
except Exception:
    positive = False
"""

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from autopar.capture import patches
from autopar.capture.constants import origins
from autopar.capture.guards import reads
from autopar.capture.guards.tables import is_users
from autopar.capture.provenance import Provenance, users_line
from autopar.capture.refusals import Guarded
from autopar.capture.stand_ins import SYMBOLS
from autopar.errors import CaptureError, Error
from autopar.ir.graph import Source, where
from autopar.torch_private import DataDependentOutputException, tree_map_only, untraced

_DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException)
_TORCH = os.path.dirname(torch.__file__)
_TRACER = (os.path.dirname(__file__), os.path.join(_TORCH, "_subclasses"), os.path.join(_TORCH, "fx", "experimental"))
_PASSING_ON = (patches.__file__, reads.__file__)
_STAND_IN = re.compile(r"Sym(Int|Float|Bool)|F(unctional|ake)Tensor|SymbolicRows")
_CALL = Guarded.__torch_function__.__code__


class Raised(NamedTuple):
    """An exception that reached the user's code."""

    error: BaseException
    place: str
    below: list[FrameType]  # the frames that it had come through, outermost first


class Failures:
    def __init__(self, provenance: Provenance) -> None:
        self.provenance = provenance
        self._raised: dict[int, Raised] = {}

    def record(self, error: BaseException, frame: FrameType, below: Any) -> None:
        """`error` has reached `frame`, which has a handler. `below` is its traceback."""
        if id(error) not in self._raised:
            frames = [(frame, frame.f_lineno), *traceback.walk_tb(below)]
            last = max((i for i, (each, _) in enumerate(frames) if is_users(each.f_code.co_filename)), default=0)
            place = where(self.provenance.modules[-1], users_line(frames[last : last + 1]))
            raised = Raised(error, place, [each for each, _ in frames[last + 1 :]])
            if _may_be_the_tracers(raised):
                self._raised[id(error)] = raised

    def check_none_caught(self) -> None:
        """Raises an exception that eager mode would not have had, if the model has met one and gone on."""
        for raised in self._raised.values():
            if isinstance(raised.error, (Error, *_DATA_DEPENDENT)) or not _fails_in_eager_mode(raised):
                raise raised.error

    def refusal(self, error: Exception, graph: fx.Graph | None, sources: Mapping[fx.Node, Any]) -> Error:
        """The error for the user. A failure that the model caught comes first, as the rest may follow from it."""
        first = next((each for each in self._raised.values() if isinstance(each.error, _DATA_DEPENDENT)), None)
        cause, raised = (first.error, first) if first else (error, self._raised.get(id(error)))
        if isinstance(cause, Error):
            return cause
        frames = list(traceback.walk_tb(error.__traceback__))
        place = raised.place if raised else where(self.provenance.modules[-1], users_line(reversed(frames)))
        if isinstance(cause, _DATA_DEPENDENT):
            return CaptureError(
                f"{place} lets a tensor's values decide what Python does, so no one graph is right for every batch. "
                f"{''.join(self._values_read(cause, graph, sources))}Use torch.cond, torch.while_loop or torch.where."
            )
        text = f"{type(error).__name__}: {error}"
        if is_users(frames[-1][0].f_code.co_filename) and not _STAND_IN.search(text):
            text = f"The code in {place} raised {text}"
            if "tensor subclasses" not in text and "data pointer" not in text:
                return CaptureError(f"{text}\nCheck that the model runs on one device with these arguments.")
        return CaptureError(
            f"Tracing failed in {place}: {type(error).__name__}: {error}\nCheck that the model runs on one device "
            "with these arguments. Code that needs a tensor's memory can be wrapped in torch.library.custom_op."
        )

    def _values_read(self, error: BaseException, graph: Any, sources: Mapping[fx.Node, Any]) -> Iterator[str]:
        """A sentence on the inputs whose values became the Python numbers that `error` is about."""
        symbols: Any = getattr(getattr(error, "cond", None), "free_symbols", set())
        nodes = [n for n in (graph.nodes if graph else ()) if symbols & set(n.meta.get("unbacked_bindings", ()))]
        found = [sources[node] for node in sorted(origins(nodes)) if node in sources]
        if found and all(source is Source.INPUT for source, _ in found):
            yield (
                f"They come from the argument {' and '.join(repr(name) for _, name in found)}, read into Python at "
                f"{self.provenance.tags[nodes[0]].line}. If they are sizes or options, pass them as Python numbers. "
            )


def _may_be_the_tracers(raised: Raised) -> bool:
    files = [frame.f_code.co_filename for frame in raised.below]
    variables = (value for frame in raised.below for value in frame.f_locals.values())
    return (
        isinstance(raised.error, Error)
        or any(file.startswith(_TRACER) and file not in _PASSING_ON for file in files)
        or (not isinstance(raised.error, AttributeError) and bool(_STAND_IN.search(str(raised.error))))
        or (isinstance(raised.error, TypeError) and any(type(x) in SYMBOLS for x in variables))
        or (isinstance(raised.error, AttributeError) and type(raised.error.obj) in SYMBOLS)
    )


def _fails_in_eager_mode(raised: Raised) -> bool:
    """Whether the torch call that failed also fails on real tensors, as `view` does on the wrong strides."""
    call = next((frame.f_locals for frame in raised.below if frame.f_code is _CALL), None)
    if call is None:
        return False

    def real(x: Tensor) -> Tensor:
        # Ones are valid in more places than zeros. A symbolic size is fixed here, as the outcome may depend on it.
        shape, strides = [int(size) for size in x.shape], [int(stride) for stride in x.stride()]
        dtype, device, requires_grad = x.dtype, x.device, x.requires_grad
        with untraced():
            ones = torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(1)
            return ones.requires_grad_(requires_grad)

    try:
        args, kwargs = tree_map_only(Tensor, real, (call["args"], call["kwargs"] or {}))
        args, kwargs = tree_map_only(torch.SymInt, int, (args, kwargs))
    except (RuntimeError, GuardOnDataDependentSymNode):
        return False
    try:
        with untraced(), patches.paused():
            call["function"](*args, **kwargs)
    except Exception:
        return True
    return False
