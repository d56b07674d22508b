/* Map, GPU schedule: a work-group takes a chunk, and its work-items take four adjacent elements at a time. */

/* A block's maximum passes through shared memory in two stages: eight work-items, then eight of those. */
#define SHARE_PEAK(n) item_peaks[n][ITEM_ID] = peak##n;
#define GATHER_PEAK(n) \
    UNROLL for (int i = 0; i < 8; i++) peak##n = MAX(peak##n, eighth_peaks[n][ITEM_ID / 64 * 8 + i]);

/* Spare lanes compute on zeros, which nothing stores. With a branch for each lane, NVRTC repeats in each what they
 * share, and needs half as many registers again. Only a gather could go astray there. A work-item with no lanes
 * skips the body, except before barriers, where even that branch costs registers.
 */
#if GATHERS || !SPARE_LANES_COMPUTE
#define BODY_LANES EACH_LANE
#else
#define BODY_LANES if (PEAKS || count) UNROLL for (int lane = 0; lane < LANES; lane++)
#endif

KERNEL {
#if PEAKS
    SHARED i32 item_peaks[PEAKS][GROUP], eighth_peaks[PEAKS][GROUP / 8];
#endif
    ENTER_JOB
    $arrays
    $per_job
    const i64 end = MIN(job[1], (piece + 1) * CHUNK);
    for (i64 base = piece * CHUNK; base < end; base += GROUP * LANES) {
        /* Work-items past the end stay in the loop for its barriers, with no lanes and a harmless index. */
        const int count = (int)MAX(MIN(end - base - ITEM_ID * LANES, (i64)LANES), (i64)0);
        const i64 start = count ? base + ITEM_ID * LANES : base;
        $open
        $per_run
        BODY_LANES {
            $body
        }
#if PEAKS
        $share_peaks
        BARRIER();
        if (ITEM_ID < PEAKS * GROUP / 8) {
            const int n = ITEM_ID / (GROUP / 8), eighth = ITEM_ID % (GROUP / 8);
            i32 peak = 0;
            UNROLL for (int i = 0; i < 8; i++) peak = MAX(peak, item_peaks[n][eighth * 8 + i]);
            eighth_peaks[n][eighth] = peak;
        }
        BARRIER();
        $gather_peaks
        $per_block
        if (count && start % BLOCK == 0) {
            $block_stores
        }
        BODY_LANES {
            $late_body
        }
#endif
        $close
    }
}
