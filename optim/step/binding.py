"""A launch over many tensors, in which only the gradients' places change from step to step."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from ...devices.protocol import Buffer, Command, Device, Pointers
from ...devices.runtime.launch import LaunchPlan
from ...kernels.skeletons.base import PlannedLaunch

#: Holds the place of a gradient.
NO_BUFFER = Buffer(None, 0)


class GradientLaunch:
    def __init__(
        self,
        device: Device,
        part: PlannedLaunch,
        positions: Sequence[int],
        buffers: Sequence[Sequence[Buffer]],
        slot: int,
    ) -> None:
        """`positions` and `buffers` have an entry for each tensor that was planned; `slot` is the gradient's."""
        self._device = device
        self._plan = LaunchPlan(device, part)
        self._positions = [positions[member] for member in part.members]
        self._buffers = [buffer for member in part.members for buffer in buffers[member]]
        self._addresses = array("Q", [buffer.address for buffer in self._buffers])
        self._slot = slice(slot, None, part.launch.arrays)

    def bind(self, gradients: Sequence[Buffer], scalars: bytes = b"") -> Command:
        buffers = self._buffers.copy()
        buffers[self._slot] = map(gradients.__getitem__, self._positions)
        return self._plan.bind(self._device, buffers, scalars)

    def bind_at(self, gradients: list[int], scalars: bytes = b"") -> Command:
        """The same from addresses alone, with no Python object made for any tensor."""
        addresses, positions = self._addresses[:], self._positions
        addresses[self._slot] = array(
            "Q", gradients if len(positions) == len(gradients) else [gradients[at] for at in positions]
        )
        return self._plan.bind(self._device, Pointers(addresses), scalars)
