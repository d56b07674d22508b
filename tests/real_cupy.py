"""Questions for the installed CuPy and its NVRTC. They run in a child process, where no stand-in hides it."""

import importlib
import inspect
import multiprocessing
import os
import re
from contextlib import contextmanager
from typing import NamedTuple


@contextmanager
def child(seconds=60):
    """Gives a function that calls one of this module's functions in the child.

    Nothing can interrupt NVRTC, so a call that takes too long ends the child, and every later call fails at once.
    """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        has_ended = False

        def call(function, *arguments):
            nonlocal has_ended
            if not has_ended:
                try:
                    return pool.apply_async(function, arguments).get(seconds)
                except multiprocessing.TimeoutError:
                    has_ended = True
                    pool.terminate()
            raise TimeoutError(f"this call to the real CuPy, or an earlier one, did not return within {seconds} s")

        yield call


def obstacle(needs_nvrtc):
    try:
        importlib.import_module("cupy")
        if needs_nvrtc:
            back_end("version")
    except Exception as error:
        return repr(error)
    return None


def cuda_release():
    """The release of CUDA that CuPy was built for."""
    from cupy.cuda import runtime

    return runtime.runtimeGetVersion() // 1000


def assemble(source, target):
    """The PTX, the cubin and the assembler's report, with the back end's own options."""
    from cupy.cuda import nvrtc

    from tercet.devices.backends.cuda.nvrtc import OPTIONS

    # A hit in the driver's cache would leave the report empty.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture={target}", "--ptxas-options=-v"))
        return bytes(nvrtc.getPTX(program)).decode(), bytes(nvrtc.getCUBIN(program)), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        raise RuntimeError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


class Usage(NamedTuple):
    """Registers for each thread; the rest are bytes."""

    registers: int
    spills: int
    stack: int
    shared: int


def usage(report):
    """What an assembler's report says, over the kernel and the functions that it calls."""
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill", r"(\d+) bytes stack frame", r"(\d+) bytes smem")
    registers, spills, stack, shared = (list(map(int, re.findall(pattern, report))) for pattern in patterns)
    # Only shared memory goes unmentioned when there is none, so a report in other words raises here.
    return Usage(max(registers), max(spills), max(stack), sum(shared))


def back_end(function, *arguments):
    return getattr(importlib.import_module("tercet.devices.backends.cuda.nvrtc"), function)(*arguments)


def describe(path):
    """For a name such as "cupy.cuda.Stream.record": a signature without `self`, an integer's value, or None."""
    member = importlib.import_module("cupy")
    for name in path.split(".")[1:]:
        member = getattr(member, name)
    if not callable(member):
        return int(member) if isinstance(member, int) else None
    if (parameters := _inspected(member)) is None and (parameters := _documented(member)) is None:
        return None
    return inspect.Signature([p for p in parameters if p.name not in ("self", "cls")])


def _inspected(member):
    try:
        parameters = list(inspect.signature(member).parameters.values())
    except (TypeError, ValueError):
        return None
    if inspect.isclass(member) and any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return [inspect.Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else ...) for p in parameters]


def _documented(member):
    """Cython puts a signature, with C types, on a docstring's first line."""
    found = re.match(r"[\w.]+\((.*)\)", (member.__doc__ or "").lstrip().partition("\n")[0])
    if found is None:
        return None
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for text in filter(None, found[1].split(", ")):
        name = re.split("[=:]", text)[0].split()[-1]
        if name.startswith("**"):
            parameters.append(inspect.Parameter(name[2:], inspect.Parameter.VAR_KEYWORD))
        elif name.startswith("*"):
            parameters += [inspect.Parameter(name[1:], inspect.Parameter.VAR_POSITIONAL)] if name[1:] else []
            kind = inspect.Parameter.KEYWORD_ONLY
        else:
            parameters.append(inspect.Parameter(name, kind, default=... if "=" in text else inspect.Parameter.empty))
    return parameters
