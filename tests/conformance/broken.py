"""Devices with one fault each. Most are the numpy device, which builds nothing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from tercet.devices import Buffer, DeviceError, Launch
from tercet.devices.adam import AdamKernel
from tercet.devices.backends.cpu import CpuDevice
from tercet.devices.backends.evaluator import NumpyDevice
from tercet.kernels.ir.evaluate import host_array
from tercet.kernels.skeletons import basic


class Sound(NumpyDevice):
    def __init__(self, **claims):
        super().__init__()
        self.info = replace(self.info, name=type(self).__name__.lower(), **claims)


class FullOfNaN(Sound):
    """Not a fault: `allocate` may give any contents."""

    def allocate(self, nbytes):
        buffer = super().allocate(nbytes)
        self.write(buffer, b"\xff" * nbytes)
        return buffer


class TrustsFreshMemory(Sound):
    """Skips filling with zeros, as if every allocation came zeroed."""

    def bind(self, program, launch, buffers, scalars):
        if not any(scalars) and any(program is basic.fill(size).kernel() for size in (1, 2, 4, 8)):
            return lambda: None
        return super().bind(program, launch, buffers, scalars)


class ReusesLiveMemory(Sound):
    def __init__(self):
        super().__init__()
        self._by_size = {}

    def allocate(self, nbytes):
        return self._by_size.setdefault(nbytes, super().allocate(nbytes))


class ForgetsBuffers(Sound):
    def bind(self, program, launch, buffers, scalars):
        # The pool keeps freed blocks of this size, so reading one is wrong but safe.
        return super().bind(program, launch, [Buffer(None, buffer.address) for buffer in buffers], scalars)


class IgnoresOffsets(Sound):
    def write(self, buffer, data):
        super().write(buffer._replace(address=buffer.address & ~3), data)


class BatchesBackwards(Sound):
    def batch(self, commands):
        return super().batch(commands[::-1])


class WrongMemoryError(Sound):
    def allocate(self, nbytes):
        if nbytes > 2**40:
            raise RuntimeError("status -4")
        return super().allocate(nbytes)


class CannotCompile(Sound):
    def compile(self, kernel):
        raise DeviceError("no compiler\n" + "a line of source\n" * 500)


class StepsOneAhead(Sound):
    def adam_kernel(self, dtype):
        class Ahead(AdamKernel):
            def __call__(self, *arrays, step, **options):
                super().__call__(*arrays, step=step + 1, **options)

        return Ahead(self, dtype)


def _is_map(program):
    return hasattr(program, "_map")


class DropsTail(Sound):
    """Leaves out what follows the last whole chunk of a map, if there is a whole one."""

    def bind(self, program, launch, buffers, scalars):
        if _is_map(program):
            sizes = [job.words[0] // 4096 * 4096 or job.words[0] for job in launch.jobs]
            jobs = [job._replace(words=(size, *job.words[1:])) for job, size in zip(launch.jobs, sizes)]
            launch = Launch(jobs, launch.arrays, launch.work)
        return super().bind(program, launch, buffers, scalars)


class Tampering(Sound):
    """After each map, `tamper` is shown its dense float arrays."""

    def bind(self, program, launch, buffers, scalars):
        run = super().bind(program, launch, buffers, scalars)
        if not _is_map(program):
            return run

        def tampered():
            run()
            for number, job in enumerate(launch.jobs):
                for stream, layout in zip(program._map.streams, job.layouts):
                    if layout.is_dense and stream.dtype in (np.float32, np.float64):
                        buffer = buffers[number * launch.arrays + stream.index]
                        values = host_array(buffer.address, layout, buffer.handle).reshape(-1)
                        self.tamper(SimpleNamespace(values=values, buffer=buffer, is_output=stream.stored is not None))

        return tampered


class SinglePrecision(Tampering):
    def tamper(self, array):
        if array.is_output:
            array.values[:] = array.values.astype(np.float32)


class OneNaN(Tampering):
    def tamper(self, array):
        if array.is_output:
            array.values[-1] = np.nan


class WritesPastTheEnd(Tampering):
    """Only ever run it behind the suite's guards."""

    def tamper(self, array):
        if array.is_output:
            self.write(array.buffer.at(array.values.nbytes), array.values[-1:].tobytes())


class WritesToInputs(Tampering):
    def tamper(self, array):
        if not array.is_output:
            array.values[0] = 0


class OneBitOff(Tampering):
    """Within every bound that leaves room for rounding."""

    def tamper(self, array):
        if array.is_output:
            array.values[0] = np.nextafter(array.values[0], 0)


class FlushesSubnormals(Tampering):
    def tamper(self, array):
        if array.is_output and array.values.dtype == np.float32:
            array.values[np.abs(array.values) < 2.0**-126] *= 0


class RoundsProducts(Sound):
    """Its vendor library keeps ten bits of each operand, as TensorFloat-32 does."""

    def gemm(self, out, a, b):
        result, left, right = (self.export(*operand) for operand in (out, a, b))
        return lambda: np.matmul(*(x.astype(np.float16).astype(x.dtype) for x in (left, right)), out=result)


class Rewritten(CpuDevice):
    """The cpu device, with a word of every kernel's source replaced."""

    MACROS = """
    #define UNFUSED(a, b, c) ((a) * (b) + (c))
    #define ROUNDED_TWICE(x) (MATH(sqrtf)(2 * (x)) * 0.70710678f)
    #define ONE_PERCENT_OFF(x) (MATH(sqrtf)(x) * 1.01f)
    """

    def __init__(self, cpu, old, new, **claims):
        vars(self).update(vars(cpu), info=replace(cpu.info, name="rewritten", **claims), old=old, new=new)

    def compile(self, kernel):
        # The explicit vectors spell operations in their own way, so the plain loop does all the work.
        source = kernel.source("c", "cpu").replace("defined(__AVX2__) && defined(__F16C__)", "0")
        if self.old in source:
            source = self.MACROS + source.replace(self.old, self.new)
        return super().compile(SimpleNamespace(source=lambda *_: source))
