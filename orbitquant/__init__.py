"""A fast single-user runtime for 4-bit language and song models."""

import pkgutil

# A checkout shadows the installed package, whose compiled extensions it then still needs.
__path__ = pkgutil.extend_path(__path__, __name__)

from orbitquant.errors import FallbackWarning, InputError, NumericalError
from orbitquant.runtime.load import load

__version__ = "0.2.0"
__all__ = ["FallbackWarning", "InputError", "NumericalError", "__version__", "load"]
