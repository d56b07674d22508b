/* A few rows by a few vectors of sums stay in registers while k runs, and rest in memory between passes over parts of
 * k, which continues each chain exactly. The plan says whether each operand is packed first or read where it lies.
 */
#define VECTOR_LANES (VECTOR_BYTES / SUM_BYTES)
/* Six rows of these leave just enough registers for the operands. */
#define VECTORS (REGISTERS / 8)
#define PANEL MAX(VECTORS * VECTOR_LANES, 8)
#define ROUNDED_UP(n, multiple) (((n) + (multiple) - 1) / (multiple) * (multiple))
#ifdef __OPENCL_VERSION__
/* OpenCL 1.2 has no pointer that can lead to both global and private memory. */
#define PACKS_A !A_MAY_STAY
#define PACKS_B 1
#define PACKED_WIDTH ROUNDED_UP(t->width, PANEL)
#define IN_PANELS 1
#if A_MAY_STAY
#define A_POINTER GLOBAL const u8 *
#define A_VALUE(address) (*(GLOBAL const SUM *)(address))
#endif
#else
#define PACKS_A (!A_MAY_STAY || t->job[10] & 1)
#define PACKS_B (!B_IS_SUM || t->job[10] & 2 || t->width < VECTOR_LANES)
#define PACKED_WIDTH ROUNDED_UP(t->width, MAX(VECTOR_LANES, 8))
#define IN_PANELS 0
#endif
#ifndef A_POINTER
#define A_POINTER const u8 *
#define A_VALUE(address) (*(const SUM *)(address))
#endif

OUTLINE void list_offsets(WORDS walk, i64 first, int count, i64 scale, i64 *offsets) {
    const i64 length = walk[1], stride = walk[2] * scale;
    i64 left = walk[0] == 1 ? count : length - first % length;
    for (int done = 0; done < count; left = length) {
        const i64 offset = locate(walk, first + done) * scale;
        const int run = (int)MIN(left, (i64)(count - done));
        SCALAR for (int i = 0; i < run; i += 8) {
            UNROLL for (int j = 0; j < 8; j++) offsets[done + i + j] = offset + i * stride + j * stride;
            NO_AUTO_VECTORS
        }
        done += run;
    }
}

/* Into panels, each of which has a row for every k. */
OUTLINE void pack_b(tile *t) {
    const i64 *k_at = t->b_k_at;
    const int depth = t->depth;
    /* In a weight matrix k is what lies dense, and so far it can be transposed in registers. */
    int turned = 0;
    if (CAN_TURN && B_IS_SUM && SUM_BYTES == 4) {
        while (turned < depth && k_at[turned] == k_at[0] + turned) turned++;
        turned = turned < 4 ? 0 : turned;
    }
    for (int first = 0; first < PACKED_WIDTH; first += 8) {
        SUM *packed = t->packed_b + first / PANEL * depth * PANEL + first % PANEL;
        GLOBAL const TYPE_B *b = t->b;
        i64 at[8];
        /* Columns past the edge repeat the last one; their sums are never used. */
        UNROLL for (int j = 0; j < 8; j++) at[j] = t->column_at[MIN(first + j, t->width - 1)];
        int k = 0, is_dense = first % PANEL == 0 && first + PANEL <= t->width;
        for (int j = 1; is_dense && j < PANEL; j++) is_dense = t->column_at[first + j] == at[0] + j;
        if (is_dense) {
            SCALAR for (; k < depth; k++) {
                SUM row[PANEL];
                UNROLL for (int j = 0; j < PANEL; j++) row[j] = widen_b((b + at[0] + k_at[k])[j]);
                UNROLL for (int j = 0; j < PANEL; j++) packed[k * PANEL + j] = row[j];
                NO_AUTO_VECTORS
            }
            first += PANEL - 8;
        }
        if (k < turned) {
            for (; k < turned - 4; k += 4) turn(b + k_at[k], at, packed + k * PANEL, PANEL);
            turn(b + k_at[turned - 4], at, packed + (turned - 4) * PANEL, PANEL);
            k = turned;
        }
        SCALAR for (; k < depth; k++) {
            SUM row[8];
            UNROLL for (int j = 0; j < 8; j++) row[j] = widen_b((b + at[j])[k_at[k]]);
            UNROLL for (int j = 0; j < 8; j++) packed[k * PANEL + j] = row[j];
            NO_AUTO_VECTORS
        }
    }
}

/* Six values for each k. Where rows lie side by side, several strips go at once, so that each cache line is fetched once. */
OUTLINE const SUM *pack_a(tile *t) {
    const int place = t->top / 6 % STRIPS, depth = t->depth, size = 6 * (depth + 2);
    const i64 *k_at = t->a_k_at, *row_at = t->row_at + t->top;
    if (!place) {
        /* Eight values are moved for six, so two more rows have to be there. */
        int adjacent = 1;
        while (adjacent < MIN(6 * STRIPS + 2, t->height - t->top) && row_at[adjacent] == row_at[0] + adjacent) adjacent++;
        const int strips = t->packed_strips = (adjacent - 2) / 6;
        for (int k = 0; strips && k < depth; k++) {
            GLOBAL const TYPE_A *from = t->a + row_at[0] + k_at[k];
            UNROLL for (int i = 0; i < 4; i++) PREFETCH(t->a + row_at[0] + k_at[MIN(k + 12, depth - 1)] + MIN(16 * i, 6 * strips));
            SCALAR for (int s = 0; s < strips; s++) {
                SUM column[8];
                UNROLL for (int i = 0; i < 8; i++) column[i] = widen_a(from[6 * s + i]);
                UNROLL for (int i = 0; i < 8; i++) (t->packed_a + s * size + 6 * k)[i] = column[i];
                NO_AUTO_VECTORS
            }
        }
    }
    SUM *own = t->packed_a + place * size;
    GLOBAL const TYPE_A *from[6];
    UNROLL for (int i = 0; i < 6; i++) from[i] = t->a + row_at[MIN(i, t->rows - 1)];
    SCALAR for (int k = place < t->packed_strips ? depth : 0; k < depth; k++) {
        UNROLL for (int i = 0; i < 6; i++) own[6 * k + i] = widen_a(from[i][k_at[k]]);
        NO_AUTO_VECTORS
    }
    return own;
}

/* One strip's operands. A's offsets are in bytes. B has `pitch` between its rows, and `jump` between its panels. */
typedef struct {
    A_POINTER rows[6];
    const i64 *k_at;
    const SUM *b;
    i64 pitch, jump;
    SUM *sums;
    /* A vector that would end past `width` reads further back, and computes a few sums a second time. */
    int depth, width, is_first;
} operands;

#define EACH_SUM(R, V) UNROLL for (int i = 0; i < R; i++) UNROLL for (int v = 0; v < V; v++)
/* R rows by V vectors at a time, from column `first` until `end`. */
#define MULTIPLY(R, V) OUTLINE void multiply_##R##_by_##V(const operands *o, int first, int end) { \
    A_POINTER rows[R]; \
    const i64 *k_at = o->k_at, pitch = IN_PANELS ? PANEL : o->pitch, depth = o->depth; \
    UNROLL for (int i = 0; i < R; i++) rows[i] = o->rows[i]; \
    for (; first < end; first += V * VECTOR_LANES) { \
        vector held[R][V]; \
        const SUM *b = o->b; \
        i64 from[V]; \
        UNROLL for (int v = 0; v < V; v++) { \
            const u32 column = MIN(first + v * VECTOR_LANES, o->width - VECTOR_LANES); \
            from[v] = column / PANEL * o->jump + column % PANEL; \
        } \
        b += from[0]; \
        UNROLL for (int v = V - 1; v >= 0; v--) { \
            from[v] = IN_PANELS || !v || (R > 1 && v < V - 1) ? v * VECTOR_LANES : from[v] - from[0]; \
            if (v && (R == 1 || v == V - 1)) OPAQUE_WORD(from[v]) \
        } \
        SUM *sums = o->sums + first; \
        if (o->is_first) { EACH_SUM(R, V) held[i][v] = SPLAT((SUM)0); } \
        else { EACH_SUM(R, V) held[i][v] = LOAD(sums + i * SUMS_PITCH + v * VECTOR_LANES); } \
        UNROLL_K for (const i64 *k = k_at; k < k_at + depth; k++, b += pitch) { \
            const i64 at = *k; \
            OPAQUE_WORD(b) \
            vector columns[V]; \
            UNROLL for (int v = 0; v < V; v++) columns[v] = LOAD(b + from[v]); \
            UNROLL for (int i = 0; i < R; i++) { \
                const vector factor = SPLAT(A_VALUE(rows[i] + at)); \
                UNROLL for (int v = 0; v < V; v++) held[i][v] = VECTOR_FMA(factor, columns[v], held[i][v]); \
                KEEP_ORDER \
            } \
        } \
        EACH_SUM(R, V) STORE(sums + i * SUMS_PITCH + v * VECTOR_LANES, held[i][v]) \
    } \
}
MULTIPLY(6, 2)
#ifndef __OPENCL_VERSION__
MULTIPLY(6, 1) MULTIPLY(6, 3) MULTIPLY(6, 4) MULTIPLY(4, 2) MULTIPLY(4, 4) MULTIPLY(1, 4) MULTIPLY(1, 8)
#endif

INLINE void multiply(const operands *o, int rows) {
#ifdef __OPENCL_VERSION__
    /* A driver compiles all this again for each kernel, so one shape has to do. */
    multiply_6_by_2(o, 0, o->width);
#else
    const int vectors = (o->width + VECTOR_LANES - 1) / VECTOR_LANES, left = vectors % VECTORS;
    const int end = (vectors - left) * VECTOR_LANES;
    if (rows == 1) return (vectors > 4 ? multiply_1_by_8 : multiply_1_by_4)(o, 0, o->width);
    if (VECTORS == 2) (rows <= 4 ? multiply_4_by_2 : multiply_6_by_2)(o, 0, end);
    else (rows <= 4 ? multiply_4_by_4 : multiply_6_by_4)(o, 0, end);
    if (left == 1) multiply_6_by_1(o, end, o->width);
    if (VECTORS == 4 && left > 1) (left == 2 ? multiply_6_by_2 : multiply_6_by_3)(o, end, o->width);
#endif
}

/* Moves on to the next strip whose sums are complete. Gives 0 if there is none. At the start, `rows` is 0. */
ROUTINE(int, next_strip, (tile *t)) {
    WORDS job = t->job;
    if (!t->rows) {
        list_offsets(WALK(0, 1), t->first_row, t->height, 1, t->row_at);
        list_offsets(WALK(1, 2), t->first_column, PACKS_B ? t->width : 1, 1, t->column_at);
        /* Passes of equal depth, so that the last is not a sliver. */
        const i64 passes = MAX((t->end_k - t->first_k + job[11] - 1) / job[11], (i64)1);
        t->most = (int)((t->end_k - t->first_k + 4 * passes - 1) / (4 * passes) * 4);
        t->top = t->height, t->k = t->first_k, t->depth = -1;
        if (PACKS_A) SCALAR for (int k = 0; k < t->most; k++) {
            t->packed_k_at[k] = 6 * k * SUM_BYTES;
            NO_AUTO_VECTORS
        }
    }
    for (;;) {
        if ((t->top += t->rows) >= t->height) {
            if (t->depth >= 0 && (t->k += t->depth) >= t->end_k) return 0;
            t->top = 0, t->depth = (int)MIN((i64)t->most, t->end_k - t->k);
            list_offsets(WALK(0, 2), t->k, t->depth, PACKS_A ? 1 : SUM_BYTES, t->a_k_at);
            list_offsets(WALK(1, 1), t->k, PACKS_B ? t->depth : 1, 1, t->b_k_at);
            if (PACKS_B) pack_b(t);
        }
        const int left = t->height - t->top, is_last = t->k + t->depth >= t->end_k;
        t->rows = MIN(left, 6);
#ifndef __OPENCL_VERSION__
        /* Eight rows go as four and four, and two as one and one. Only a last strip may be shorter than the shape that
         * multiplies it, since that also writes to the sums of the rows below.
         */
        const int vectors = ((PACKS_B ? PACKED_WIDTH : t->width) + VECTOR_LANES - 1) / VECTOR_LANES;
        if (!PACKS_A && (left == 2 || (left == 8 && vectors % VECTORS == 0))) t->rows = left / 2;
#endif
        operands o;
        o.depth = t->depth, o.is_first = t->k == t->first_k;
        o.sums = t->ready = t->sums + (o.is_first && is_last ? 0 : t->top * SUMS_PITCH);
#if !defined(__OPENCL_VERSION__) || !A_MAY_STAY
        if (PACKS_A) {
            const SUM *packed = pack_a(t);
            o.k_at = t->packed_k_at;
            UNROLL for (int i = 0; i < 6; i++) o.rows[i] = (A_POINTER)(packed + i);
        }
#endif
#if A_MAY_STAY
        if (!PACKS_A) {
            o.k_at = t->a_k_at;
            UNROLL for (int i = 0; i < 6; i++) o.rows[i] = (A_POINTER)(t->a + t->row_at[t->top + MIN(i, t->rows - 1)]);
        }
#endif
        o.b = t->packed_b, o.pitch = PANEL, o.jump = t->depth * PANEL, o.width = PACKED_WIDTH;
#ifndef __OPENCL_VERSION__
        if (!PACKS_B) {
            o.b = (const SUM *)t->b + t->column_at[0] + t->b_k_at[0];
            o.pitch = WALK(1, 1)[2], o.jump = PANEL, o.width = t->width;
        }
#endif
        multiply(&o, t->rows);
        if (!is_last) continue;
        for (int i = 0; !IN_PANELS && o.width % VECTOR_LANES && i < t->rows; i++) {
            SUM *row = o.sums + i * SUMS_PITCH;
            STORE(row + o.width - VECTOR_LANES, LOAD(row + o.width / VECTOR_LANES * VECTOR_LANES))
        }
        return 1;
    }
}
