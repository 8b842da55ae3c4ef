"""Each module is one command, such as `python -m benchmarks.end_to_end`. docs/performance.md lists them."""
