"""Prints the seconds from a library's import to the end of its first step: `python -m benchmarks.first_step ...`."""

from __future__ import annotations

import sys
import time

import tercet

from . import trainers
from .adams import peer
from .harness import Bench
from .networks import NETWORKS


def main(library: str, device: str, name: str) -> None:
    """Opening the device counts, but only for the library that uses it."""
    if library == "jax":
        peer("jax.numpy")
        tercet.get_device(device)
    make, network = getattr(trainers, f"with_{library}"), NETWORKS[name]._replace(count=1)
    start = time.perf_counter()
    run, wait, _ = make(Bench(tercet.get_device(device)), network, 0.5)
    run()
    wait()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
