"""Measure Tercet beside its peers. The exit status is 1 if a workload fails to run, not if it misses a target."""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tercet

from . import report, suites
from .harness import Bench, Workload

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or opencl, with an optional :index")
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="run these workloads alone")
    parser.add_argument("--list", action="store_true", help="name the device's workloads, and run none")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--rounds", type=int, default=Bench.rounds, help="turns for each contender (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; the times mean little")
    return parser


def _bench(arguments: argparse.Namespace) -> Bench:
    if arguments.rounds < 1:
        raise ValueError(f"--rounds: got {arguments.rounds}, expected at least 1")
    bench = Bench(tercet.get_device(arguments.device), arguments.rounds)
    if arguments.quick:
        return replace(bench, rounds=1, burst=0.002, pause=0.0)
    # On a GPU no contender has threads that spin, and a long rest lets its clocks fall.
    return replace(bench, burst=0.03, pause=0.002) if bench.is_gpu else bench


def _choose(bench: Bench, names: Sequence[str], only: Sequence[str] | None) -> list[tuple[str, str, Workload]]:
    if unknown := [name for name in names if name not in SUITES]:
        raise ValueError(f"SUITE: got {', '.join(unknown)}, expected any of {', '.join(SUITES)}")
    offered = [
        (suite, name, workload)
        for suite in dict.fromkeys(names or SUITES)
        for name, workload in importlib.import_module(f"{suites.__name__}.{suite}").workloads(bench).items()
    ]
    known = dict.fromkeys(name for _, name, _ in offered)
    if unknown := [name for name in only or () if name not in known]:
        raise ValueError(f"--only: got {', '.join(unknown)}, expected any of {', '.join(known)} on {bench.device}")
    return [entry for entry in offered if only is None or entry[1] in only]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        bench = _bench(arguments)
        chosen = _choose(bench, arguments.suites, arguments.only)
        if arguments.json and not arguments.list:
            arguments.json.touch()
    except (ValueError, OSError, tercet.DeviceError) as error:
        parser.error(str(error))
    if arguments.list:
        print("\n".join(f"{suite} {name}" for suite, name, _ in chosen))
        return 0

    machine = report.describe(bench)
    print(*(f"{key + ':':<10}{text}" for key, text in machine.items()), "", report.HEADER, sep="\n", flush=True)
    results: list[dict[str, Any]] = []
    failed = []
    for suite, name, workload in chosen:
        try:
            rows = workload()
        except Exception:
            traceback.print_exc()
            failed.append(f"{suite} {name}")
            rows = []
        print(*report.lines(name, rows), sep="\n", flush=True)
        results += [{"suite": suite, "workload": name, **asdict(row), "met": row.met} for row in rows]
        # Written each time, so that a run that is cut short keeps what it has.
        if arguments.json:
            arguments.json.write_text(json.dumps({**machine, "results": results, "failed": failed}, indent=1) + "\n")
        gc.collect()
        bench.device.release_memory()

    verdicts = [result["met"] for result in results]
    print(f"\n{verdicts.count(True)} target(s) met, {verdicts.count(False)} missed")
    if failed:
        print(f"failed to run: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
