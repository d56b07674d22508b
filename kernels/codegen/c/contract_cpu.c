/* Contract, CPU schedule: six rows by one 64-byte panel of columns stay in registers while k runs.
 *
 * B is packed, DEPTH rows at a time, and streams from the second-level cache. A is read where it lies, through offsets,
 * unless the kernel is HEAVY. Sums rest in memory between passes, which continues each chain exactly.
 */
#define DEPTH 320
#define STRIPS 8
#define PANEL (64 / SUM_BYTES)
#define VECTORS (64 / VECTOR_BYTES)
#define ROW_VECTORS (LANES / PANEL * VECTORS)
#if HEAVY
#define STRIP const SUM *
#else
#define STRIP GLOBAL const TYPE_A *
#endif

OUTLINE void list_offsets(WORDS walk, i64 first, int count, i64 *offsets) {
    const i64 length = walk[1], stride = walk[2];
    i64 left = length - first % length;
    for (int done = 0; done < count; left = length) {
        const i64 offset = locate(walk, first + done);
        const int run = (int)MIN(left, (i64)(count - done));
        SCALAR for (int i = 0; i < run; i++) offsets[done + i] = offset + i * stride;
        done += run;
    }
}

#if B_IS_FLOAT32 && !defined(__OPENCL_VERSION__) && __has_builtin(__builtin_shufflevector)
typedef f32 four __attribute__((vector_size(16), aligned(4)));
typedef f32 eight __attribute__((vector_size(32), aligned(4)));
#define SHUFFLE __builtin_shufflevector

/* Where k is what lies dense, as in a weight matrix, four k of eight columns are turned in registers. Gives the k done. */
INLINE int pack_turned(const f32 *b, const i64 *k_at, int depth, const i64 *at, f32 *packed) {
    int k = 0;
    for (; k + 4 <= depth && k_at[k + 1] - k_at[k] == 1 && k_at[k + 2] - k_at[k] == 2 && k_at[k + 3] - k_at[k] == 3; k += 4) {
        const f32 *from = b + k_at[k];
        eight in[4], half[4];
        UNROLL for (int i = 0; i < 4; i++)
            in[i] = SHUFFLE(*(const four *)(from + at[i]), *(const four *)(from + at[i + 4]), 0, 1, 2, 3, 4, 5, 6, 7);
        UNROLL for (int i = 0; i < 2; i++) {
            half[i] = SHUFFLE(in[2 * i], in[2 * i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
            half[i + 2] = SHUFFLE(in[2 * i], in[2 * i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
        }
        UNROLL for (int i = 0; i < 4; i += 2) {
            *(eight *)(packed + (k + i) * PANEL) = SHUFFLE(half[i], half[i + 1], 0, 1, 8, 9, 4, 5, 12, 13);
            *(eight *)(packed + (k + i + 1) * PANEL) = SHUFFLE(half[i], half[i + 1], 2, 3, 10, 11, 6, 7, 14, 15);
        }
    }
    return k;
}
#else
#define pack_turned(b, k_at, depth, at, packed) 0
#endif

OUTLINE void pack_b(GLOBAL const TYPE_B *b, const i64 *k_at, int depth, const i64 *column_at, int width, SUM *packed) {
    for (int first = 0; first < width; first += PANEL, packed += depth * PANEL) {
        i64 at[PANEL];
        int is_dense = 1;
        SCALAR for (int j = 0; j < PANEL; j++) {
            /* Columns past the edge repeat the last one; their sums are never stored. */
            at[j] = column_at[MIN(first + j, width - 1)];
            is_dense &= at[j] == at[0] + j;
        }
        if (is_dense)
            SCALAR for (int k = 0; k < depth; k++) {
                GLOBAL const TYPE_B *from = b + k_at[k] + at[0];
                SUM row[PANEL];
                UNROLL for (int j = 0; j < PANEL; j++) row[j] = widen_b(from[j]);
                UNROLL for (int j = 0; j < PANEL; j++) packed[k * PANEL + j] = row[j];
            }
        else
            for (int j = 0; j < PANEL; j += 8)
                SCALAR for (int k = pack_turned(b, k_at, depth, at + j, packed + j); k < depth; k++) {
                    SUM row[8];
                    UNROLL for (int i = 0; i < 8; i++) row[i] = widen_b((b + at[j + i])[k_at[k]]);
                    UNROLL for (int i = 0; i < 8; i++) packed[k * PANEL + j + i] = row[i];
                }
    }
}

#define EACH_SUM UNROLL for (int i = 0; i < 6; i++) UNROLL for (int v = 0; v < VECTORS; v++)

OUTLINE void multiply(STRIP *strip, const i64 *k_at, int depth, const vector *panel, vector *sums, int is_first) {
    vector held[6][VECTORS];
    STRIP rows[6];
    UNROLL for (int i = 0; i < 6; i++) rows[i] = strip[i];
    if (is_first) { EACH_SUM held[i][v] = SPLAT((SUM)0); } else { EACH_SUM held[i][v] = sums[i * ROW_VECTORS + v]; }
    UNROLL_4 for (int k = 0; k < depth; k++, panel += VECTORS) {
        const i64 at = HEAVY ? 6 * k : k_at[k];
        vector columns[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) columns[v] = panel[v];
        UNROLL for (int i = 0; i < 6; i++) {
            const vector factor = SPLAT((SUM)rows[i][at]);
            UNROLL for (int v = 0; v < VECTORS; v++) held[i][v] = VECTOR_FMA(factor, columns[v], held[i][v]);
            KEEP_ORDER
        }
    }
    EACH_SUM sums[i * ROW_VECTORS + v] = held[i][v];
}

KERNEL {
    ENTER_TILE
    $per_job
    vector packed[DEPTH * ROW_VECTORS], tile[MAX_ROWS * ROW_VECTORS];
#if HEAVY
    SUM packed_a[STRIPS * 6 * DEPTH];
    int are_adjacent = 0;
#endif
    i64 row_at[MAX_ROWS], column_at[LANES], a_k_at[DEPTH], b_k_at[DEPTH];
    list_offsets(WALK(0, 1), first_row, height, row_at);
    list_offsets(WALK(1, 2), first_column, width, column_at);
    /* Passes of equal depth, so that the last is not a sliver. */
    const i64 passes = MAX((end_k - first_k + DEPTH - 1) / DEPTH, (i64)1);
    const i64 most = (end_k - first_k + 4 * passes - 1) / (4 * passes) * 4;
    for (i64 pass = 0; pass < passes; pass++) {
        const int depth = (int)MIN(most, end_k - first_k - pass * most);
        if (depth > 0) {
            list_offsets(WALK(0, 2), first_k + pass * most, depth, a_k_at);
            list_offsets(WALK(1, 1), first_k + pass * most, depth, b_k_at);
            pack_b(b, b_k_at, depth, column_at, width, (SUM *)packed);
        }
        for (int top = 0; top < height; top += 6) {
            STRIP strip[6];
#if HEAVY
            /* Where rows lie side by side, several strips are packed at once, so that each cache line is fetched once. */
            const int place = top / 6 % STRIPS, first = top - 6 * place;
            SUM *own = packed_a + place * 6 * DEPTH;
            if (!place) {
                are_adjacent = first + 6 * STRIPS <= height;
                SCALAR for (int i = 1; are_adjacent && i < 6 * STRIPS; i++)
                    are_adjacent = row_at[first + i] == row_at[first] + i;
                SCALAR for (int k = 0; are_adjacent && k < depth; k++) {
                    GLOBAL const TYPE_A *from = a + row_at[first] + a_k_at[k];
                    GLOBAL const TYPE_A *ahead = a + row_at[first] + a_k_at[MIN(k + 10, depth - 1)];
                    UNROLL for (int i = 0; i < 4; i++) PREFETCH(ahead + MIN(16 * i, 6 * STRIPS - 1));
                    SUM column[6 * STRIPS];
                    UNROLL for (int s = 0; s < STRIPS; s++) {
                        UNROLL for (int i = 0; i < 6; i++) column[6 * s + i] = widen_a(from[6 * s + i]);
                        UNROLL for (int i = 0; i < 6; i++) packed_a[6 * (s * DEPTH + k) + i] = column[6 * s + i];
                    }
                }
            }
            if (!are_adjacent) {
                GLOBAL const TYPE_A *from[6];
                own = packed_a;
                UNROLL for (int i = 0; i < 6; i++) from[i] = a + row_at[MIN(top + i, height - 1)];
                SCALAR for (int k = 0; k < depth; k++)
                    UNROLL for (int i = 0; i < 6; i++) own[6 * k + i] = widen_a(from[i][a_k_at[k]]);
            }
            UNROLL for (int i = 0; i < 6; i++) strip[i] = own + i;
#else
            UNROLL for (int i = 0; i < 6; i++) strip[i] = a + row_at[MIN(top + i, height - 1)];
#endif
            vector *strip_sums = tile + (passes > 1 ? top * ROW_VECTORS : 0);
            for (int panel = 0; panel * PANEL < width; panel++)
                multiply(strip, a_k_at, depth, packed + panel * depth * VECTORS, strip_sums + panel * VECTORS, !pass);
            if (pass + 1 < passes) continue;
            for (int i = 0; i < MIN(6, height - top); i++) {
                const i64 result_row = first_row + top + i, start = first_column;
                const SUM *sums = (const SUM *)(strip_sums + i * ROW_VECTORS);
                const int count = width;
                $per_row
                $open
                /* Whole panels need no loop over what is left, which would cost more than a narrow row. */
                if (count % PANEL == 0)
                    SCALAR for (int left = 0; left < count; left += PANEL) {
                        SHORT_SIMD for (int lane = left; lane < left + PANEL; lane++) {
                            $epilogue
                        }
                    }
                else
                    SHORT_SIMD for (int lane = 0; lane < count; lane++) {
                        $epilogue
                    }
                $close
            }
        }
    }
}
