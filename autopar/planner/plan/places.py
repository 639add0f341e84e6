"""Source lines as plans and reports give them, which says nothing of the machine that made them.

/opt/venv/site-packages/transformers/masking_utils.py:174    ->    transformers/masking_utils.py:174
"""

import os
import re
from functools import lru_cache
from pathlib import PurePath
from typing import Annotated

from pydantic import AfterValidator

_FILE = re.compile(r"(?:^|(?<= at ))(?:/|[A-Za-z]:\\)[^\n]*?(?=:[0-9])")


@lru_cache(maxsize=1024)
def short_file(file: str) -> str:
    """From the top of its package; outside one, its name alone."""
    path = top = PurePath(file)
    while top.parent != top.parent.parent and os.path.isfile(top.parent / "__init__.py"):
        top = top.parent
    return path.relative_to(top.parent).as_posix()


def without_folders(text: str) -> str:
    """A source line, or a sentence with " at " before each."""
    return _FILE.sub(lambda match: short_file(match[0]), text)


Portable = Annotated[str, AfterValidator(without_folders)]
