/* Reduce, CPU schedule. Lanes that would hold only the identity are left out. */
#define MERGE(to, first, second) { GET(left, first) GET(right, second) PUT(to, combine(left, right)) }

INLINE int quads_for(i64 size) {
    int quads = 1;
    while (quads < 32 && 4 * quads < size) quads *= 2;
    return quads;
}

#if !ACROSS
/* SIMD along a row: a task is one chunk of one row. The lanes of eight tasks are then transposed, so that they also
 * combine with SIMD, however few each task has.
 */
#define HELD 2048
#define MOST_TASKS 64
#define IDENTITIES (HELD + 16)
#define FOURS (IDENTITIES + LANES)
#define position ((is_short ? 0 : first + done) + ramp[phase + lane])
#define TURN(type, n, at, four) ALIGNED type turned##n[32]; \
    if (CAN_TURN && sizeof(type) == 4) turn(held##n + 4 * (four), at, turned##n, 8); \
    else for (int i = 0; i < 32; i++) turned##n[i] = held##n[at[i % 8] + 4 * (four) + i / 8];
#define TAKE_FIELD(type, n, to, at) to.v##n = turned##n[at];
#define TAKE(to, at) totals to; FIELDS(TAKE_FIELD, to, at)
#define GIVE_FIELD(type, n, from, at) turned##n[at] = from.v##n;
#define COMBINE_TURNED WHOLE_SIMD for (i64 i = 0; i < 8; i++) { \
    TAKE(v0, i) TAKE(v1, 8 + i) TAKE(v2, 16 + i) TAKE(v3, 24 + i) \
    PUT(to + i, combine(combine(v0, v1), combine(v2, v3))) \
}

KERNEL {
    ENTER_ROWS
    $arrays
    $per_job
    FIELDS(DECLARE, ALIGNED, FOURS + HELD * 5 / 8)
    const i64 last = MIN((piece + 1) * tasks_per_group, rows * chunks);
    /* Rows with a lane for every element are read many at a time. */
    const int is_short = length <= 128, present = (int)MIN(length, (i64)128);
    const int width = MAX(present, 1), quads = quads_for(width);
    const int most = MIN(HELD / width, MOST_TASKS) & ~7, step = is_short ? LANES : 128;
    int ramp[128 + LANES];
    if (HAS_POSITION) for (int i = 0, n = 0; i < 128 + LANES; i++, n = n + 1 < width ? n + 1 : 0) ramp[i] = n;
    WHOLE_SIMD for (int lane = 0; lane < LANES; lane++) PUT(IDENTITIES + lane, identity())
    for (i64 base = piece * tasks_per_group; base < last; base += most) {
        const int tasks = (int)MIN(last - base, (i64)most), across = (tasks + 7) & ~7;
        for (int task = 0; task < (is_short ? 1 : tasks); task++) {
            const i64 row = chunks == 1 ? base + task : (base + task) / chunks, first = (base + task - row * chunks) * chunk;
            const i64 size = is_short ? tasks * length : MIN(chunk, length - first);
            if (!is_short && size < 128) WHOLE_SIMD for (int lane = 0; lane < 128; lane++) PUT(task * 128 + lane, identity())
            for (i64 done = 0; done < size; done += step) {
                const i64 start = row * length + first + done;
                const int count = (int)MIN(size - done, (i64)step), phase = is_short ? (int)done % width : 0;
                const i64 own = is_short ? done : task * 128, earlier = is_short || !done ? IDENTITIES : own;
                $open
                $early_loops
                LOAD_SIMD for (i64 lane = 0; lane < count; lane++) {
                    $load
                    GET(before, earlier + lane)
                    PUT(own + lane, combine(before, element))
                }
            }
        }
        for (int task = 0; task < tasks; task += 8) {
            i64 at[8];
            UNROLL for (int i = 0; i < 8; i++) at[i] = MIN(task + i, tasks - 1) * width;
            i64 four = 0, to = FOURS + task;
            for (; 4 * four + 4 <= present; four++, to += across) {
                FIELDS(TURN, at, four)
                COMBINE_TURNED
            }
            if (4 * four < present) {
                /* Past the end of a row, the lanes of its last four hold the next row's elements. */
                FIELDS(TURN, at, four)
                SCALAR for (i64 missing = present - 4 * four; missing < 4; missing++) {
                    WHOLE_SIMD for (int i = 0; i < 8; i++) { const totals none = identity(); FIELDS(GIVE_FIELD, none, 8 * missing + i) }
                    NO_AUTO_VECTORS
                }
                COMBINE_TURNED
                four++, to += across;
            }
            SCALAR for (; four < quads; four++, to += across) {
                WHOLE_SIMD for (int i = 0; i < 8; i++) PUT(to + i, identity())
                NO_AUTO_VECTORS
            }
        }
        for (i64 apart = across * quads / 2; apart >= across; apart /= 2)
            SCALAR for (i64 at = FOURS; at < FOURS + apart; at += 8) {
                WHOLE_SIMD for (i64 i = 0; i < 8; i++) MERGE(at + i, at + i, at + apart + i)
            }
        SCALAR for (int task = 0; task < tasks; task++) {
            const i64 place = base + task;
            GET(total, FOURS + task)
            $finish
            NO_AUTO_VECTORS
        }
    }
}

#else
/* SIMD across rows: a task is one chunk of several rows, which is read in the order of memory. */
#define IDENTITIES HELD_ACROSS
/* The processor does not foresee short runs with gaps between them. */
#define FETCH_ROWS(n) if (width < rows) UNROLL for (int byte = 0; byte < 256; byte += 64) PREFETCH((u8 *)(m##n + start + 8 * rows) + byte);

KERNEL {
    ENTER_ROWS
    $arrays
    $per_job
    FIELDS(DECLARE, ALIGNED, IDENTITIES + LANES)
    const i64 part = piece % chunks, first_row = piece / chunks * tasks_per_group, first = part * chunk;
    const i64 size = MIN(chunk, length - first), width = MIN(rows - first_row, tasks_per_group), quads = quads_for(size);
    /* Where the task has all rows, several positions lie side by side. */
    const i64 most = width == rows && !HAS_POSITION ? LANES / width : 1;
    WHOLE_SIMD for (int lane = 0; lane < LANES; lane++) PUT(IDENTITIES + lane, identity())
    SHORT_SIMD for (i64 at = MIN(size, (i64)128) * width; at < 4 * quads * width; at++) PUT(at, identity())
    for (i64 done = 0, positions; done < size; done += positions) {
        positions = MIN(MIN(most, size - done), 128 - (done & 127));
        const i64 position = first + done, start = position * rows + first_row;
        const i64 own = (done & 127) * width, earlier = done < 128 ? IDENTITIES : own;
        const int count = (int)(positions * width);
        $fetch
        $open
        $early_loops
        LOAD_SIMD for (i64 lane = 0; lane < count; lane++) {
            $load
            GET(before, earlier + lane)
            PUT(own + lane, combine(before, element))
        }
    }
    for (i64 four = 0; four < quads; four++)
        SHORT_SIMD for (i64 i = 0, at = 4 * four * width; i < width; i++, at++) {
            GET(v0, at) GET(v1, at + width) GET(v2, at + 2 * width) GET(v3, at + 3 * width)
            PUT(four * width + i, combine(combine(v0, v1), combine(v2, v3)))
        }
    for (i64 apart = quads / 2 * width; apart >= width; apart /= 2)
        SHORT_SIMD for (i64 at = 0; at < apart; at++) MERGE(at, at, at + apart)
    SCALAR for (int lane = 0; lane < width; lane++) {
        const i64 place = (first_row + lane) * chunks + part;
        GET(total, lane)
        $finish
        NO_AUTO_VECTORS
    }
}
#endif
