"""A fast single-user runtime for 4-bit language and song models."""

import pkgutil
from typing import TYPE_CHECKING

# A checkout shadows the installed package, whose compiled extensions it then still needs.
__path__ = pkgutil.extend_path(__path__, __name__)

from orbitquant.errors import FallbackWarning, InputError, NumericalError

__version__ = "0.2.0"
__all__ = ["FallbackWarning", "InputError", "NumericalError", "__version__", "load"]

if TYPE_CHECKING:
    from orbitquant.runtime.load import load
else:

    def __getattr__(name: str) -> object:
        """Imports `load`, and torch with it, only when it is asked for. The command's help needs neither."""
        if name != "load":
            raise AttributeError(f"module 'orbitquant' has no attribute {name!r}")
        from orbitquant.runtime.load import load

        return load

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
