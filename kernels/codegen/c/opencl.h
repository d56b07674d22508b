/* The OpenCL C 1.2 dialect. It needs no extension, except for kernels that compute in float64. */
#pragma OPENCL FP_CONTRACT OFF
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

#define TYPE(ours, theirs) typedef theirs ours; typedef theirs##4 ours##x4;
TYPE(i8, char) TYPE(u8, uchar) TYPE(i16, short) TYPE(u16, ushort) TYPE(i32, int) TYPE(u32, uint)
TYPE(i64, long) TYPE(u64, ulong) TYPE(f32, float)
typedef int flag;
/* Zeroing the lanes past the end makes Mesa 22 print a warning, so they are unset and a map skips them. */
#define SPARE_LANES
#define SPARE_LANES_COMPUTE 0
#define LANE_OF(four, n) (four).s##n
#define QUAD_OF(type, a) (type##x4)(a[0], a[1], a[2], a[3])

#define GLOBAL __global
#define SHARED __local
#define SHARED_POINTER __local
#define INLINE static inline
#if GROUP == 1
#define OUTLINE static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#else
#define OUTLINE static
#define ALIGNED
#endif
#define MATH(name) name
#define ITEM_ID ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
/* On Mesa 22, copying a struct that has padding can yield garbage. */
#define UNPADDED __attribute__((packed))
#define PREFETCH(address)
#define UNROLL _Pragma("unroll")
#define UNROLL_4 SCALAR
#define NO_AUTO_VECTORS
#if defined(__clang__) && GROUP == 1
#define SIMD _Pragma("clang loop vectorize(assume_safety) interleave_count(4)")
#define SHORT_SIMD _Pragma("clang loop vectorize(assume_safety) interleave_count(1)")
#define SCALAR _Pragma("clang loop vectorize(disable) interleave(disable)")
#else
#define SIMD
#define SHORT_SIMD
#define SCALAR
#endif
#define WHOLE_SIMD SHORT_SIMD

/* OpenCL 1.2 cannot store pointers in memory, so an address is the number of a buffer argument and an offset. */
#define BUFFERS(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define BUFFER_PARAMETER(n) , __global u8 *buffer##n
#define BUFFER_ARGUMENT(n) , buffer##n
#define BUFFER_CASE(n) case n: return buffer##n + offset;
#define ENTRY_POINT __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) \
    void tercet_kernel(__global const i64 *restrict table, i64 first_group BUFFERS(BUFFER_PARAMETER))
#if GROUP == 1
/* PoCL compiles a kernel's body once for each of several ways to call it, but not a function that the body calls. */
#define BUFFER_ITEM(n) buffer##n,
OUTLINE void run_group(__global const i64 *restrict table, i64 group, __global u8 **buffers);
ENTRY_POINT {
    __global u8 *buffers[] = {BUFFERS(BUFFER_ITEM)};
    run_group(table, first_group + (i64)get_group_id(0), buffers);
}
#define KERNEL OUTLINE void run_group(__global const i64 *restrict table, i64 group, __global u8 **buffers)
#define GROUP_ID group
#define ARRAY(type, n) ((__global type *)(buffers[addresses[n] >> 48] + (addresses[n] & 0xFFFFFFFFFFFFL)))
#else
INLINE __global u8 *resolve(i64 address BUFFERS(BUFFER_PARAMETER)) {
    const i64 offset = address & 0xFFFFFFFFFFFFL;
    switch (address >> 48) { BUFFERS(BUFFER_CASE) }
    return buffer0;
}
#define KERNEL ENTRY_POINT
#define GROUP_ID (first_group + (i64)get_group_id(0))
#define ARRAY(type, n) ((__global type *)resolve(addresses[n] BUFFERS(BUFFER_ARGUMENT)))
#endif

#define as_f32 as_float
#define as_u32 as_uint
#if FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
TYPE(f64, double)
#define as_f64 as_double
#define as_u64 as_ulong
#endif
