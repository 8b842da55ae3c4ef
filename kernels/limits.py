"""Limits of the kernels that the commands show in their help, which must not wait for torch to be imported."""

MAX_DECODE_ROWS = 8
MAX_BIASES = 1024  # For each request.
