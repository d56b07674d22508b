/* Contract, GPU schedule: a work-group takes a square tile, and each work-item SIDE by SIDE sums of it.
 *
 * Slices of both operands, STEP deep, pass through shared memory; the next is fetched while one is multiplied.
 */
#define TILE (LARGE ? 128 : 64)
#define SIDE (TILE / 16)
#define STEP 16
#define QUADS (TILE * STEP / 4 / GROUP)
/* One spare quad a row spreads the banks. */
#define PITCH (TILE + 4)

/* The j-th quad that this work-item moves: it starts at (outer, k), and runs along k or along the other axis. */
#define EACH_QUAD(mode) UNROLL for (int j = 0; j < QUADS; j++) { \
    const int along_k = (mode) & 1, number = ITEM_ID + GROUP * j; \
    const int outer = along_k ? number / 4 : number % (TILE / 4) * 4, k = along_k ? number % 4 * 4 : number / (TILE / 4);

/* Past the end of k, A gives -0 and B gives +0: adding their product changes no sum, not even -0. */
#define FETCH(name, type, mode, extent, padding, done) EACH_QUAD(mode) \
    GLOBAL const type *from = name + name##_outer_at[outer] + name##_k_at[done + k]; \
    const int is_inside = along_k ? done + k + 3 < depth : done + k < depth && outer + 3 < extent; \
    if ((mode) & 2 && is_inside && (u64)from % sizeof(JOIN(type, x4)) == 0) { \
        const JOIN(type, x4) four = *(GLOBAL const JOIN(type, x4) *)from; \
        name##_next[j][0] = widen_##name(LANE_OF(four, 0)); name##_next[j][1] = widen_##name(LANE_OF(four, 1)); \
        name##_next[j][2] = widen_##name(LANE_OF(four, 2)); name##_next[j][3] = widen_##name(LANE_OF(four, 3)); \
    } else UNROLL for (int i = 0; i < 4; i++) { \
        const int at = done + k + i * along_k; \
        name##_next[j][i] = padding; \
        if (at < depth) \
            name##_next[j][i] = widen_##name(name[name##_outer_at[outer + i * !along_k] + name##_k_at[at]]); \
    } \
}
#define FETCH_BOTH(done) FETCH(a, TYPE_A, a_mode, height, -(SUM)0, done) FETCH(b, TYPE_B, b_mode, width, (SUM)0, done)

#define SHARE(name, mode) EACH_QUAD(mode) \
    if (along_k) { \
        UNROLL for (int i = 0; i < 4; i++) ((SHARED_POINTER SUM *)name##_slice)[(k + i) * PITCH + outer] = name##_next[j][i]; \
    } else { \
        JOIN(SUM, x4) four; \
        four.x = name##_next[j][0]; four.y = name##_next[j][1]; four.z = name##_next[j][2]; four.w = name##_next[j][3]; \
        name##_slice[(k * PITCH + outer) / 4] = four; \
    } \
}

/* A work-item's rows and columns come in fours, 64 apart. */
#define TAKE(name, place) SUM name##_held[SIDE]; UNROLL for (int i = 0; i < SIDE; i += 4) { \
    const JOIN(SUM, x4) four = name##_slice[k * (PITCH / 4) + place + 4 * i]; \
    name##_held[i] = four.x; name##_held[i + 1] = four.y; name##_held[i + 2] = four.z; name##_held[i + 3] = four.w; \
}

KERNEL {
    SHARED JOIN(SUM, x4) a_slice[STEP * PITCH / 4], b_slice[STEP * PITCH / 4];
    SHARED i64 a_outer_at[TILE], b_outer_at[TILE], a_k_at[GROUP], b_k_at[GROUP];
    ENTER_TILE(0)
    const int a_mode = (int)job[9], b_mode = (int)job[10], y = ITEM_ID / 16, x = ITEM_ID % 16;
    if (ITEM_ID < TILE) {
        /* Rows and columns past the edge repeat the last one; their sums are never stored. */
        a_outer_at[ITEM_ID] = LOCATE(WALK(0, 1), first_row + MIN(ITEM_ID, height - 1));
        b_outer_at[ITEM_ID] = LOCATE(WALK(1, 2), first_column + MIN(ITEM_ID, width - 1));
    }
    SUM held[SIDE][SIDE], a_next[QUADS][4], b_next[QUADS][4];
    UNROLL for (int i = 0; i < SIDE; i++) UNROLL for (int j = 0; j < SIDE; j++) held[i][j] = 0;
    for (i64 base = first_k; base < end_k; base += GROUP) {
        const int depth = (int)MIN(end_k - base, (i64)GROUP);
        a_k_at[ITEM_ID] = LOCATE(WALK(0, 2), base + MIN(ITEM_ID, depth - 1));
        b_k_at[ITEM_ID] = LOCATE(WALK(1, 1), base + MIN(ITEM_ID, depth - 1));
        BARRIER();
        FETCH_BOTH(0)
        for (int done = STEP; done < depth + STEP; done += STEP) {
            SHARE(a, a_mode)
            SHARE(b, b_mode)
            BARRIER();
            if (done < depth) { FETCH_BOTH(done) }
            UNROLL for (int k = 0; k < STEP; k++) {
                TAKE(a, y)
                TAKE(b, x)
                UNROLL for (int i = 0; i < SIDE; i++) UNROLL for (int j = 0; j < SIDE; j++)
                    held[i][j] = FMA(a_held[i], b_held[j], held[i][j]);
            }
            BARRIER();
        }
    }
    $per_job
    UNROLL for (int i = 0; i < SIDE; i++) {
        const int row = 4 * y + i % 4 + i / 4 * 64;
        if (row >= height) continue;
        const i64 result_row = first_row + row;
        $per_row
        UNROLL for (int j = 0; j < SIDE; j += 4) {
            const int count = MIN(width - 4 * x - 16 * j, 4);
            const i64 start = first_column + 4 * x + 16 * j;
            const SUM *sums = held[i] + j;
            $open
            EACH_LANE {
                $epilogue
            }
            $close
        }
    }
}
