"""Checks that a model, as it really runs, still matches its unquantized source."""
