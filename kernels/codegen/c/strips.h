/* Contract, CPU schedule: the state of a tile, whose sums `next_strip` gives out a few rows at a time. */
#define MAX_COLUMNS (MAX_COLUMN_BYTES / SUM_BYTES)
/* One more cache line, so that the rows of a narrow tile spread over all sets of the cache. */
#define SUMS_PITCH (MAX_COLUMNS + 64 / SUM_BYTES)
#define STRIPS 8
#define TURNED_FROM GLOBAL

typedef struct {
    /* The strip that is ready: its first row in the tile, its number of rows, and their sums. */
    int top, rows;
    SUM *ready;

    WORDS job;
    GLOBAL const TYPE_A *a;
    GLOBAL const TYPE_B *b;
    i64 first_row, first_column, first_k, end_k;
    int height, width;

    /* The pass under way: where in k it starts, how deep it is, and how deep each may be. */
    i64 k;
    int depth, most, packed_strips;
    /* A vector's worth of room lets a loop write past the end of a list. */
    i64 row_at[MAX_ROWS + 8], column_at[MAX_COLUMNS + 8], a_k_at[MAX_DEPTH + 8], b_k_at[MAX_DEPTH + 8];
    i64 packed_k_at[MAX_DEPTH];
    ALIGNED SUM packed_a[STRIPS * 6 * (MAX_DEPTH + 2)];
    ALIGNED SUM packed_b[MAX_DEPTH * MAX_COLUMNS];
    ALIGNED SUM sums[(MAX_ROWS + 6) * SUMS_PITCH];
} tile;
