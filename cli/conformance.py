"""Check devices against independent references.

The table gives each feature's worst error in units in the last place (ulp), and whether its bits are those of every
exact device. Below it are the checksums of the weights after three short training runs. The exit status is 1 if a case
fails.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..devices import Device, DeviceError
from ..devices.registry import get_device, scan_devices

if TYPE_CHECKING:
    from ..conformance import Case, Result

_LISTED_FAILURES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action="append", help="a device to check; may be repeated (default: all usable)")
    parser.add_argument("--full", action="store_true", help="every operation in every dtype; about 1,100 kernels")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the cases with this in their names")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from ..conformance import cases

    chosen = [case for case in cases(full=arguments.full) if arguments.only in str(case)]
    if not chosen:
        raise ValueError(f"--only: no case has {arguments.only!r} in its name, such as 'products/float32-small'")
    devices, unusable = _open(arguments.device)
    reports = [_report(device, _try(device, chosen)) for device in devices]
    passed = all(report["passed"] for report in reports)
    if arguments.json:
        whole = {"passed": passed, "full": arguments.full, "devices": reports, "unusable": unusable}
        print(json.dumps(whole, indent=2, allow_nan=False))
    else:
        _print_table(reports)
        _print_checksums(reports)
        for name, reason in unusable.items():
            print(f"{name}: not checked: {reason}")
        for report in reports:
            _print_verdict(report)
    return 0 if passed else 1


def _open(names: Sequence[str] | None) -> tuple[list[Device], dict[str, str]]:
    try:
        found = list(scan_devices()) if names is None else [(name, get_device(name)) for name in names]
    except (DeviceError, ValueError):
        raise
    except Exception as error:
        # A back end that is still being written may raise anything.
        raise DeviceError(f"opening a device failed with {error!r}") from error
    devices = dict.fromkeys(device for _, device in found if not isinstance(device, DeviceError))
    return list(devices), {name: str(error) for name, error in found if isinstance(error, DeviceError)}


def _try(device: Device, chosen: Sequence[Case]) -> list[Result]:
    results = []
    for number, case in enumerate(chosen, 1):
        _show_progress(f"{device}: {number} of {len(chosen)}, {case}")
        results.append(case.run(device))
    _show_progress("")
    return results


def _show_progress(text: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r{text:79.79}\r", end="", file=sys.stderr, flush=True)


def _report(device: Device, results: Sequence[Result]) -> dict[str, Any]:
    names = dict.fromkeys(result.case.feature for result in results)
    return {
        "name": device.info.name,
        "description": device.info.description,
        "exact": device.info.exact,
        "passed": all(result.passed for result in results),
        "cases": len(results),
        "features": {name: _summary([result for result in results if result.case.feature == name]) for name in names},
        "checksums": {
            result.case.name: dict(zip(("got", "expected"), result.checksums)) for result in results if result.checksums
        },
        "failures": {str(result.case): result.failure for result in results if not result.passed},
    }


def _summary(results: Sequence[Result]) -> dict[str, Any]:
    worst = max(result.error for result in results)
    compared = [result.same_bits for result in results if result.same_bits is not None]
    return {
        "cases": len(results),
        "failed": sum(not result.passed for result in results),
        # JSON has no infinity.
        "worst_ulp": worst if math.isfinite(worst) else None,
        "same_bits": all(compared) if compared else None,
    }


def _cell(summary: dict[str, Any]) -> str:
    if summary["failed"]:
        return f"FAILED {summary['failed']} of {summary['cases']}"
    bits = {True: ", same bits", False: ", other bits", None: ""}[summary["same_bits"]]
    return f"{summary['worst_ulp']:.2f} ulp{bits}"


def _print_table(reports: Sequence[dict[str, Any]]) -> None:
    columns = [["", *reports[0]["features"]]]
    for report in reports:
        title = f"{report['name']} ({'exact' if report['exact'] else 'not exact'})"
        columns.append([title, *map(_cell, report["features"].values())])
    _print_columns(columns)


def _print_checksums(reports: Sequence[dict[str, Any]]) -> None:
    expected = {run: pair["expected"] for report in reports for run, pair in report["checksums"].items()}
    if expected:
        columns = [["checksum", *expected], ["expected", *expected.values()]]
        for report in reports:
            columns.append([report["name"], *(report["checksums"].get(run, {}).get("got", "-") for run in expected)])
        _print_columns(columns)


def _print_columns(columns: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns):
        print("   ".join(map(str.ljust, row, widths)).rstrip())
    print()


def _print_verdict(report: dict[str, Any]) -> None:
    failures = list(report["failures"].items())
    verdict = f"FAILED {len(failures)} of" if failures else "passed"
    print(f"{report['name']}: {verdict} {report['cases']} case(s) on {report['description']}")
    for name, failure in failures[:_LISTED_FAILURES]:
        # A compiler's error goes on with the whole source.
        print(f"  {name}: " + "\n    ".join(failure.splitlines()[:3]))
    if len(failures) > _LISTED_FAILURES:
        print(f"  and {len(failures) - _LISTED_FAILURES} more, which --json lists")
