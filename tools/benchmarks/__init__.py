"""The parts of tools/benchmark.py. Each has `measure(workload, race)`, which returns figures."""
