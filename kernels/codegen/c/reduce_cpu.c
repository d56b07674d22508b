/* Reduce, CPU schedule. Lanes that would hold only the identity are left out. */
#define MERGE(to, first, second) { GET(left, first) GET(right, second) PUT(to, combine(left, right)) }

INLINE int quads_for(i64 size) {
    int quads = 1;
    while (quads < 32 && 4 * quads < size) quads *= 2;
    return quads;
}

#if !ACROSS
/* SIMD along a row: a task is one chunk of one row. */
KERNEL {
    ENTER_ROWS
    $arrays
    $per_job
    FIELDS(DECLARE, , 128 + 32)
    const i64 last = MIN((piece + 1) * tasks_per_group, rows * chunks);
    for (i64 place = piece * tasks_per_group; place < last; place++) {
        const i64 row = chunks == 1 ? place : place / chunks, first = (place - row * chunks) * chunk;
        const i64 size = MIN(chunk, length - first);
        const int quads = quads_for(size);
        for (int lane = 0; lane < 4 * quads; lane++) PUT(lane, identity())
        for (i64 done = 0; done < size; done += 128) {
            const i64 start = row * length + first + done;
            const int count = (int)MIN(size - done, (i64)128);
            $open
            SIMD for (int lane = 0; lane < count; lane++) {
                const i64 position = first + done + lane;
                $load
                GET(before, lane)
                PUT(lane, combine(before, element))
            }
        }
        for (int four = 0; four < quads; four++) {
            GET(a, 4 * four) GET(b, 4 * four + 1) GET(c, 4 * four + 2) GET(d, 4 * four + 3)
            PUT(128 + four, combine(combine(a, b), combine(c, d)))
        }
        for (int step = quads / 2; step; step /= 2)
            SCALAR for (int four = 128; four < 128 + step; four++) MERGE(four, four, four + step)
        GET(total, 128)
        $finish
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
