"""Limits of the kernels that the commands show in their help, which must not wait for torch to be imported."""

MAX_DECODE_ROWS = 8
MAX_BIASES = 1024  # For each request.
BLOCK_POSITIONS = 4  # In a block that an indexer chooses.
MAX_INDEX_HEADS = 16
MAX_INDEX_BUDGET = 8192  # The positions that an indexer may choose for a query.
