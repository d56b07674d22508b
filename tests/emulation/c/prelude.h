/* Precedes the CUDA source. Warp intrinsics and atomics are left out, so that a kernel which uses one fails. */
#include "shared.h"

#define threadIdx (emulated_state.thread)
#define blockIdx (emulated_state.block)
#define blockDim (emulated_state.block_size)
#define gridDim (emulated_state.grid_size)

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
/* Blocks run one after another, so one copy serves them all. The section lets the runtime measure and poison it. */
#define __shared__ static __attribute__((section("emulated_shared"), used))
#define __syncthreads() emulated_barrier(__COUNTER__)
/* It stands between `void` and the kernel's name, so it ends that declaration and starts another. */
#define __launch_bounds__(threads, ...) \
    emulated_unused(); extern "C" const int emulated_bound = (threads); extern "C" void

#define EMULATED_BITS(name, To, From) \
    static __forceinline__ To name(From from) { To to; __builtin_memcpy(&to, &from, sizeof to); return to; }
EMULATED_BITS(__uint_as_float, float, unsigned)
EMULATED_BITS(__int_as_float, float, int)
EMULATED_BITS(__float_as_uint, unsigned, float)
EMULATED_BITS(__float_as_int, int, float)
EMULATED_BITS(__longlong_as_double, double, long long)
EMULATED_BITS(__double_as_longlong, long long, double)

extern "C" {
float fabsf(float), sqrtf(float), fmaf(float, float, float);
double fabs(double), sqrt(double), fma(double, double, double);
}

static __forceinline__ void *__cvta_global_to_generic(unsigned long long address) {
    return (void *)(address - emulated_state.base);
}
