"""Imported, for its effect, by a process that exists only to run one command.

Importing torch and tracing make millions of lasting objects. With the default thresholds, searching them for cycles
again and again, and once more at exit, takes about 40% of a short command's time.
"""

import atexit
import gc
import sys

gc.set_threshold(200_000, 20, 20)


@atexit.register
def _skip_last_collection() -> None:
    # Triton's bindings print every object that is still alive at exit.
    if "triton" not in sys.modules:
        gc.freeze()
