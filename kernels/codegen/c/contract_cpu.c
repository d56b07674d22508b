/* Contract, CPU schedule: each strip of sums goes through the epilogue while it is in the fastest cache. */
#undef READ_STRIDED
#undef WRITE_STRIDED
/* A row has one axis. */
#define READ_STRIDED(type, n) OPEN_STRIDED(type, n) \
    if (walk##n[2]) SCALAR for (int i = 0; i < count; i++) { a##n[i] = m##n[(start + i) * walk##n[2]]; NO_AUTO_VECTORS } \
    else SCALAR for (int i = 0; i < count; i += 16) { UNROLL for (int j = 0; j < 16; j++) a##n[i + j] = *m##n; NO_AUTO_VECTORS }
#define WRITE_STRIDED(type, n) \
    SCALAR for (int i = 0; i < count; i++) { m##n[(start + i) * walk##n[2]] = a##n[i]; NO_AUTO_VECTORS }

KERNEL {
    /* For a result with very few columns the plan has B take the place of A, and computes the transpose. */
    ENTER_TILE(job[9])
    $per_job
    tile t;
    t.job = job, t.a = a, t.b = b, t.height = height, t.width = width, t.rows = 0;
    t.first_row = first_row, t.first_column = first_column, t.first_k = first_k, t.end_k = end_k;
    const i64 start = first_column;
    const int count = width;
    while (next_strip(&t))
        for (int i = 0; i < t.rows; i++) {
            const i64 result_row = first_row + t.top + i;
            const SUM *sums = t.ready + i * SUMS_PITCH;
            $per_row
            $open
            SHORT_SIMD for (int lane = 0; lane < count; lane++) {
                $epilogue
            }
            $close
        }
}
