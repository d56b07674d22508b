/* Loop, both schedules. A CPU thread takes a strip of the columns of several tasks, with SIMD across the columns.
 * A GPU's work-item takes one column of one task.
 */

/* The first four cache lines; the processor notices a longer run by itself. The address may be any number at all. */
#define FETCH_COLUMNS(array, offset) \
    UNROLL for (int byte = 0; byte < 256; byte += 64) if (!byte || byte < (end - first) * sizeof(*array)) \
        PREFETCH((void *)((u64)array + ((u64)offset + first) * sizeof(*array) + byte));

KERNEL {
    ENTER_JOB
    $arrays
    $per_job
    const i64 tasks = job[1], steps = HAS_STEPS ? job[2] : 1, columns = job[3];
#if GROUP == 1
    const i64 width = job[4], strips = (columns + width - 1) / width, share = piece / strips;
    const i64 first = (piece - share * strips) * width, end = MIN(first + width, columns);
    for (i64 task = share * job[5], last = MIN(task + job[5], tasks); task < last; task++) {
#else
    const i64 unit = piece * GROUP + ITEM_ID;
    if (unit < tasks * columns) {
        const i64 task = HAS_COLUMNS ? unit / columns : unit, column = unit - task * columns;
#endif
        $before_steps
        ROLLED for (i64 step = 0; step < steps; step++) {
            $per_step
#if IN_SIXTEENS
            /* A loop of unknown length costs more to set up than a short row costs to move. */
            for (i64 done = first; done < end; done += 16)
                WHOLE_SIMD for (i64 lane = 0, column = done; lane < 16; lane++, column++)
#elif GROUP == 1 && HAS_COLUMNS
            SHORT_SIMD for (i64 column = first; column < end; column++)
#endif
            {
                $body
            }
        }
        $after_steps
    }
}
