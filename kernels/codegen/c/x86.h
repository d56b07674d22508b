/* Vectors of W lanes, for the loops that simd.py writes. Without AVX2 those are left out, and the plain loop does
 * all the work. Instructions are named in assembly, because the compilers' builtins for them differ and come and go.
 */
#if defined(__AVX2__) && defined(__F16C__) && VECTOR_BYTES >= 32 && (defined(__clang__) || __GNUC__ >= 9)
#define HAS_VECTORS 1
/* A body without narrow streams waits for the divider, which is no faster with 16 lanes. */
#if VECTOR_BYTES == 64 && HAS_NARROW_STREAMS
#define W 16
#define SPREAD(type, x) ((type##xW){x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x})
#define LANE_NUMBERS ((i32xW){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define W 8
#define SPREAD(type, x) ((type##xW){x, x, x, x, x, x, x, x})
#define LANE_NUMBERS ((i32xW){0, 1, 2, 3, 4, 5, 6, 7})
#endif
#define VECTOR(type, name, lanes) typedef type type##name __attribute__((vector_size(lanes * sizeof(type)), aligned(1)));
VECTOR(f32, xW, W) VECTOR(i32, xW, W) VECTOR(u32, xW, W) VECTOR(u16, xW, W) VECTOR(u8, xW, W)
VECTOR(i64, x2, 2) VECTOR(i64, x4, 4)
typedef i32xW flagxW;

#if W == 16 && defined(__AVX512F__)
#define REGISTER "v"
#else
#define REGISTER "x"
#endif
#ifdef __clang__
/* Given the choice, clang always goes through memory. */
#define ANYWHERE REGISTER
#else
#define ANYWHERE REGISTER "m"
#endif
#define UNARY(type, text, a) ({ type out; __asm__(text " %1, %0" : "=" REGISTER(out) : REGISTER(a)); out; })
#define BINARY(type, text, a, b) ({ type out; __asm__(text " %2, %1, %0" : "=" REGISTER(out) : REGISTER(a), ANYWHERE(b)); out; })
#define FROM_MEMORY(text, type, at) ({ i32xW out; __asm__(text " %1, %0" : "=" REGISTER(out) : "m"(*(type *)(at))); out; })

#if W == 16 && !defined(__AVX512F__)
/* The width has been forced, so each instruction is spelt out for one lane after another. */
#define EACH(type, value) ({ type out; for (int i = 0; i < W; i++) out[i] = value; out; })
#define OPAQUE(x)
#define WIDEN(text, type, at) EACH(i32xW, ((const type *)(at))[i])
#define NARROW(text, type, a) EACH(type, (a)[i])
#define square_root(a) EACH(f32xW, __builtin_sqrtf((a)[i]))
#define larger(a, b) EACH(i32xW, MAX((a)[i], (b)[i]))
#define smaller(a, b) EACH(i32xW, MIN((a)[i], (b)[i]))
#define from_float16(raw) EACH(f32xW, as_f32((u32)UNARY(i64x2, "vcvtph2ps", ((i64x2){(u16)(raw)[i]}))[0]))
#define to_float16(a) EACH(i32xW, (u16)UNARY(i64x2, "vcvtps2ph $0,", ((i64x2){as_u32((a)[i])}))[0])
#else
/* Or GCC builds the constant again inside the loop, with three instructions. */
#define OPAQUE(x) __asm__("" : "+" REGISTER(x));
#define WIDEN(text, type, at) FROM_MEMORY(text, VECTOR_OF_##type, at)
#define VECTOR_OF_u8 u8xW
#define VECTOR_OF_i8 u8xW
#define VECTOR_OF_u16 u16xW
#define VECTOR_OF_i16 u16xW
#define NARROW(text, type, a) UNARY(type, text, a)
INLINE f32xW square_root(f32xW a) { return UNARY(f32xW, "vsqrtps", a); }
INLINE i32xW larger(i32xW a, i32xW b) { return BINARY(i32xW, "vpmaxsd", a, b); }
INLINE i32xW smaller(i32xW a, i32xW b) { return BINARY(i32xW, "vpminsd", a, b); }
#define HAS_INSTRUCTIONS 1
#endif

#if W == 16
INLINE i32xW blend(flagxW mask, i32xW a, i32xW b) { return (mask & a) | (~mask & b); }
INLINE i32 largest_lane(i32xW a) {
    i32 lanes[W], largest = 0;
    *(i32xW *)lanes = a;
    WHOLE_SIMD for (int i = 0; i < W; i++) largest = MAX(largest, lanes[i]);
    return largest;
}
/* The low bytes of each lane, from byte `skip` on, side by side. */
INLINE u16xW pack_16(i32xW a, int skip) { return a >>= 8 * skip, NARROW("vpmovdw", u16xW, a); }
INLINE u8xW pack_8(i32xW a, int skip) { return a >>= 8 * skip, NARROW("vpmovdb", u8xW, a); }
#define LOAD_HIGH_HALVES(at) ((u32xW)WIDEN("vpmovzxwd", u16, at) << 16)
#define JOIN_HALVES(high, low) (((high) & 0xFFFF0000) | ((low) & 0xFFFF))
#else
INLINE i32xW blend(flagxW mask, i32xW a, i32xW b) {
    i32xW out;
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(out) : "x"(b), ANYWHERE(a), "x"(mask));
    return out;
}
INLINE i32 largest_lane(i32xW a) {
    a = larger(a, UNARY(i32xW, "vpermq $0x4E,", a));
    a = larger(a, UNARY(i32xW, "vpshufd $0x4E,", a));
    return larger(a, UNARY(i32xW, "vpshufd $0xB1,", a))[0];
}

INLINE u16xW pack_16(i32xW a, int skip) {
    const i64 bytes = 0x0D0C090805040100 + 0x0101010101010101 * skip;
    const i64x4 picked = BINARY(i64x4, "vpshufb", a, ((i64x4){bytes, bytes, bytes, bytes}));
    const i64x4 joined = UNARY(i64x4, "vpermq $8,", picked);
    return (u16xW)(i64x2){joined[0], joined[1]};
}
INLINE u8xW pack_8(i32xW a, int skip) {
    const i32xW picked = BINARY(i32xW, "vpshufb", a, SPREAD(i32, 0x0C080400 + 0x01010101 * skip));
    return (u8xW)BINARY(i64x4, "vpermd", ((i32xW){0, 4}), picked)[0];
}
INLINE i32xW LOAD_HIGH_HALVES(const void *at) {
    const i32xW twice = FROM_MEMORY("vbroadcasti128", u16xW, at);
    return BINARY(i32xW, "vpshufb", twice, (LANE_NUMBERS * 0x02020000 + 0x0100FFFF));
}
#define JOIN_HALVES(high, low) BINARY(u32xW, "vpblendw $0x55,", high, low)
#endif

#if HAS_INSTRUCTIONS
/* The functions that a "shortcut" node may name. */
INLINE f32xW from_float16(i32xW raw) {
    const u16xW halves = pack_16(raw, 0);
    return UNARY(f32xW, "vcvtph2ps", halves);
}
INLINE i32xW to_float16(f32xW a) {
    const u16xW halves = UNARY(u16xW, "vcvtps2ph $0,", a);
    return UNARY(i32xW, "vpmovzxwd", halves);
}
#endif

/* Moving the vector at `lane` in and out of stream n. LOAD_HIGH puts 16 bits into the upper half of each lane, and a
 * store takes each lane's bytes from byte `skip` on.
 */
#if IN_PAIRS
/* Where all streams have 16 bits, one vector takes the even elements and the next the odd ones: no shuffles. */
#define STEP (2 * W)
#define PAIR(type, n) (*(type##xW *)(a##n + lane - W * odd))
#define LANES_BEFORE (2 * LANE_NUMBERS - (2 * W - 1))
#define NEXT_LANES (odd ? by_one : by_rest)
#define LOAD_u16(n) (odd ? PAIR(u32, n) >> 16 : PAIR(u32, n) & 0xFFFF)
#define LOAD_i16(n) ((i32xW)LOAD_HIGH(n) >> 16)
#define LOAD_HIGH(n) (odd ? JOIN_HALVES(PAIR(u32, n), (u32xW){0}) : PAIR(u32, n) << 16)
#define STORE_16(n, value, skip) \
    if (odd) PAIR(u32, n) = JOIN_HALVES((u32xW)value << (16 - 8 * skip), even##n); \
    else even##n = (u32xW)value >> 8 * skip;
#else
#define STEP W
#define LANES_BEFORE (LANE_NUMBERS - W)
#define NEXT_LANES by_rest
#define LOAD_u8(n) WIDEN("vpmovzxbd", u8, a##n + lane)
#define LOAD_i8(n) WIDEN("vpmovsxbd", i8, a##n + lane)
#define LOAD_u16(n) WIDEN("vpmovzxwd", u16, a##n + lane)
#define LOAD_i16(n) WIDEN("vpmovsxwd", i16, a##n + lane)
#define LOAD_HIGH(n) LOAD_HIGH_HALVES(a##n + lane)
#define STORE_8(n, value, skip) *(u8xW *)(a##n + lane) = pack_8(value, skip);
#define STORE_16(n, value, skip) *(u16xW *)(a##n + lane) = pack_16(value, skip);
#endif
#define FETCH_TURN(at) UNROLL for (int byte = 0; byte < 2 * W * sizeof(*(at)); byte += 64) PREFETCH((u8 *)(at) + 512 + byte);
#define COUNT_LANES i32xW lanes = LANES_BEFORE, by_one = SPREAD(i32, 1), by_rest = SPREAD(i32, STEP - IN_PAIRS); \
    OPAQUE(by_one) OPAQUE(by_rest)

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
#endif
