"""From an unquantized model to a quantized folder."""
