"""Each module here is a suite, found by its file name.

It defines `workloads(bench: Bench) -> dict[str, Workload]`: what it can measure on `bench.device`, by name. That call
must be cheap; the work is done when a workload is called.
"""
