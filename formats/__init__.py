"""Checkpoints, weight files and data sets. Each weight format reads into, and writes from, a `Contents`."""

from .datasets import Dataset, read_dataset

__all__ = ["Dataset", "read_dataset"]
