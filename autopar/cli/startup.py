"""Imported, for its effect, by a process that exists only to run one command.

Importing torch and tracing make millions of lasting objects. With the default thresholds, searching them for cycles
again and again, and once more at exit, takes about 40% of a short command's time.
"""

import atexit
import gc

gc.set_threshold(200_000, 20, 20)
atexit.register(gc.freeze)
