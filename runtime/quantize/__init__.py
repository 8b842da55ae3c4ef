"""Turns an unquantized model into a quantized folder."""
