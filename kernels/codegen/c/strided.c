/* Moves `count` lanes between an array of them and a strided stream. */
ROUTINE(void, $name, ($type *lanes, GLOBAL $type *stream, WORDS walk, i64 start, int count)) {
    const i64 length = walk[1], stride = walk[2];
    const i64 height = walk[0] > 1 ? walk[3] : 1, pitch = walk[0] > 1 ? walk[4] : 0;
    const i64 rows_before = quotient(start, length);
    i64 skipped = start - rows_before * length, y = rows_before - quotient(rows_before, height) * height;
    GLOBAL $type *row = stream + locate(walk, start - skipped);
    $type piece[16];
    /* Short rows, such as a pixel's channels, cannot afford a loop each. */
    if (stride == 1 && (length | skipped | count) % 16 == 0) for (row += skipped;; lanes += 16, start += 16) {
        UNROLL for (int j = 0; j < 16; j++) piece[j] = $reads ? row[j] : lanes[j];
        UNROLL for (int j = 0; j < 16; j++) if ($reads) lanes[j] = piece[j]; else row[j] = piece[j];
        if (!(count -= 16)) return;
        if (row += 16, (skipped += 16) < length) continue;
        if (skipped = 0, ++y < height) row += pitch - length; else y = 0, row = stream + locate(walk, start + 16);
    }
    for (int done = 0;; skipped = 0) {
        const int run = (int)MIN(length - skipped, (i64)(count - done));
        $type *own = lanes + done;
        int i = 0;
        /* Pieces of a fixed size need no loop of their own. Those that spread one value may run on past the row. */
        if ($reads && stride == 0) {
            const $type value = *row;
            SCALAR for (; i < run; i += 16) {
                UNROLL for (int j = 0; j < 16; j++) (own + i)[j] = value;
                NO_AUTO_VECTORS
            }
        } else if (stride == 1 && run >= 4) {
#define PIECES(size) SCALAR for (; i < run; i += size) { \
    $type *near = own + MIN(i, run - size); \
    GLOBAL $type *far = row + skipped + MIN(i, run - size); \
    UNROLL for (int j = 0; j < size; j++) piece[j] = $reads ? far[j] : near[j]; \
    UNROLL for (int j = 0; j < size; j++) if ($reads) near[j] = piece[j]; else far[j] = piece[j]; \
    NO_AUTO_VECTORS \
}
            if (run >= 16) { PIECES(16) } else { PIECES(4) }
#undef PIECES
        } else
            UNROLL_4 for (; i < run; i++) {
                if ($reads) own[i] = row[(skipped + i) * stride]; else row[(skipped + i) * stride] = own[i];
                NO_AUTO_VECTORS
            }
        if ((done += run) == count) return;
        if (++y < height) row += pitch; else y = 0, row = stream + locate(walk, start + done);
    }
}
