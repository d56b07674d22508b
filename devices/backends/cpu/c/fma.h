/* Correctly rounded fused multiply-adds, for x86-64 processors that have no instruction for them.
 *
 * Only Windows needs these: those in MinGW's C library, and in several releases of Microsoft's, round wrongly.
 */
typedef unsigned __int128 wide_integer;
typedef union { double value; unsigned long long bits; } double_bits;

/* The product is exact in double. Rounding the sum to odd there keeps the second rounding, to float, from erring. */
static float software_fmaf(float a, float b, float c) {
    const double product = (double)a * b;
    double_bits sum = {product + c};
    const double part = sum.value - product, lost = (product - (sum.value - part)) + (c - part);
    if ((lost < 0 || lost > 0) && !(sum.bits & 1)) sum.bits += (lost < 0) == (sum.value < 0) ? 1 : -1;
    return (float)sum.value;
}

/* For a finite x other than zero: the 53-bit integer whose product with 2 ** exponent is its magnitude. */
static unsigned long long decompose(double x, int *exponent) {
    const unsigned long long bits = (double_bits){x}.bits, field = bits >> 52 & 0x7FF;
    const unsigned long long whole = (bits & ~0ull >> 12) | (unsigned long long)(field != 0) << 52;
    const int shift = __builtin_clzll(whole) - 11;
    *exponent = (int)(field ? field : 1) - 1075 - shift;
    return whole << shift;
}

/* The lowest bit of the result tells whether any that were shifted out were set, which is all that rounding needs. */
static wide_integer shift_with_sticky_bit(wide_integer x, int count) {
    return count > 127 ? x != 0 : x >> count | ((x >> count << count) != x);
}

static double software_fma(double a, double b, double c) {
    if (a == 0 || b == 0 || !__builtin_isfinite(a) || !__builtin_isfinite(b)) return a * b + c;
    if (!__builtin_isfinite(c)) return c;
    if (c == 0) return a * b;

    /* Both terms start near bit 125, and then the one with the lower exponent is aligned with the other. */
    int of_a, of_b, of_c;
    wide_integer product = (wide_integer)decompose(a, &of_a) * decompose(b, &of_b) << 20;
    wide_integer addend = (wide_integer)decompose(c, &of_c) << 73;
    const int of_product = of_a + of_b - 20, of_addend = of_c - 73;
    int exponent = of_product > of_addend ? of_product : of_addend;
    product = shift_with_sticky_bit(product, exponent - of_product);
    addend = shift_with_sticky_bit(addend, exponent - of_addend);

    const int is_product_negative = (a < 0) != (b < 0), is_negative = product > addend ? is_product_negative : c < 0;
    const wide_integer difference = product > addend ? product - addend : addend - product;
    wide_integer sum = is_product_negative == (c < 0) ? product + addend : difference;
    if (!sum) return 0;
    const int spare = sum >> 64 ? __builtin_clzll(sum >> 64) : 64 + __builtin_clzll(sum);
    sum <<= spare, exponent -= spare;

    /* 53 bits stay, or fewer in a subnormal, and two more decide the rounding to nearest, with ties to even. */
    const int dropped = exponent + 75 < -1074 ? -1074 - exponent : 75, field = exponent + dropped + 1074;
    const unsigned long long kept = shift_with_sticky_bit(sum, dropped - 2);
    const unsigned long long rounded = (kept + 1 + (kept >> 2 & 1)) >> 2;
    /* The leading bit carries into the exponent's field, which is what makes that one higher. */
    const unsigned long long magnitude = field > 2045 ? 0x7FFull << 52 : ((unsigned long long)field << 52) + rounded;
    return (double_bits){.bits = magnitude | (unsigned long long)is_negative << 63}.value;
}
