"""A short name for a model's bits, by which two runs can be compared."""

from __future__ import annotations

import hashlib

from ...nn import Layer


def checksum(model: Layer) -> str:
    """The first 16 digits of the SHA-256 of the model's arrays, in the order of their sorted names."""
    arrays, digest = model.state_dict(), hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].numpy().tobytes())
    return digest.hexdigest()[:16]
