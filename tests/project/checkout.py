"""Where things are in the repository."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOT_INSTALLED = {"tests", "benchmarks", "examples", "docs", "scripts"}


def source_folders():
    """Found on disk and not in setup.cfg, so that one left out of it is noticed."""
    return sorted({path.parent.name for path in ROOT.glob("[!.]*/*.py")} - NOT_INSTALLED)


def installed_path(path):
    """Where a source file lies in a wheel."""
    folder, *rest = path.relative_to(ROOT).parts
    return "/".join(["tercet", *rest] if folder == "api" else ["tercet", folder, *rest])
