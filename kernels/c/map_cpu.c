/* Map, CPU schedule: a thread takes a chunk, and the compiler turns each loop over lanes into SIMD. */

/* The arithmetic leaves too few loads in flight. Before GCC 12 this pragma reset other flags. */
#if LANES == CHUNK && __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("prefetch-loop-arrays")
#endif

KERNEL {
    ENTER_JOB
    $arrays
    $per_job
    const i64 end = MIN(job[1], (piece + 1) * CHUNK);
    for (i64 start = piece * CHUNK; start < end; start += LANES) {
        const int count = (int)MIN(end - start, (i64)LANES);
        $open
        $per_run
        BODY_SIMD for (int lane = 0; lane < count; lane++) {
            $body
        }
#if PEAKS
        $per_block
        $block_stores
        BODY_SIMD for (int lane = 0; lane < count; lane++) {
            $late_body
        }
#endif
        $close
    }
}
