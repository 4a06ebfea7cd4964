"""The parts of tools/benchmark.py. Each has `measure(workload, race)`, and `summary(figures)`."""
