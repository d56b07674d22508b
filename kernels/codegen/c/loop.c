/* Loop, both schedules. A CPU thread takes several tasks, or a strip of one's columns, with SIMD across the columns.
 * A GPU's work-item takes one column of one task.
 */
KERNEL {
    ENTER_JOB
    $arrays
    $per_job
    const i64 tasks = job[1], steps = job[2], columns = job[3];
#if GROUP == 1
    const i64 width = job[4], strips = (columns + width - 1) / width, last = MIN((piece + 1) * job[5], tasks * strips);
    for (i64 unit = piece * job[5]; unit < last; unit++) {
        const i64 task = strips == 1 ? unit : unit / strips;
        const i64 first = (unit - task * strips) * width, end = MIN(first + width, columns);
#else
    const i64 unit = piece * GROUP + ITEM_ID;
    if (unit < tasks * columns) {
        const i64 task = HAS_COLUMNS ? unit / columns : unit, column = unit - task * columns;
#endif
        ROLLED for (i64 step = 0; step < steps; step++) {
            $per_step
#if GROUP == 1 && HAS_COLUMNS
            SHORT_SIMD for (i64 column = first; column < end; column++)
#endif
            {
                $body
            }
        }
    }
}
