/* Map, CPU schedule: a thread takes a chunk, and the compiler turns each loop over lanes into SIMD,
 * unless x86.h comes first and lets explicit vectors take the lanes below `whole`.
 */

#if HAS_VECTORS
#define END_OF_BODY NO_AUTO_VECTORS
#else
#define END_OF_BODY
#endif

/* Prefetch, because the processor alone starts too few loads at a time. Before GCC 12 this reset other flags. */
#if LANES == CHUNK && !HAS_VECTORS && __GNUC__ >= 12 && !defined(__clang__)
__attribute__((optimize("prefetch-loop-arrays")))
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
#if HAS_VECTORS
        const int whole = count & -STEP;
        $vector_body
#else
        const int whole = 0;
#endif
#if HAS_RARE || IS_STAGED
        /* Lanes are tested before any is written, since the output may be the input. */
        flag is_rare = 0;
        SHORT_SIMD for (int lane = 0; lane < count; lane++) {
            $find_rare
        }
        if (!is_rare) {
            $early_loops
            USUAL_SIMD for (int lane = 0; lane < count; lane++) {
                $usual_body
            }
        } else
#endif
        BODY_SIMD for (int lane = whole; lane < count; lane++) {
            $body
            END_OF_BODY
        }
#if PEAKS
        $per_block
        $block_stores
#if HAS_VECTORS
        {
            $vector_late_body
        }
#endif
        BODY_SIMD for (int lane = whole; lane < count; lane++) {
            $late_body
            END_OF_BODY
        }
#endif
        $close
    }
}
