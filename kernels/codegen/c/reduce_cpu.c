/* Reduce, CPU schedule. Lanes that would hold only the identity are left out. */
#define MERGE(to, first, second) { GET(left, first) GET(right, second) PUT(to, combine(left, right)) }

INLINE int quads_for(i64 size) {
    int quads = 1;
    while (quads < 32 && 4 * quads < size) quads *= 2;
    return quads;
}

#if !ACROSS
/* SIMD along a row: a task is one chunk of one row. The lanes of several tasks lie side by side, so that they also
 * combine with SIMD, however few each task has.
 */
#define HELD 1024
#define FOURS (HELD + 16)
#define position (first + ((done + lane) & positions))

KERNEL {
    ENTER_ROWS
    $arrays
    $per_job
    FIELDS(DECLARE, ALIGNED, FOURS + HELD / 4)
    const i64 last = MIN((piece + 1) * tasks_per_group, rows * chunks);
    const int quads = quads_for(MIN(chunk, length)), width = 4 * quads;
    /* Rows that fill their lanes exactly are read several at a time. */
    const int in_a_run = length == width ? 128 / width : 1;
    const i64 positions = length == width ? width - 1 : -1;
    for (i64 base = piece * tasks_per_group; base < last; base += HELD / width) {
        const int tasks = (int)MIN(last - base, (i64)(HELD / width));
        for (int lane = 0; lane < tasks * width + 2; lane++) PUT(lane, identity())
        for (int task = 0; task < tasks; task += in_a_run) {
            const i64 row = chunks == 1 ? base + task : (base + task) / chunks;
            const i64 first = (base + task - row * chunks) * chunk, own = task * width;
            const i64 size = MIN(chunk, length - first) * MIN(in_a_run, tasks - task);
            for (i64 done = 0; done < size; done += 128) {
                const i64 start = row * length + first + done;
                const int count = (int)MIN(size - done, (i64)128);
                $open
                $early_loops
                SIMD for (int lane = 0; lane < count; lane++) {
                    $load
                    GET(before, own + lane)
                    PUT(own + lane, combine(before, element))
                }
            }
        }
        /* Every lane takes in its neighbours, though only each fourth is wanted: picking those out first costs more. */
        for (int step = 1; step <= 2; step++)
            SHORT_SIMD for (i64 at = 0; at < tasks * width; at++) MERGE(at, at, at + step)
        /* Transposed, so that one halving of the array serves all tasks. */
        for (i64 four = 0; four < quads; four++) SCALAR for (i64 task = 0; task < tasks; task++) {
            GET(moved, task * width + 4 * four)
            PUT(FOURS + four * tasks + task, moved)
        }
        for (i64 step = tasks * quads / 2; step >= tasks; step /= 2)
            SHORT_SIMD for (i64 at = FOURS; at < FOURS + step; at++) MERGE(at, at, at + step)
        SCALAR for (int task = 0; task < tasks; task++) {
            const i64 place = base + task;
            GET(total, FOURS + task)
            $finish
        }
    }
}

#else
/* SIMD across rows: a task is one chunk of LANES rows. The 128 lanes of the definition are visited one by one, in the
 * order in which they combine, so that a stack of eight totals for each row is enough.
 */
KERNEL {
    ENTER_ROWS
    $arrays
    $per_job
    FIELDS(DECLARE, , 8 * LANES)
    const i64 part = piece % chunks, first_row = piece / chunks * LANES, first = part * chunk;
    const i64 size = MIN(chunk, length - first);
    const int count = (int)MIN(rows - first_row, (i64)LANES), quads = quads_for(size);
    int top = 0;
    for (int visit = 0; visit < 4 * quads; visit++, top += LANES) {
        int four = 0;
        for (int bit = 1; bit < quads; bit *= 2) four = 2 * four + ((visit / 4 & bit) != 0);
        for (int lane = 0; lane < count; lane++) PUT(top + lane, identity())
        for (i64 position = first + 4 * four + visit % 4; position < first + size; position += 128) {
            const i64 start = position * rows + first_row;
            $open
            $early_loops
            SIMD for (int lane = 0; lane < count; lane++) {
                $load
                GET(before, top + lane)
                PUT(top + lane, combine(before, element))
            }
        }
        for (int carry = visit; carry & 1; carry /= 2) {
            top -= LANES;
            SIMD for (int lane = top; lane < top + count; lane++) MERGE(lane, lane, lane + LANES)
        }
    }
    SCALAR for (int lane = 0; lane < count; lane++) {
        const i64 place = (first_row + lane) * chunks + part;
        GET(total, lane)
        $finish
    }
}
#endif
