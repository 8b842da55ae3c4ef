"""The disk cache: a tier below the prefix cache, which keeps pages and snapshots for later processes.

Begin with `disk_cache.py`.
"""
