/* The C dialect. It includes no system header, which keeps builds short. */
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
#define UNPADDED
#define ALIGNED __attribute__((aligned(64)))
#define PREFETCH __builtin_prefetch
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#define MATH(name) __builtin_##name
#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
#define KERNEL EXPORTED void tercet_kernel(const i64 *table, i64 group)
/* The width of the schedules follows the processor, unless the compiler is given one. The bits do not depend on it. */
#if !defined(VECTOR_BYTES) && defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif !defined(VECTOR_BYTES) && defined(__AVX__)
#define VECTOR_BYTES 32
#elif !defined(VECTOR_BYTES)
#define VECTOR_BYTES 16
#endif
#if VECTOR_BYTES == 32 || (VECTOR_BYTES == 16 && defined(__x86_64__) && !defined(__AVX__))
#define REGISTERS 16
#else
#define REGISTERS 32
#endif
#define GROUP_ID group
#define ARRAY(type, n) ((type *)addresses[n])
/* Several vectors in flight hide the latency of divide and square root. */
#ifdef __clang__
#define SIMD _Pragma("clang loop vectorize(assume_safety) interleave_count(4)")
#define SHORT_SIMD _Pragma("clang loop vectorize(assume_safety) interleave_count(1)")
#define STAGE_SIMD _Pragma("clang loop vectorize(assume_safety) interleave_count(2)")
#define WHOLE_SIMD SHORT_SIMD _Pragma("clang loop unroll(disable)")
#define SCALAR _Pragma("clang loop vectorize(disable) interleave(disable)")
#define UNROLL _Pragma("unroll")
#define UNROLL_4 SCALAR _Pragma("clang loop unroll_count(4)")
#define NO_AUTO_VECTORS
#else
#define SIMD _Pragma("GCC ivdep") _Pragma("GCC unroll 2")
#define SHORT_SIMD _Pragma("GCC ivdep")
#define STAGE_SIMD SHORT_SIMD
/* A loop of a fixed length would otherwise be unrolled before it is vectorized. */
#define WHOLE_SIMD SHORT_SIMD _Pragma("GCC unroll 1")
#define SCALAR
#define UNROLL _Pragma("GCC unroll 64")
#define UNROLL_4 _Pragma("GCC unroll 4")
/* GCC has no pragma against vectorizing a loop, which can only lengthen the build of some. This goes in the body. */
#define NO_AUTO_VECTORS __asm__ volatile("");
#endif

#define BITCAST(to, from) \
    INLINE to as_##to(from value) { union { from in; to out; } bits = {value}; return bits.out; }
BITCAST(f32, u32)
BITCAST(u32, f32)
#if FLOAT64
typedef double f64;
BITCAST(f64, u64)
BITCAST(u64, f64)
#endif
