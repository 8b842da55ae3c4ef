"""The sizes in which the engine does its work, and for which its memory is planned."""

PREFILL_CHUNKS = {"cpu": 512, "cuda": 2048}  # In tokens. The second is an estimate: 512 rows fill half of an H100.
SHORT_PREFILL = 128  # A prefill of up to so many tokens may run while another has paused within its chunk.
LONGEST_TWO_WAY_SPAN = 1120  # Gemma 4's largest image. No chunk may end within it, so it can be longer than a chunk.
HEAD_ROWS = 128  # Teacher forcing computes so many rows of logits at a time, since each can take a megabyte.
_SMALLEST_CONTEXT_BUCKET = 512


def context_bucket_for(length: int) -> int:
    """Rounds a sequence's length up to 512, 2048, 8192 and so on.

    A step is recorded for each such bucket, since a GPU launches attention for every position that a step might see.
    """
    bucket = _SMALLEST_CONTEXT_BUCKET
    while bucket < length:
        bucket *= 4
    return bucket
