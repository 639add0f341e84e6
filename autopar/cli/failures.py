"""Turns any exception into one message. AUTOPAR_TRACEBACK=1 adds the traceback."""

import os
import sysconfig
import traceback
from pathlib import Path

from autopar.errors import Error

_PACKAGE = Path(__file__).parent.parent
# In a checkout, `passes` lies beside the package.
_LIBRARIES = (str(_PACKAGE), str(_PACKAGE.parent / "passes"), sysconfig.get_path("stdlib"), "<")


def describe(error: BaseException) -> str:
    if os.environ.get("AUTOPAR_TRACEBACK") == "1":
        return "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, Error):
        return str(error)
    # The innermost line of the user's own code, which is most often where the mistake is.
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(_LIBRARIES) and "-packages" not in each.filename]
    place = f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{type(error).__name__}: {error}{place}\nSet AUTOPAR_TRACEBACK=1 for the full traceback."
