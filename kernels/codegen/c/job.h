/* Shared by all skeletons: the launch table, and moving a run of lanes in and out of an array.
 *
 * The table is: the number of jobs, the width of a job's row, the rows (each starts with the job's first group),
 * ARRAYS addresses for each job, and the scalars.
 */
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#define WORDS GLOBAL const i64 *
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE i64 find_job(WORDS table, i64 group) {
    const int width = (int)table[1];
    int low = 0, high = (int)table[0];
    while (high - low > 1) {
        const int middle = (low + high) >> 1;
        if (table[2 + (i64)middle * width] <= group) low = middle; else high = middle;
    }
    return low;
}

/* Defines job, addresses, scalars, and piece: this group's number within its job. */
#define ENTER_JOB \
    const i64 job_number = find_job(table, GROUP_ID); \
    WORDS job = table + 2 + job_number * table[1]; \
    WORDS addresses = table + 2 + table[0] * table[1] + job_number * ARRAYS; \
    WORDS scalars = table + 2 + table[0] * (table[1] + ARRAYS); \
    const i64 piece = GROUP_ID - job[0]; \
    (void)scalars;

/* On a GPU, a kernel pays for the registers of an unrolled `locate` throughout. */
#if GROUP == 1
#define ROLLED
#else
#define ROLLED _Pragma("unroll 1")
#endif

/* Many processors divide 32-bit numbers several times as fast. */
INLINE i64 quotient(i64 a, i64 b) { return (a | b) >> 32 ? a / b : (i64)((u32)a / (u32)b); }

/* The offset of a logical index. A walk is a number of axes, then a length and a stride each, fastest first. */
OUTLINE i64 locate(WORDS walk, i64 index) {
    const int last = 2 * (int)walk[0] - 1;
    i64 offset = 0;
    ROLLED for (int axis = 1; axis < last; axis += 2) {
        const i64 length = walk[axis];
        const i64 rest = quotient(index, length);
        offset += (index - rest * length) * walk[axis + 1];
        index = rest;
    }
    return offset + index * walk[last + 1];
}

/* The macros below give stream n an array a##n with `count` lanes, which start at the logical index `start`. */
#define OPEN_STRIDED(type, n) type a##n[LANES];

#if GROUP == 1
/* CPU: a dense stream is used in place. A strided one is copied row by row, so that the body is always SIMD. */
#define OPEN_DENSE(type, n) GLOBAL type *a##n = m##n + start;
#define READ_DENSE OPEN_DENSE
#define WRITE_DENSE(type, n)
#define FETCH_AHEAD(type, n) \
    UNROLL for (int i = 0; i < LANES; i += 64 / sizeof(type)) PREFETCH(m##n + start + 2 * LANES + i);
/* Among wider values, narrow elements would make the compiler widen the whole loop until it spills, so they pass
 * through an array of i32. Fetching ahead keeps memory busy while the body runs.
 */
#define OPEN_WIDENED(type, n) i32 a##n[LANES];
#define READ_WIDENED(type, n) OPEN_WIDENED(type, n) FETCH_AHEAD(type, n) \
    SHORT_SIMD for (int i = 0; i < count; i++) a##n[i] = m##n[start + i];
#define WRITE_WIDENED(type, n) SHORT_SIMD for (int i = 0; i < count; i++) m##n[start + i] = (type)a##n[i];
/* The two functions are in strided.c. */
#define READ_STRIDED(type, n) type a##n[LANES + 16]; read_##type(a##n, m##n, walk##n, start, count);
#define WRITE_STRIDED(type, n) write_##type(a##n, m##n, walk##n, start, count);
/* A function that many kernels have in common. The cpu back end compiles each once, into a library of its own. */
#ifndef ROUTINE
#define ROUTINE(result, name, parameters) OUTLINE result name parameters
#endif

#else
/* GPU: a work-item holds four lanes in registers, and moves them in one access where they are aligned. */
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++) if (lane < count)
#define IS_QUAD(type, pointer) (count == 4 && (u64)(pointer) % sizeof(type##x4) == 0)
#define OPEN_DENSE OPEN_STRIDED
/* Lanes leave the quad after the branches join. Unpacking narrow ones inside would wait for each load in turn. */
#define READ_LANES(type, n, first, are_adjacent, place) type##x4 four##n; \
    if (are_adjacent && IS_QUAD(type, m##n + first)) four##n = *(GLOBAL const type##x4 *)(m##n + first); \
    else { \
        type each[LANES] SPARE_LANES; \
        EACH_LANE each[lane] = m##n[place]; \
        four##n = QUAD_OF(type, each); \
    } \
    type a##n[LANES] = {LANE_OF(four##n, 0), LANE_OF(four##n, 1), LANE_OF(four##n, 2), LANE_OF(four##n, 3)};
#define WRITE_LANES(type, n, first, are_adjacent, place) \
    if (are_adjacent && IS_QUAD(type, m##n + first)) { \
        /* Spelt unlike the address below, or NVRTC merges the branches and splits this store. */ \
        *(GLOBAL type##x4 *)((GLOBAL u8 *)m##n + first * sizeof(type)) = QUAD_OF(type, a##n); \
    } else { EACH_LANE m##n[place] = a##n[lane]; }
#define READ_DENSE(type, n) READ_LANES(type, n, start, 1, start + lane)
#define WRITE_DENSE(type, n) WRITE_LANES(type, n, start, 1, start + lane)

/* Lanes that cannot leave their row, such as a pixel's channels, are located once for all four. */
#define IN_ONE_ROW(n) (walk##n[0] == 1 || ((walk##n[1] | start) & 3) == 0)
#define MOVE_STRIDED(MOVE, type, n, first) const i64 first = count > 0 ? locate(walk##n, start) : 0; \
    MOVE(type, n, first, IN_ONE_ROW(n) && walk##n[2] == 1, \
        !lane || IN_ONE_ROW(n) ? first + lane * walk##n[2] : locate(walk##n, start + lane))
#define READ_STRIDED(type, n) MOVE_STRIDED(READ_LANES, type, n, first_read##n)
#define WRITE_STRIDED(type, n) MOVE_STRIDED(WRITE_LANES, type, n, first_written##n)
#endif
