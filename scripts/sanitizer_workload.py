"""Launches every kind of CUDA kernel once, for compute-sanitizer. Run it as `python -m scripts.sanitizer_workload`."""

import cupy

from tests.kernels.catalogue import WORKLOADS, run_on_cuda


class NoPool:
    """A pool rounds sizes up and reuses blocks, which would hide overruns and uninitialised reads from the tools."""

    def malloc(self, size):
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    def free_all_blocks(self):
        pass


def main():
    cupy.cuda.MemoryPool = NoPool
    cupy.cuda.set_allocator(None)
    for name, workload in WORKLOADS.items():
        _, kernels = run_on_cuda(workload)
        cupy.cuda.Device().synchronize()
        print(f"{name}: {len(kernels)} kernel(s)", flush=True)


if __name__ == "__main__":
    main()
