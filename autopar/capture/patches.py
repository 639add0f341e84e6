"""Every temporary change to torch's own functions, under one lock.

    with patched(torch, "any", replacement):
        ...

Only the thread that made a patch gets the replacement, and only while the patch lasts. Any other caller gets the
original, even one that looked the function up meanwhile and kept it.
"""

import functools
import gc
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

LOCK = threading.RLock()  # a trace holds it from start to end
_ABSENT: Any = object()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replacements: dict[tuple[int, str], Callable[..., Any]] = {}


_thread = _Thread()
_switches = weakref.WeakSet[Any]()


def is_patch(value: Any) -> bool:
    return type(value) is types.FunctionType and value in _switches


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for all threads, so `value` itself must act as before in the others."""
    with LOCK:
        # A metaclass may have its own idea of what setting an attribute means.
        before, base = vars(owner).get(name, _ABSENT), type if isinstance(owner, type) else object
        base.__setattr__(owner, name, value)  # type: ignore[call-arg,arg-type]
        try:
            yield
        finally:
            if vars(owner).get(name) is value:  # Otherwise a library has since made a patch of its own, to keep.
                base.__delattr__(owner, name) if before is _ABSENT else base.__setattr__(owner, name, before)  # type: ignore[call-arg,arg-type]


@contextmanager
def claimed_class(kind: type, answer: Callable[[Any], type]) -> Iterator[None]:
    """Has `answer` say what `__class__` is for the objects of `kind`, in all threads."""
    # Setting that attribute would change the metaclass, and a __getattribute__ would slow every other read.
    (members,) = gc.get_referents(vars(kind))
    with LOCK:
        members["__class__"] = property(answer)
        kind.__doc__ = kind.__doc__  # Any assignment makes Python forget what it has looked up in the class.
        try:
            yield
        finally:
            removed = members.pop("__class__")  # kept alive until it is forgotten
            kind.__doc__ = kind.__doc__
            del removed


@contextmanager
def _replacing(replacements: dict[tuple[int, str], Callable[..., Any]]) -> Iterator[None]:
    before, _thread.replacements = _thread.replacements, replacements
    try:
        yield
    finally:
        _thread.replacements = before


def paused() -> AbstractContextManager[None]:
    """Gives this thread the originals for a while."""
    return _replacing({})


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Sends this thread's calls of a module's function or a class's method to `replacement`."""
    with LOCK:
        key, original = (id(owner), name), getattr(owner, name)

        @functools.wraps(original, updated=())
        def switch(*args: Any, **kwargs: Any) -> Any:
            return _thread.replacements.get(key, original)(*args, **kwargs)

        _switches.add(switch)
        with swapped(owner, name, switch), _replacing(_thread.replacements | {key: replacement}):
            yield
