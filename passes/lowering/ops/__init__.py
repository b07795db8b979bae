"""The lowering of each ATen operator, by family. Importing this registers those of every file here."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
