"""The built-in formulas, a family to a module. Every module here is imported, which registers its formulas."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
