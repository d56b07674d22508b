"""Runs a traced function on host arrays. Many results share one kernel, because compiling is what takes time."""

from functools import cache

import numpy as np

from tercet.devices.runtime.launch import launch
from tercet.devices.runtime.memory import download, from_host
from tercet.devices.runtime.view import allocate
from tercet.kernels.ir.trace import Trace
from tercet.kernels.layout import Layout
from tercet.kernels.skeletons.map import Map


@cache
def _traced(function, inputs, outputs):
    trace = Trace()
    results = function(*(trace.stream(dtype).load() for dtype in inputs))
    for dtype, result in zip(outputs, results, strict=True):
        trace.stream(dtype).store(result)
    return Map(trace)


def run(device, function, arrays, dtypes):
    """`function` takes a value from each array and gives one to store in each of `dtypes`."""
    dtypes = tuple(map(np.dtype, dtypes))
    outputs = [allocate(device, Layout.dense(dtype, arrays[0].shape)) for dtype in dtypes]
    definition = _traced(function, tuple(array.dtype for array in arrays), dtypes)
    launch(definition, [*(from_host(device, array) for array in arrays), *outputs])
    return [download(output) for output in outputs]
