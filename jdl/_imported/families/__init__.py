"""The families of detectors' files. Each is one module here, which defines FAMILY.

Those whose names start with an underscore follow from a file's format, so a user never names them. This module
imports no JAX, so that the command line can list the others at once.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jdl._imported.family import Family

_MODULES = {each.name.lstrip("_"): each.name for each in pkgutil.iter_modules(__path__)}
ALL_FAMILIES = tuple(_MODULES)
FAMILIES = tuple(name for name, module in _MODULES.items() if name == module)


def family_named(name: str) -> "Family":
    return importlib.import_module(f"{__name__}.{_MODULES[name]}").FAMILY
