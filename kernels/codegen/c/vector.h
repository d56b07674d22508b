/* An explicit SIMD vector of SUM, for the one loop that cannot be left to the compiler. */
#if defined(__clang__) || defined(__OPENCL_VERSION__)
#define UNROLL_K _Pragma("unroll 4")
#else
#define UNROLL_K _Pragma("GCC unroll 4")
#endif

#define LOAD(from) (*(const vector *)(from))
#define STORE(to, value) { const vector stored = (value); *(vector *)(to) = stored; }

#ifdef __OPENCL_VERSION__
#define VECTOR_BYTES 32
#define REGISTERS 16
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
#define OPAQUE_WORD(x) ;

#else
/* Stops the compiler from hoisting loads until the sums no longer fit in registers. */
#define KEEP_ORDER __asm__ volatile("");
/* Keeps it from giving each address a counter of its own. */
#define OPAQUE_WORD(x) __asm__("" : "+r"(x));
typedef SUM vector __attribute__((vector_size(VECTOR_BYTES), aligned(SUM_BYTES)));
/* Subtracting zero keeps every value, -0 included. */
#define SPLAT(value) ((value) - (vector){0})

#if !SUM_IS_FLOAT
#define VECTOR_FMA FMA
#elif __has_builtin(__builtin_elementwise_fma)
#define VECTOR_FMA __builtin_elementwise_fma
#elif defined(__AVX512F__) && VECTOR_BYTES == 64 && SUM_BYTES == 4
#define VECTOR_FMA(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, 0xFFFF, 4)
#elif defined(__AVX512F__) && VECTOR_BYTES == 64
#define VECTOR_FMA(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, 0xFF, 4)
#elif defined(__FMA__) && VECTOR_BYTES == 32 && SUM_BYTES == 4
#define VECTOR_FMA __builtin_ia32_vfmaddps256
#elif defined(__FMA__) && VECTOR_BYTES == 32
#define VECTOR_FMA __builtin_ia32_vfmaddpd256
#elif defined(__aarch64__) && VECTOR_BYTES == 16
INLINE vector VECTOR_FMA(vector a, vector b, vector c) {
#if SUM_BYTES == 4
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
#else
    __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
#endif
    return c;
}
#else
INLINE vector VECTOR_FMA(vector a, vector b, vector c) {
    UNROLL for (int i = 0; i < VECTOR_BYTES / SUM_BYTES; i++) c[i] = FMA(a[i], b[i], c[i]);
    return c;
}
#endif
#endif
