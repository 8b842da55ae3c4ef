"""Packages that only some commands need."""

from importlib.util import find_spec

from orbitquant.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(f"this needs {' and '.join(missing)}. Run: pip install 'orbitquant-runtime[{extra}]'")
