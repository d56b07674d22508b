"""Checkpoints, weight files and data sets. Each weight format reads into, and writes from, a `Contents`."""

from typing import TYPE_CHECKING

__all__ = ["Dataset", "read_dataset"]

if TYPE_CHECKING:
    from .datasets import Dataset, read_dataset
else:

    def __getattr__(name: str) -> object:
        # The readers are imported when first used, which keeps `import tercet` quick.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import datasets

        return getattr(datasets, name)
