"""The `Device` protocol: all that a back end has to supply."""

from __future__ import annotations

import sys
from abc import abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Protocol, TypeAlias, runtime_checkable

from ..kernels.dtypes import Array
from ..kernels.kernel import Kernel, Launch, Schedule
from ..kernels.layout import Layout

if TYPE_CHECKING:
    from .adam import AdamKernel

#: Work that is ready to run, any number of times. Calling it queues the work, in order, and need not wait.
Command: TypeAlias = Callable[[], object]

#: What every device supplies without writing it. Those kernels are built on this protocol, so they register here.
STANDARD_KERNELS: dict[str, Callable[[Device, object], AdamKernel]] = {}


class DeviceError(RuntimeError):
    """A device is missing or unusable, or its compiler failed."""


class Buffer(NamedTuple):
    """A place in a device's memory."""

    #: Keeps the memory alive. Where memory is "opaque" it also identifies it, by equality.
    handle: Any
    #: A pointer, or where memory is "opaque" a byte offset from the start of the handle's memory.
    address: int

    def at(self, offset: int) -> Buffer:
        return Buffer(self.handle, self.address + offset)

    def __reduce_ex__(self, _: object) -> NoReturn:
        # A copy of the handle beside the old address would write to memory that it does not own.
        raise TypeError("device memory cannot be pickled or deep-copied; a Matrix, a layer or an optimizer can")


class Pointers(Sequence[Buffer]):
    """Buffers with no handles, in a form that a table can take as it is."""

    __slots__ = ("addresses",)

    def __init__(self, addresses: array[int]) -> None:
        self.addresses = addresses

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, index: Any) -> Any:
        found = self.addresses[index]
        return Pointers(found) if isinstance(index, slice) else Buffer(None, found)


def addresses_and_handles(buffers: Sequence[Buffer]) -> tuple[Sequence[int], object]:
    """The addresses for a launch's table, and an object that the command must keep so that their memory lives."""
    if type(buffers) is Pointers:
        return buffers.addresses, None
    return [buffer.address for buffer in buffers], tuple(buffers)


@dataclass(frozen=True, eq=False)
class DeviceInfo:
    """What a device is and what it can do."""

    #: What `get_device` takes, such as "cuda:0".
    name: str
    #: The hardware and the compiler, for people.
    description: str
    _: KW_ONLY
    #: "host": addresses are this process's pointers. "device": they are the device's. "opaque": they are offsets.
    memory: Literal["host", "device", "opaque"]
    schedule: Schedule
    #: Whether the device gives the same bits as every other exact device.
    exact: bool
    float64: bool = True
    #: The most bytes in one allocation.
    max_buffer: int = sys.maxsize
    #: The language in which users are shown its kernels.
    dialect: Literal["c", "cuda", "opencl"] = "c"


@runtime_checkable
class Device(Protocol):
    """A place where arrays live and kernels run. Subclass it and write the abstract methods.

    Writes, reads and commands take effect in the order in which they are called.
    """

    info: DeviceInfo

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Memory with any contents, aligned to 8 bytes at least, or a `MemoryError`.

        It is freed with its handle, but not before the work that is already queued has finished with it.
        """

    @abstractmethod
    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        """Copy bytes, or a flat uint8 array, to the device. The caller may change `data` afterwards."""

    @abstractmethod
    def read(self, buffer: Buffer, out: Array) -> None:
        """Fill a flat uint8 array from the device, and wait for that."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> Any:
        """A program for `bind`. Tercet asks once for each kernel."""

    @abstractmethod
    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        """A command that runs the launch on these buffers and keeps their handles alive.

        Where memory is not "opaque" a handle may be None: the caller then keeps the memory until the work is queued.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    def batch(self, commands: Sequence[Command]) -> Command:
        """Many commands of this device as one."""
        queued = tuple(commands)

        def run() -> None:
            for command in queued:
                command()

        return run

    def gemm(self, out: tuple[Buffer, Layout], a: tuple[Buffer, Layout], b: tuple[Buffer, Layout]) -> Command | None:
        """A command that computes `out = a @ b` with a vendor's library, or None to use the generated kernel."""
        return None

    def release_memory(self) -> None:
        """Give back memory that is kept for reuse."""
        return None

    def adopt(self, array: object) -> tuple[Buffer, Layout, bool] | None:
        """For an array of the back end's own library on this device: its memory, and whether it may be written."""
        return None

    def export(self, buffer: Buffer, layout: Layout) -> Any:
        """An array of the back end's own library that shares this memory."""
        raise TypeError(f"device {self} has no array type of its own")

    def adam_kernel(self, dtype: object) -> AdamKernel:
        """The generated Adam kernel for parameters of a float dtype."""
        return STANDARD_KERNELS["adam"](self, dtype)

    if TYPE_CHECKING:
        # Devices are cache keys. A protocol has to say so, while at run time `object` supplies the fast hash.
        def __hash__(self) -> int:
            return id(self)

    def __str__(self) -> str:
        return self.info.name

    def __repr__(self) -> str:
        return f"<Device {self.info.name}: {self.info.description}>"

    def __deepcopy__(self, _: object) -> Device:
        return self


def out_of_memory(device: Device, nbytes: int) -> MemoryError:
    limit = device.info.max_buffer
    reason = f"one buffer there holds at most {limit:,} bytes" if nbytes > limit else "it is out of memory"
    return MemoryError(f"cannot allocate {nbytes:,} bytes ({nbytes / 2**30:,.2f} GiB) on device {device}: {reason}")


#: In a compile error, what stands between the compiler's log and the source.
LISTING = "\n\nIts source:\n"


def compile_error(device: str, log: str, source: str) -> DeviceError:
    listing = "\n".join(f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1))
    return DeviceError(f"a kernel did not compile for device {device}:\n{log.strip()}{LISTING}{listing}")
