/* Reduce: what both schedules share. The order of combination is defined in reduce.py. */
$fields
#define FIELD(type, n, a, b) type v##n;
typedef struct UNPADDED { FIELDS(FIELD, _, _) } totals;

/* Totals are kept as one array for each field, which SIMD and shared memory both prefer. */
#define DECLARE(type, n, prefix, size) prefix type held##n[size];
#define GET_FIELD(type, n, to, at) to.v##n = held##n[at];
#define PUT_FIELD(type, n, from, at) held##n[at] = from.v##n;
#define GET(to, at) totals to; FIELDS(GET_FIELD, to, at)
#define PUT(at, value) { const totals put = value; FIELDS(PUT_FIELD, put, at) }

INLINE totals identity(void) {
    $identity
    return result;
}

INLINE totals combine(totals left, totals right) {
    $combine
    return result;
}

#define TURNED_FROM
#define ENTER_ROWS \
    ENTER_JOB \
    const i64 rows = job[1], length = job[2], chunk = job[3], chunks = job[4], tasks_per_group = job[5];
