"""MNIST and Fashion-MNIST, fetched once into the user's cache."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import io
import os
import urllib.error
import urllib.request
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...devices.backends.cache import cache_folder
from ...matrix.io.streams import read_up_to
from ..io import temporaries
from ..io.atomic import replacing
from ..io.sharing import open_to_read
from .samples import Report

_TIMEOUT_SECONDS = 30


class File(NamedTuple):
    name: str
    #: Both are of the unpacked file, because mirrors compress it in different ways.
    size: int
    sha256: str


class Published(NamedTuple):
    homes: tuple[str, ...]
    files: tuple[File, ...]


def _like_mnist(*checksums: str) -> tuple[File, ...]:
    names = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
    return tuple(map(File, names, (47_040_016, 60_008, 7_840_016, 10_008), checksums))


SETS = {
    "mnist": Published(
        ("https://storage.googleapis.com/cvdf-datasets/mnist", "https://ossci-datasets.s3.amazonaws.com/mnist"),
        _like_mnist(
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Published(
        (
            "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        ),
        _like_mnist(
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def _folder(name: str) -> Path:
    if chosen := os.environ.get("TERCET_DATA_DIR"):
        return Path(os.path.expanduser(chosen), name)
    if (cache := cache_folder()) is None:
        raise OSError(f"{name}: there is no usable cache folder to download it to; set TERCET_DATA_DIR to one")
    return cache / "data" / name


def _verify(data: bytes, file: File) -> bytes:
    if len(data) != file.size:
        raise ValueError(f"got {'more' if len(data) > file.size else f'{len(data):,}'} bytes, expected {file.size:,}")
    if (checksum := hashlib.sha256(data).hexdigest()) != file.sha256:
        raise ValueError(f"got the SHA-256 checksum {checksum}, expected {file.sha256}")
    return data


def _is_stored(path: Path, file: File) -> bool:
    with suppress(FileNotFoundError, ValueError), open_to_read(path) as stream:
        return bool(_verify(stream.read(file.size + 1), file))
    return False


def _get(url: str, file: File) -> bytes:
    try:
        response = urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()
        raise
    with response:
        # Gzip adds a little to what it cannot shrink.
        data = read_up_to(response, file.size + file.size // 100 + 4096)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(file.size + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"the download is damaged or cut short ({error})") from None
    return _verify(data, file)


def _get_from_any(name: str, homes: list[str], file: File, report: Report) -> bytes:
    failures = []
    for home in tuple(homes):
        url = f"{home}/{file.name}.gz"
        report(f"downloading {url}")
        try:
            return _get(url, file)
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"  {url}: {error.reason if type(error) is urllib.error.URLError else error}")
            # The next file should not wait for it again.
            homes.append(homes.pop(0))
    advice = "Check the network, set TERCET_DATA_MIRROR to a mirror, or give the path of a copy."
    raise OSError("\n".join([f"{name}: could not download {file.name}", *failures, advice]))


def fetch(name: str, report: Report) -> Path:
    """The folder with the set's files, which are checked on every use and replaced if they are damaged."""
    folder, mirror = _folder(name), os.environ.get("TERCET_DATA_MIRROR")
    homes = [f"{mirror.rstrip('/')}/{name}"] if mirror else list(SETS[name].homes)
    for file in SETS[name].files:
        # If another process has completed a killed download, no later save would clear up after it.
        temporaries.remove_abandoned(os.path.realpath(folder / file.name))
    missing = [file for file in SETS[name].files if not _is_stored(folder / file.name, file)]
    for file in missing:
        folder.mkdir(parents=True, exist_ok=True)
        data = _get_from_any(name, homes, file, report)
        with replacing(str(folder / file.name)) as out:
            out.write(data)
    if missing:
        report(f"saved {name} in {folder}")
    return folder
