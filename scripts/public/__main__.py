"""Record additions to the public surface, in its pinned list and in docs/api.md: `python -m scripts.public`."""

import sys

from . import pins, reference

lost = [
    f"[{section}] {line}"
    for section, lines in pins.pinned().items()
    for line in pins.broken(lines, pins.current(section) if section in pins.SECTIONS else [])
]
if lost:
    sys.exit("\n  ".join(["Nothing was written, because programs may rely on what has gone or changed:", *lost]))
pins.PINNED.write_text(pins.text(), encoding="utf-8")
reference.PAGE.write_text(reference.text(), encoding="utf-8")
