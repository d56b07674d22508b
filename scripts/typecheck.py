"""Run mypy on the source. Any options are passed on.

mypy cannot follow the `package_dir` mapping of setup.cfg, so it is shown the installed layout as a tree of links.
"""

import configparser
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def link_packages(tree: Path) -> None:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    for line in config["options"]["package_dir"].strip().splitlines():
        package, folder = (part.strip() for part in line.split("="))
        place = tree.joinpath(*package.split("."))
        place.mkdir(parents=True, exist_ok=True)
        for entry in (ROOT / folder).iterdir():
            (place / entry.name).symlink_to(entry)


def main() -> int:
    with tempfile.TemporaryDirectory() as tree:
        link_packages(Path(tree))
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        return subprocess.call([sys.executable, "-m", "mypy", *options, "-p", "tercet", *sys.argv[1:]], cwd=tree)


if __name__ == "__main__":
    sys.exit(main())
