"""NumPy's .npz archives, without pickle. Metadata goes in the archive's comment, which NumPy ignores."""

from __future__ import annotations

import copy
import math
import re
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NoReturn

import numpy as np

from ...kernels.dtypes import Array, DType
from ...kernels.layout import Shape
from ...matrix.io.names import listed, shown
from ..io.refusal import Refusal
from . import layouts, plain
from .checkpoint import VERSION, check_version
from .contents import OPTIMIZER, Contents
from .source import Source
from .tensor import Tensor, blocks, bytes_of, checked_shape, from_bytes

PICKLE = (
    "it is a PyTorch or TorchScript file, or another pickle, which can run code and is never opened; if you trust it, "
    "convert it with tercet.save('out.safetensors', model=torch.load(path, weights_only=True)), "
    "or model=torch.jit.load(path) for TorchScript"
)
_SUFFIX, _MAGIC, _COMMENT = ".npy", b"\x93NUMPY", b'{"tercet.version":'
_TYPES = "b1|[iu][1248]|f[248]|c8|c16"
_MAX_HEADER = 10_000
# The zip format's limit on the bytes of a member's name, and of the comment.
MAX_TEXT = 65_535
# Deflate cannot compress by more than this factor, so a member that claims more is damaged.
_MAX_RATIO = 1032
# The end record: its mark, the count of members, and the comment's length. The count stops at `_MANY`.
_END, _MANY = struct.Struct("<4s6xH8xH"), 0xFFFF
_FIELDS = {"descr": r"""['"]([^'"]*)['"]""", "fortran_order": "(True|False)", "shape": r"\(([^()]*)\)"}


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    # RuntimeError is for encryption, and includes NotImplementedError.
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError) as error:
        raise Refusal(f"the archive is truncated, damaged or encrypted: {shown(str(error))}") from None


def _open(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile would stop at the declared size, and could not tell that there is more.
    unlimited = copy.copy(member)
    unlimited.file_size = sys.maxsize
    return archive.open(unlimited)


def _read(stream: IO[bytes], count: int, what: str) -> bytes:
    if len(data := stream.read(count)) < count:
        raise Refusal(f"{what} is truncated: it unpacks to less than it declares")
    return data


def _read_header(stream: IO[bytes], what: str) -> tuple[DType, Shape, bool]:
    """The header is a Python literal. It is matched here, and never evaluated."""
    start = _read(stream, 8, what)
    if start[:6] != _MAGIC or start[6] not in (1, 2, 3):
        raise Refusal(f"{what} starts with {start!r}, expected a NumPy array of format version 1 to 3")
    length = int.from_bytes(_read(stream, 2 if start[6] == 1 else 4, what), "little")
    if length > _MAX_HEADER:
        raise Refusal(f"{what} declares a header of {length:,} bytes, expected at most {_MAX_HEADER:,}")
    text = _read(stream, length, what).decode("latin-1")
    found = [re.search(rf"""['"]{key}['"]\s*:\s*{value}""", text) for key, value in _FIELDS.items()]
    if len(fields := [match[1] for match in found if match]) < len(_FIELDS):
        raise Refusal(f"the header of {what}: got {shown(text.strip())}, expected a plain dtype, an order and a shape")
    code, order, lengths = fields
    if not re.fullmatch(f"[<>|=]?({_TYPES})", code):
        reason = "Python objects, which need pickle" if "O" in code else f"the dtype {shown(code)}"
        raise Refusal(f"{what} holds {reason}, expected booleans, integers, floats or complex numbers")
    words = [word.strip().removesuffix("L") for word in lengths.split(",") if word.strip()]
    shape = [int(word) if re.fullmatch("-?[0-9]{1,99}", word) else word for word in words]
    return np.dtype(code), checked_shape(shape, f"the shape of {what}"), order == "True"


def _tensor(source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Tensor:
    what = shown(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Refusal(f"{what} is packed with method {member.compress_type}, expected it stored or deflated")
    if member.file_size > member.compress_size * (_MAX_RATIO if member.compress_type else 1):
        raise Refusal(
            f"{what} declares {member.file_size:,} bytes, more than its {member.compress_size:,} can unpack to"
        )
    with _open(archive, member) as stream:
        dtype, shape, is_fortran = _read_header(stream, what)
        start = stream.tell()
    if (length := member.file_size - start) != (nbytes := math.prod(shape) * dtype.itemsize):
        fault = "unpacks to more than it declares" if length > nbytes else "does not match its shape"
        raise Refusal(f"{what} {fault}: got {length:,} bytes, expected {nbytes:,} for {dtype} of shape {shape}")
    stored = shape[::-1] if is_fortran else shape

    def pieces() -> Iterator[Array]:
        with _unpacking(), _open(archive, member) as stream:
            _read(stream, start, what)
            for _, size in blocks(stored):
                yield from_bytes(_read(stream, size * dtype.itemsize, what), dtype)
            # Reaching the end also makes zipfile compare its checksum.
            if stream.read(1):
                raise Refusal(f"{what} unpacks to more than the {member.file_size:,} bytes that it declares")

    tensor = Tensor(dtype.newbyteorder("="), stored, source.watch(name, pieces))
    return tensor.rearranged(shape, np.transpose) if is_fortran else tensor


def _check_complete(source: Source, archive: zipfile.ZipFile) -> None:
    """zipfile accepts a comment that is cut short, and a damaged directory that hides members."""
    mark, count, length = _END.unpack(source.read_at(source.size - len(archive.comment) - _END.size, _END.size))
    if mark != b"PK\5\6" or length != len(archive.comment) or count not in (len(archive.infolist()), _MANY):
        raise Refusal("the archive is truncated or damaged: its last record does not match its directory")


def read(source: Source) -> Contents:
    weights = {}
    with _unpacking():
        archive = zipfile.ZipFile(source)
        _check_complete(source, archive)
        members = [member for member in archive.infolist() if member.file_size or not member.filename.endswith("/")]
        if any(member.filename.endswith(".pkl") for member in members):
            raise Refusal(PICKLE)
        if sum(member.compress_size for member in members) > source.size:
            raise Refusal("the archive is truncated or its members overlap: together they declare more than it holds")
        if others := [member.filename for member in members if not member.filename.endswith(_SUFFIX)]:
            raise Refusal(f"got an archive with {listed(others)}, expected only {_SUFFIX} members")
        for member in members:
            if (name := member.filename.removesuffix(_SUFFIX)) in weights:
                raise Refusal(f"got {shown(name)} twice, expected each name once")
            weights[name] = _tensor(source, archive, member, name)
    record = {}
    if archive.comment.startswith(_COMMENT):
        record = plain.parse(archive.comment, "the archive's comment")
        check_version(record["tercet.version"])
    return Contents(weights, *plain.metadata_and_sections(record, {}), "npz")


def _refuse_section(_: object, path: plain.Path) -> NoReturn:
    raise Refusal(f"an .npz file cannot hold the section {shown(path[0])}; leave it out, or write a checkpoint")


def _comment(contents: Contents) -> bytes:
    if OPTIMIZER in contents.sections:
        _refuse_section(None, (OPTIMIZER,))
    if not contents.metadata and not contents.sections:
        return b""
    record = plain.tagged(contents.metadata, _refuse_section), plain.tagged(contents.sections, _refuse_section)
    comment = plain.dump({"tercet.version": str(VERSION), "metadata": record[0], "sections": record[1]}).encode()
    if len(comment) > MAX_TEXT:
        raise Refusal(f"the metadata takes {len(comment):,} bytes, and an .npz file holds at most {MAX_TEXT:,}")
    return comment


def _obstacle(name: str, tensor: Tensor) -> str | None:
    if tensor.dtype.type.__module__ != "numpy":
        return str(tensor.dtype)
    if not layouts.is_standard(tensor):
        return tensor.layout
    return "its name" if "\0" in name or "\\" in name or len(name.encode()) > MAX_TEXT - len(_SUFFIX) else None


def write(out: Any, contents: Contents) -> None:
    comment = _comment(contents)
    if wrong := [f"{shown(name)} ({why})" for name, x in contents.weights.items() if (why := _obstacle(name, x))]:
        raise Refusal(f"an .npz file cannot hold {listed(wrong, str)}; it takes NumPy's own dtypes, in NCHW order")
    # Not closed after an error: with a directory at its end, half an archive would pass for a whole one.
    archive = zipfile.ZipFile(out, "w")
    try:
        archive.comment = comment
        for name, tensor in contents.weights.items():
            with archive.open(zipfile.ZipInfo(name + _SUFFIX), "w", force_zip64=True) as member:
                header = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for piece in tensor.pieces():
                    member.write(bytes_of(piece))
        archive.close()
    finally:
        archive.fp = None
