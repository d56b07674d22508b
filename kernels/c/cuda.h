/* The CUDA dialect. It includes no header, so NVRTC alone can compile it. */
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef int flag;

#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER
#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__
#define MATH(name) name
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP) tercet_kernel(const i64 *__restrict__ table)
#define GROUP_ID ((i64)blockIdx.x)
#define ITEM_ID ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#define ARRAY(type, n) ((type *)in_global_memory(addresses[n]))
#define UNPADDED
#define UNROLL _Pragma("unroll")

/* Telling the compiler the address space saves a check at every access. */
INLINE void *in_global_memory(i64 address) { return __cvta_global_to_generic((u64)address); }

#define QUAD(type) struct __align__(sizeof(type) < 4 ? 4 * sizeof(type) : 16) type##x4 { type x, y, z, w; };
QUAD(i8) QUAD(u8) QUAD(i16) QUAD(u16) QUAD(i32) QUAD(u32) QUAD(i64) QUAD(u64) QUAD(f32)

#define as_f32 __uint_as_float
#define as_u32 __float_as_uint
#if FLOAT64
typedef double f64;
QUAD(f64)
#define as_f64(bits) __longlong_as_double((i64)(bits))
#define as_u64(value) ((u64)__double_as_longlong(value))
#endif
