"""The command line: `autopar plan|dump|verify|run MODEL --mesh dp=2,tp=2`, and `autopar calibrate`.

main(["plan", "hf:openai-community/gpt2", "--mesh", "8", "--cluster", "h100"])
"""

import importlib
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 2 for flags that cannot be parsed, and 1 with one message for any other failure."""
    if arguments is None:
        importlib.import_module("autopar.cli.startup")
    from autopar.cli.app import app
    from autopar.cli.failures import describe

    try:
        app(arguments, prog_name="autopar")
    except Exception as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        sys.last_value = error  # as if uncaught, so that this rank does not wait at exit for the others to shut down
        sys.exit(1)
