"""Hugging Face's sharded checkpoints: a JSON index whose `weight_map` gives the safetensors file of each tensor."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import PureWindowsPath
from typing import Any

from ...matrix.io.names import listed, shown
from ..io.refusal import Refusal, naming
from ..io.streams import is_path
from . import checkpoint
from .contents import Contents
from .source import HEAD, OpenFiles, Source
from .tensor import Tensor

_MAP = "weight_map"
_MAX_INDEX = 100_000_000
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NOT_SHARDS = {"gocunets": "JSON, such as an index", "npz": "a zip archive, such as a PyTorch or .npz file"}


def is_index(document: Mapping[str, Any]) -> bool:
    """gocunets JSON may have any key beside its own, so those decide first."""
    return _MAP in document and not {key.lower() for key in document} & {"layers", "dims", "data", "values"}


def _tensors_by_shard(places: Any) -> dict[str, list[str]]:
    if not isinstance(places, dict) or not places:
        raise Refusal(f"its {_MAP}: got {shown(places)}, expected an object with the file name of each tensor")
    shards: dict[str, list[str]] = {}
    for name, shard in places.items():
        if not isinstance(shard, str) or not shard:
            raise Refusal(f"the shard of {shown(name)}: got {shown(shard)}, expected a file name")
        shards.setdefault(shard, []).append(name)
    for shard in shards:
        # Windows' rules know both separators and drive letters, so an index is judged alike on every system.
        if (path := PureWindowsPath(shard)).anchor or ".." in path.parts:
            raise Refusal(f"got the shard {shown(shard)}, expected a relative name that stays in the index's folder")
        if shard.lower().endswith(_PICKLES):
            raise Refusal(
                f"got the shard {shown(shard)}, expected safetensors: such a file is a pickle, which can run code and "
                f"is never opened; use the model's model.safetensors.index.json"
            )
    return shards


def _paths(file: Any, label: str, shards: list[str]) -> list[str]:
    if not is_path(file) or not os.path.isfile(file):
        raise Refusal("got the index of a sharded model as a stream, expected its path, to find the shards beside it")
    # The index itself is not resolved: in Hugging Face's cache it links to a folder where the shards have other names.
    folder = os.path.realpath(os.path.dirname(os.fsdecode(file)))
    paths = [os.path.join(folder, shard) for shard in shards]
    if absent := [shard for shard, path in zip(shards, paths) if not os.path.isfile(path)]:
        reason = f"Found no file for the shard(s) {listed(absent)}, expected each beside the index"
        raise FileNotFoundError(errno.ENOENT, reason, label)
    return paths


def _check_places(held: Mapping[str, Tensor], shard: str, expected: list[str], places: Mapping[str, str]) -> None:
    if absent := [name for name in expected if name not in held]:
        raise Refusal(f"it lacks {listed(absent)}, expected every tensor that the index puts in it")
    for name in held:
        if name not in places:
            raise Refusal(f"it holds {shown(name)}, which the index does not list; expected only listed tensors")
        if places[name] != shard:
            raise Refusal(f"it holds {shown(name)}, expected that only in {shown(places[name])}, as the index says")


def _own_metadata(index: Mapping[str, Any]) -> dict[str, str]:
    """huggingface_hub puts the user's strings here and not in the shards. The numbers are its own totals."""
    record = index.get("metadata")
    return {key: text for key, text in record.items() if isinstance(text, str)} if isinstance(record, dict) else {}


@contextmanager
def opened(
    index: Mapping[str, Any], size: int, file: Any, label: str, detect: Callable[[bytes], str]
) -> Iterator[Contents]:
    """The shards as the one safetensors file that would hold them all."""
    if size > _MAX_INDEX:
        raise Refusal(f"got an index of {size:,} bytes, expected at most {_MAX_INDEX:,}")
    shards = _tensors_by_shard(index[_MAP])
    sources: list[Source] = []
    weights: dict[str, Tensor] = {}
    metadata: dict[str, Any] = {}

    def verify() -> None:
        for source in sources:
            source.verify()

    with closing(OpenFiles()) as files:
        for shard, path in zip(shards, _paths(file, label, list(shards))):
            source = Source(files.stream(path), 0, f"{label}: shard {shown(shard)}")
            with naming(source.label):
                if (kind := detect(source.read_at(0, min(HEAD, source.size)))) in _NOT_SHARDS:
                    raise Refusal(f"got {_NOT_SHARDS[kind]}, expected a safetensors file")
                part = checkpoint.read(source)
                _check_places(part.weights, shard, shards[shard], index[_MAP])
            shared = metadata if sources else part.metadata
            metadata = {key: value for key, value in part.metadata.items() if key in shared and shared[key] == value}
            weights |= part.weights
            sources.append(source)
        metadata |= _own_metadata(index)
        origin = f"safetensors, in {len(sources):,} shard(s)"
        yield Contents(checkpoint.in_natural_order(weights), metadata, origin=origin, verify=verify)
