"""Measurements, each run as `python -m benchmarks.NAME`. `docs/benchmarks.md` has the results."""
