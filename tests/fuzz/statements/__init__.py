"""One short function for each kind of statement. Every module here is imported, so a new one needs no listing.

@statement()
def softmax(body):
    x = body.value()
    body.assign(f"{x}.softmax({body.dim(x)})")
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
