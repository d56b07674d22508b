/* Contract: what both schedules share. Each array has three walks: its batch, outer and inner axes. */
#define WALK(n, which) (job + job[WALKS + 3 * (n) + (which)])
#define LOCATE(walk, index) ((walk)[0] == 1 ? (index) * (walk)[2] : locate(walk, index))
#define JOIN_AS_IS(a, b) a##b
#define JOIN(a, b) JOIN_AS_IS(a, b)

INLINE SUM widen_a(TYPE_A raw) {
    $widen_a
}

INLINE SUM widen_b(TYPE_B raw) {
    $widen_b
}

/* A group takes one tile of one matrix of the result, over one part of k. */
#define ENTER_TILE(first) \
    ENTER_JOB \
    const i64 across = (job[3] + job[7] - 1) / job[7], down = (job[2] + job[6] - 1) / job[6]; \
    const i64 matrix = piece / (across * down), batch = matrix % job[1]; \
    const i64 first_row = piece / across % down * job[6], first_column = piece % across * job[7]; \
    const i64 first_k = matrix / job[1] * job[5], end_k = MIN(first_k + job[5], job[4]); \
    const int height = (int)MIN(job[6], job[2] - first_row), width = (int)MIN(job[7], job[3] - first_column); \
    GLOBAL const TYPE_A *a = ARRAY(TYPE_A, first) + locate(WALK(0, 0), batch); \
    GLOBAL const TYPE_B *b = ARRAY(TYPE_B, 1 - (first)) + locate(WALK(1, 0), batch);

#define ENTER_STREAM(type, n) \
    GLOBAL type *matrix##n = ARRAY(type, n) + locate(WALK(n, 0), matrix); \
    const i64 pitch##n = WALK(n, 1)[2]; \
    WORDS walk##n = WALK(n, 2);
#define ENTER_ROW(type, n) GLOBAL type *m##n = matrix##n + result_row * pitch##n;
