"""The public calls. They import the formats when first used, which keeps `import tercet` quick."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import IO, Any, Literal, TypeAlias

from ..kernels.dtypes import Array
from ..matrix.io.stored import is_network, saving

File: TypeAlias = str | os.PathLike[str] | IO[bytes]


def save(
    file: File,
    model: Any = None,
    optimizer: Any = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    format: Literal["safetensors", "npz", "gocunets"] | None = None,
) -> None:
    """Write a checkpoint to a path, atomically, or to a binary stream.

    `model` is a dict of arrays by name, a list of them, or an object whose `state_dict()` gives one. `metadata` is
    plain data. A path that ends in .npz or .json is written in that format, unless `format` says otherwise.
    If the optimizer has a communicator only rank 0 writes, and with sharded state all ranks must call this.
    """
    from .io.refusal import naming
    from .io.streams import label_of
    from .weights import files, models, plain
    from .weights.contents import GOCUNETS, OPTIMIZER, Contents
    from .weights.gocunets import networks
    from .weights.tensor import of_view

    if model is None and optimizer is None:
        raise TypeError("save: got neither a model nor an optimizer, expected at least one")
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata: got {type(metadata).__name__}, expected a dict")
    views = {} if model is None else models.views_of(models.arrays_of(model))
    if model is not None and not views:
        raise ValueError("model: got no arrays, expected at least one")
    with saving(optimizer) as is_writer:
        if not is_writer:
            return
        sections = {} if optimizer is None else {OPTIMIZER: models.state_of(optimizer)}
        weights = {name: of_view(view) for name, view in views.items()}
        contents = Contents(weights, plain.simplified(metadata or {}, ("metadata",)), sections)
        if is_network(model) and (format or files.format_by_suffix(file)) == GOCUNETS:
            with naming(label_of(file, "write")):
                contents = networks.by_position(model, contents)
        files.write(file, contents, format)


def load(file: File, model: Any = None, optimizer: Any = None) -> dict[str, Any]:
    """Verify a file, copy it into the model and the optimizer in place, and return its metadata.

    Either may be left out. Names, shapes and dtypes must match; a file that is refused changes nothing.
    """
    from .weights.restore import restore

    return restore(file, model, optimizer)


def read_weights(file: File) -> dict[str, Array]:
    """A file's weights as new NumPy arrays, by name, with channels where PyTorch has them."""
    from .weights import files, layouts

    with files.opened(file) as contents:
        contents.verify()
        return {name: layouts.standard(tensor).numpy() for name, tensor in contents.weights.items()}


def average(files: Iterable[File], out: File, *, weights: Iterable[float] | None = None) -> None:
    """Write the mean of the models in `files` to `out`, summing in float64 and reading one file at a time.

    They are weighted by `weights`, or else by the `examples` in their metadata, or equally if none has that. A model
    that does not match the first or is not finite is refused, and nothing is written. Optimizer state is left out.
    """
    from .weights import averaging

    averaging.average(files, out, weights)


def save_filters(filters: Any, file: File, *, scale: int = 8) -> None:
    """Write a convolution's filters as a PNG, from the layer or any (out, in, rows, columns) array.

    Each value is a square of `scale` pixels. Zero is mid-grey, and the largest magnitude is black or white.
    """
    from .io import atomic
    from .io.streams import label_of
    from .pictures import png

    label_of(file, "write")
    atomic.write_bytes(file, png.encode(png.picture_of(filters, scale)))
