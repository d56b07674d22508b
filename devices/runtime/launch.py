"""The one way to run a kernel: plan it for its arrays' layouts, compile it, bind it to their memory, and submit it.

`launch` does all that, and caches the first three steps. `bind_each` is for a map over many tensors at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from ...kernels.kernel import Kernel
from ...kernels.layout import Layout
from ...kernels.skeletons.base import Definition, PlannedLaunch
from ...kernels.skeletons.map import Map, Operands
from ..protocol import Buffer, Command, Device
from . import recording
from .listening import primitive
from .recording import active as _recorders
from .view import View, no_float64

_MOST_PLANS, _MOST_COMMANDS = 512, 16
_new, _address, _buffer = tuple.__new__, itemgetter(1), itemgetter(1)


def program(device: Device, kernel: Kernel) -> Any:
    """The kernel compiled for the device, once."""
    programs = kernel.programs
    try:
        return programs[device.info]
    except KeyError:
        _check_float64(device, kernel)
        return programs.setdefault(device.info, device.compile(kernel))


def _check_float64(device: Device, kernel: Kernel) -> None:
    if kernel.needs_float64 and not device.info.float64:
        raise no_float64(device) from None


class LaunchPlan:
    """A kernel and its launch, for arrays of certain layouts wherever they lie on one device.

    Loops tend to use the same addresses again, so it keeps up to 16 commands. Those hold no handles, so that memory
    can still be freed; as ever, the device frees it only after queued work. Nor does a plan hold its device.
    """

    __slots__ = ("_launch", "_program", "commands", "kernel", "request")
    #: What `prepare` made it for, which is what a recording notes.
    request: tuple[Definition, tuple[Layout, ...], tuple[int, ...]]

    def __init__(self, device: Device, part: PlannedLaunch) -> None:
        _check_float64(device, part.kernel)
        self.kernel, self._launch = part.kernel, part.launch
        # A recorded launch is likely to be fused with others, so the kernel is compiled only when it is bound.
        self._program: Any = None
        #: The key of each is the arrays' addresses, followed by the packed scalars.
        self.commands: dict[tuple[Any, ...], Command] = {}

    def bind(self, device: Device, buffers: Sequence[Buffer], scalars: bytes = b"") -> Command:
        """A command that the caller keeps, and that keeps the buffers alive."""
        if self._program is None:
            self._program = program(device, self.kernel)
        return device.bind(self._program, self._launch, buffers, scalars)

    def submit(self, device: Device, views: Sequence[View], scalars: bytes = b"") -> None:
        """Run the launch, or add it to the recording under way. Of the views, only the places count."""
        if _recorders:
            if (recorder := recording.current.recorder) is not None:
                definition, layouts, settings = self.request
                views = [view._replace(layout=layout) for view, layout in zip(views, layouts, strict=True)]
                recorder.add(definition, device, views, scalars, settings)
                return
            recording.check_written(views)
        self.run(device, list(map(_buffer, views)), scalars)

    def run(self, device: Device, buffers: Sequence[Buffer], scalars: bytes = b"") -> None:
        # An offset into an opaque buffer does not say which one.
        if device.info.memory == "opaque":
            self.bind(device, buffers, scalars)()
            return
        key = (*map(_address, buffers), scalars)
        command = self.commands.get(key)
        if command is None:
            if len(self.commands) >= _MOST_COMMANDS:
                self.commands.clear()
            bare = [_new(Buffer, (None, buffer.address)) for buffer in buffers]
            command = self.commands[key] = self.bind(device, bare, scalars)
        command()

    def run_again(self, key: tuple[Any, ...]) -> bool:
        """Run the command that is kept under this key, if any. The caller then need not check those addresses again.

        That holds only where every launch of the definition goes through the same checks.
        """
        command = self.commands.get(key)
        if command is None or _recorders:
            return False
        command()
        return True


def prepare(
    definition: Definition, device: Device, layouts: tuple[Layout, ...], settings: tuple[int, ...] = ()
) -> LaunchPlan | None:
    """The plan for arrays of these layouts, or None if there is nothing to compute."""
    try:
        return definition.plans[device.info][layouts, settings]  # type: ignore[no-any-return]
    except KeyError:
        pass
    plans = definition.plans.setdefault(device.info, {})
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    part = definition.plan_one(layouts, settings, device.info.schedule)
    if plan := part and LaunchPlan(device, part):
        plan.request = definition, layouts, settings
    plans[layouts, settings] = plan
    return plan


@primitive
def launch(
    definition: Definition, views: Sequence[View], scalars: Sequence[Any] = (), settings: tuple[int, ...] = ()
) -> None:
    """Run a kernel on views of one device, in the order of its slots, or add it to the recording under way.

    `settings` are the whole numbers that the skeleton needs beside the layouts, such as the axes to reduce.
    """
    devices, _, layouts, _, _ = zip(*views)
    if plan := prepare(definition, devices[0], layouts, settings):
        plan.submit(devices[0], views, definition.pack(scalars) if scalars else b"")


def bind_each(definition: Map, tensors: Sequence[Sequence[View]], scalars: Sequence[Any] = ()) -> list[Command]:
    """Commands that run a map once for each set of views, in as few launches as their layouts allow."""
    commands = []
    for part in definition.plan([Operands([views[s.index].layout for s in definition.streams]) for views in tensors]):
        device, buffers = tensors[0][0].device, [view.buffer for at in part.members for view in tensors[at]]
        commands.append(LaunchPlan(device, part).bind(device, buffers, definition.pack(scalars)))
    return commands
