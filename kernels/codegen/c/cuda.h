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

/* NVRTC 12 never finishes compiling an address that goes straight from a load into the conversion below, so a step
 * stands between them that changes no real address. Each GPU gets a spelling with which its kernels do not spill.
 */
#if __CUDACC_VER_MAJOR__ != 12
#define DISGUISED(address) address
#elif __CUDA_ARCH__ < 750
#define DISGUISED(address) (address & ~0ull >> 1)
#else
#define DISGUISED(address) ((i64)(address << 1) >> 1)
#endif

/* Telling the compiler the address space saves a check at every access. */
INLINE void *in_global_memory(u64 address) { return __cvta_global_to_generic(DISGUISED(address)); }

/* Four adjacent elements. Narrow ones stay packed in one word until a lane is asked for. */
#define QUAD(type) struct __align__(16) type##x4 { type x, y, z, w; }; \
    INLINE type lane_of(type##x4 four, int n) { return n == 0 ? four.x : n == 1 ? four.y : n == 2 ? four.z : four.w; } \
    INLINE type##x4 quad_of(const type *a) { return {a[0], a[1], a[2], a[3]}; }
#define PACKED_QUAD(type, bits, word) struct type##x4 { word all; }; \
    INLINE type lane_of(type##x4 four, int n) { return (type)(four.all >> bits * n); } \
    INLINE type##x4 quad_of(const type *a) { \
        word all = 0; \
        UNROLL for (int n = 0; n < 4; n++) all |= (word)(u##bits)a[n] << bits * n; \
        return {all}; \
    }
PACKED_QUAD(i8, 8, u32) PACKED_QUAD(u8, 8, u32) PACKED_QUAD(i16, 16, u64) PACKED_QUAD(u16, 16, u64)
QUAD(i32) QUAD(u32) QUAD(i64) QUAD(u64) QUAD(f32)
#define SPARE_LANES = {0}
#define SPARE_LANES_COMPUTE 1
#define LANE_OF lane_of
#define QUAD_OF(type, a) quad_of(a)

#define as_f32 __uint_as_float
#define as_u32 __float_as_uint
#if FLOAT64
typedef double f64;
QUAD(f64)
#define as_f64(bits) __longlong_as_double((i64)(bits))
#define as_u64(value) ((u64)__double_as_longlong(value))
#endif
