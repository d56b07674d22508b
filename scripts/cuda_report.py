"""Prints what NVIDIA's assembler makes of Tercet's CUDA kernels. It needs CuPy and NVRTC, but no GPU.

    python -m scripts.cuda_report [--only REGEX] [--target sm_90] [--keep FOLDER]

Registers are for each thread, and spills, stack and shared memory are in bytes. "Groups" is how many groups of 256
fit on one multiprocessor, out of the most that it can hold. `nvdisasm` reads the cubins that --keep writes.
"""

import argparse
import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np

import tercet
from tercet import Matrix, nn
from tercet.kernels.kernel import GROUP_SIZE
from tercet.train import recipes
from tests import real_cupy
from tests.cuda_sources import cuda_sources
from tests.kernels.catalogue import WORKLOADS, values

#: The threads and the bytes of shared memory on one multiprocessor. Each has 65,536 registers.
TARGETS = {
    "sm_61": (2048, 96 << 10),
    "sm_70": (2048, 96 << 10),
    "sm_75": (1024, 64 << 10),
    "sm_90": (2048, 228 << 10),
    "sm_120": (1536, 100 << 10),
}
PRECISIONS = {
    "float32": ("float32", {}),
    "float64": ("float64", {}),
    "float16": ("float16", {}),
    "bfloat16": ("bfloat16", {}),
    "float16-stochastic": ("float16", {"rounding": "stochastic"}),
    "bfloat16-stochastic": ("bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16"}),
    "bfloat16-state": ("float32", {"state_dtype": "bfloat16"}),
    "int8-state": ("float32", {"state_dtype": "int8"}),
    "bfloat16-int8-state": ("bfloat16", {"rounding": "stochastic", "state_dtype": "int8"}),
}


def training_step(name, device):
    model = recipes.MODELS[name]((1, 28, 28), 10, device)[0].initialize(0)
    session = tercet.TrainingSession(model, nn.NLLLoss(), tercet.optim.Adam(model.parameters()), batch_size=64)
    session.run([(values((64, 1, 28, 28), "float32"), np.arange(64) % 10)])
    session.finish()


def optimizer_step(name, dtype, options, device):
    p, g = (Matrix(values(9, dtype), device=device) for _ in range(2))
    recipes.OPTIMIZERS[name]([p], **options, **({"momentum": 0.9} if name == "sgd" else {})).step([g])


def workloads():
    yield from ((name, workload.run) for name, workload in WORKLOADS.items())
    yield from ((f"train/{name}", partial(training_step, name)) for name in ("mlp", "cnn"))
    for name, (precision, settings) in itertools.product(recipes.OPTIMIZERS, PRECISIONS.items()):
        yield f"{name}/{precision}", partial(optimizer_step, name, *settings)


def kernels(pattern):
    """Each distinct source, named after the first workload that uses it and its place there."""
    names = {}
    for name, run in workloads():
        if re.search(pattern, name):
            for number, source in enumerate(cuda_sources(run)):
                skeleton = re.search(r"(\w+), GPU schedule", source)[1].lower()
                names.setdefault(source, f"{name}.{number}.{skeleton}")
    return names


def resident_groups(usage, target):
    """Registers are handed out in eights."""
    (threads, shared), size = TARGETS[target], GROUP_SIZE["gpu"]
    fit = min(threads // size, 65536 // (-(-usage.registers // 8) * 8 * size), shared // max(usage.shared, 1))
    return f"{fit}/{threads // size}"


def print_table(assemble, names, targets, keep):
    row = "{:44} {:7} {:>9} {:>7} {:>6} {:>7} {:>7}".format
    print(row("kernel", "target", *real_cupy.Usage._fields, "groups"))
    for (source, name), target in itertools.product(names.items(), targets):
        ptx, cubin, report = assemble(source, target)
        usage = real_cupy.usage(report)
        print(row(name, target, *usage, resident_groups(usage, target)), flush=True)
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            # CuPy drops a cubin's last byte, a zero, and nvdisasm refuses the file without it.
            for suffix, content in (("cu", source.encode()), ("ptx", ptx.encode()), ("cubin", cubin + b"\0")):
                (keep / f"{name.replace('/', '-')}.{target}.{suffix}").write_bytes(content)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX", help="just the workloads whose names match")
    parser.add_argument(
        "--target", action="append", choices=TARGETS, help="may be repeated (default: all that NVRTC has)"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write each source, PTX and cubin there")
    arguments = parser.parse_args()
    if not (found := kernels(arguments.only)):
        parser.error(f"--only: got {arguments.only!r}, expected a match for one of {', '.join(dict(workloads()))}")
    with real_cupy.child() as call:
        if obstacle := call(real_cupy.obstacle, True):
            parser.error(f"it needs CuPy and NVRTC: {obstacle}")
        known = [f"sm_{capability}" for capability in call(real_cupy.back_end, "capabilities")]
        offered = [target for target in TARGETS if target in known]
        if unknown := [target for target in arguments.target or () if target not in offered]:
            parser.error(f"--target: got {unknown[0]}, expected one that this NVRTC has: {', '.join(offered)}")
        print_table(partial(call, real_cupy.assemble), found, arguments.target or offered, arguments.keep)


if __name__ == "__main__":
    main()
