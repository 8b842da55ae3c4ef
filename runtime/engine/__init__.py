"""Runs requests on a network: the scheduler, the decode step and the paged cache.

Begin with `scheduler.py`. Admission is in `admission.py`, prefix reuse in `paged_cache.py` and `disk/`, and speculative
decoding in `speculation.py`.
"""
