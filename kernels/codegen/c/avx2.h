/* Vectors of eight lanes, for the loops that simd.py writes. Without AVX2 those are left out, and the plain loop does
 * all the work. Instructions are named in assembly, because the compilers' builtins for them differ and come and go.
 */
#if defined(__AVX2__) && defined(__F16C__) && (defined(__clang__) || __GNUC__ >= 9)
#define HAS_VECTORS 1
#define VECTOR(type, lanes) typedef type type##x##lanes __attribute__((vector_size(lanes * sizeof(type)), aligned(1)));
VECTOR(f32, 8) VECTOR(i32, 8) VECTOR(u32, 8) VECTOR(u16, 8) VECTOR(u8, 8) VECTOR(i64, 2) VECTOR(i64, 4)
typedef i32x8 flagx8;
#define SPREAD(type, x) ((type##x8){x, x, x, x, x, x, x, x})
/* Or GCC builds the constant again inside the loop, with three instructions. */
#define OPAQUE(x) __asm__("" : "+x"(x));

#ifdef __clang__
/* Given the choice, clang always goes through memory. */
#define ANYWHERE "x"
#else
#define ANYWHERE "xm"
#endif
#define UNARY(type, text, a) ({ type out; __asm__(text " %1, %0" : "=x"(out) : "x"(a)); out; })
#define BINARY(type, text, a, b) ({ type out; __asm__(text " %2, %1, %0" : "=x"(out) : "x"(a), ANYWHERE(b)); out; })
#define FROM_MEMORY(text, type, at) ({ i32x8 out; __asm__(text " %1, %0" : "=x"(out) : "m"(*(type *)(at))); out; })

INLINE f32x8 square_root(f32x8 a) { return UNARY(f32x8, "vsqrtps", a); }
INLINE i32x8 larger(i32x8 a, i32x8 b) { return BINARY(i32x8, "vpmaxsd", a, b); }
INLINE i32x8 smaller(i32x8 a, i32x8 b) { return BINARY(i32x8, "vpminsd", a, b); }
INLINE i32x8 blend(flagx8 mask, i32x8 a, i32x8 b) {
    i32x8 out;
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(out) : "x"(b), ANYWHERE(a), "x"(mask));
    return out;
}
INLINE i32 largest_lane(i32x8 a) {
    a = larger(a, UNARY(i32x8, "vpermq $0x4E,", a));
    a = larger(a, UNARY(i32x8, "vpshufd $0x4E,", a));
    return larger(a, UNARY(i32x8, "vpshufd $0xB1,", a))[0];
}

/* Bytes `skip` and `skip + 1` of each lane, side by side. */
INLINE i64x2 pack_16(i32x8 a, int skip) {
    const i64 bytes = 0x0D0C090805040100 + 0x0101010101010101 * skip;
    const i64x4 picked = BINARY(i64x4, "vpshufb", a, ((i64x4){bytes, bytes, bytes, bytes}));
    const i64x4 joined = UNARY(i64x4, "vpermq $8,", picked);
    return (i64x2){joined[0], joined[1]};
}
INLINE u8x8 pack_8(i32x8 a, int skip) {
    const i32x8 picked = BINARY(i32x8, "vpshufb", a, SPREAD(i32, 0x0C080400 + 0x01010101 * skip));
    return (u8x8)BINARY(i64x4, "vpermd", ((i32x8){0, 4}), picked)[0];
}

/* The functions that a "shortcut" node may name. */
INLINE f32x8 from_float16(i32x8 raw) {
    const i64x2 halves = pack_16(raw, 0);
    return UNARY(f32x8, "vcvtph2ps", halves);
}
INLINE i32x8 to_float16(f32x8 a) {
    const u16x8 halves = UNARY(u16x8, "vcvtps2ph $0,", a);
    return UNARY(i32x8, "vpmovzxwd", halves);
}

/* Moving the vector at `lane` in and out of stream n. LOAD_HIGH puts 16 bits into the upper half of each lane, and a
 * store takes each lane's bytes from byte `skip` on.
 */
#if IN_PAIRS
/* Where all streams have 16 bits, one vector takes the even elements of 16 and the next the odd ones: no shuffles. */
#define STEP 16
#define PAIR(type, n) (*(type##x8 *)(a##n + lane - 8 * odd))
#define LANES_BEFORE ((i32x8){-15, -13, -11, -9, -7, -5, -3, -1})
#define NEXT_LANES(by_1, by_8, by_15) (odd ? by_1 : by_15)
#define LOAD_u16(n) (odd ? PAIR(u32, n) >> 16 : PAIR(u32, n) & 0xFFFF)
#define LOAD_i16(n) ((i32x8)LOAD_HIGH(n) >> 16)
#define LOAD_HIGH(n) (odd ? BINARY(u32x8, "vpblendw $0xAA,", (u32x8){0}, PAIR(u32, n)) : PAIR(u32, n) << 16)
#define STORE_16(n, value, skip) \
    if (odd) PAIR(u32, n) = BINARY(u32x8, "vpblendw $0x55,", (u32x8)value << (16 - 8 * skip), even##n); \
    else even##n = (u32x8)value >> 8 * skip;
#else
#define STEP 8
#define LANES_BEFORE ((i32x8){-8, -7, -6, -5, -4, -3, -2, -1})
#define NEXT_LANES(by_1, by_8, by_15) by_8
#define LOAD_u8(n) FROM_MEMORY("vpmovzxbd", u8x8, a##n + lane)
#define LOAD_i8(n) FROM_MEMORY("vpmovsxbd", u8x8, a##n + lane)
#define LOAD_u16(n) FROM_MEMORY("vpmovzxwd", u16x8, a##n + lane)
#define LOAD_i16(n) FROM_MEMORY("vpmovsxwd", u16x8, a##n + lane)
#define LOAD_HIGH(n) load_high(a##n + lane)
#define STORE_8(n, value, skip) *(u8x8 *)(a##n + lane) = pack_8(value, skip);
#define STORE_16(n, value, skip) *(i64x2 *)(a##n + lane) = pack_16(value, skip);
INLINE i32x8 load_high(const void *at) {
    const i32x8 twice = FROM_MEMORY("vbroadcasti128", u16x8, at);
    return BINARY(i32x8, "vpshufb", twice, ((i32x8){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x0100FFFF));
}
#endif

/* Narrow streams are used in place, and the plain loop gets only the last few lanes. */
#undef OPEN_WIDENED
#undef READ_WIDENED
#undef WRITE_WIDENED
#undef LANES
#undef BODY_SIMD
#define OPEN_WIDENED OPEN_DENSE
#define READ_WIDENED READ_DENSE
#define WRITE_WIDENED WRITE_DENSE
#define LANES UNSTAGED_LANES
#define BODY_SIMD SCALAR
/* GCC has no pragma against vectorizing, which would only lengthen the build. */
#define NO_AUTO_VECTORS __asm__ volatile("");
#endif
