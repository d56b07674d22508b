/* Reduce, GPU schedule: a team of 32 work-items, with four lanes each, takes one chunk of one row. */
#if ACROSS
#define TEAM (ITEM_ID % 8)
#define MEMBER (ITEM_ID / 8)
#define NEXT_MEMBER 8
#else
#define TEAM (ITEM_ID / 32)
#define MEMBER (ITEM_ID % 32)
#define NEXT_MEMBER 1
#endif

KERNEL {
    FIELDS(DECLARE, SHARED, GROUP)
    ENTER_ROWS
    $arrays
    $per_job
    const i64 task = piece * tasks_per_group + TEAM;
    const i64 row = ACROSS ? task % rows : task / chunks, part = ACROSS ? task / rows : task % chunks;
    const int is_idle = task >= rows * chunks;
    /* One value to keep through the loop, where a row, a part and a flag made the assembler spill. */
    const i64 place = is_idle ? -1 : row * chunks + part;
    const i64 end = is_idle ? 0 : MIN((part + 1) * chunk, length);
    totals lanes[LANES];
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = identity();
    for (i64 first = part * chunk + MEMBER * LANES; first < end; first += 128) {
        const i64 start = row * length + first;
        const int count = (int)MIN(end - first, (i64)LANES);
        $open
        EACH_LANE {
            const i64 position = first + lane;
            $load
            lanes[lane] = combine(lanes[lane], element);
        }
    }
    totals total = combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
    for (int step = 16; step; step /= 2) {
        if (MEMBER >= step && MEMBER < 2 * step) PUT(ITEM_ID, total)
        BARRIER();
        if (MEMBER < step) {
            GET(other, ITEM_ID + step * NEXT_MEMBER)
            total = combine(total, other);
        }
    }
    if (MEMBER == 0 && place >= 0) {
        $finish
    }
}
