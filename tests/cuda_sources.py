"""Finds the CUDA source of a workload's kernels without building any of it."""

from dataclasses import replace

from tercet.devices.backends.evaluator import NumpyDevice


class _Collector(NumpyDevice):
    """Is planned for as a GPU is, and notes the CUDA source of each kernel that it evaluates."""

    def __init__(self):
        super().__init__()
        self.info, self.sources = replace(self.info, name="collector", memory="device", schedule="gpu"), []

    def compile(self, kernel):
        self.sources.append(kernel.source("cuda", "gpu"))
        return super().compile(kernel)


def cuda_sources(run):
    """`run` takes a device."""
    run(device := _Collector())
    return device.sources
