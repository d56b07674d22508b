/* An explicit SIMD vector of SUM, for the one loop that cannot be left to the compiler. */
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#if defined(__clang__) || defined(__OPENCL_VERSION__)
#define UNROLL_4 _Pragma("unroll 4")
#else
#define UNROLL_4 _Pragma("GCC unroll 4")
#endif

#ifdef __OPENCL_VERSION__
#define VECTOR_BYTES 32
#if SUM_BYTES == 8
typedef JOIN(SUM, x4) vector;
#elif SUM_IS_FLOAT
typedef float8 vector;
#else
typedef uint8 vector;
#endif
#define SPLAT(value) ((vector)(value))
#define VECTOR_FMA FMA
#define KEEP_ORDER

#else
/* Stops the compiler from hoisting loads until the sums no longer fit in registers. */
#define KEEP_ORDER __asm__ volatile("");
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef SUM vector __attribute__((vector_size(VECTOR_BYTES)));
/* Subtracting zero keeps every value, -0 included. */
#define SPLAT(value) ((value) - (vector){0})

#if !SUM_IS_FLOAT
#define VECTOR_FMA FMA
#elif __has_builtin(__builtin_elementwise_fma)
#define VECTOR_FMA __builtin_elementwise_fma
#elif VECTOR_BYTES == 64 && SUM_BYTES == 4
#define VECTOR_FMA(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, 0xFFFF, 4)
#elif VECTOR_BYTES == 64
#define VECTOR_FMA(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, 0xFF, 4)
#elif defined(__FMA__) && SUM_BYTES == 4
#define VECTOR_FMA __builtin_ia32_vfmaddps256
#elif defined(__FMA__)
#define VECTOR_FMA __builtin_ia32_vfmaddpd256
#else
INLINE vector VECTOR_FMA(vector a, vector b, vector c) {
    UNROLL for (int i = 0; i < VECTOR_BYTES / SUM_BYTES; i++) c[i] = FMA(a[i], b[i], c[i]);
    return c;
}
#endif
#endif
