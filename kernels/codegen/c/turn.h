/* Transposes in registers: four adjacent 32-bit values at each of eight places become four rows of eight. */
#if __has_builtin(__builtin_shufflevector)
#define CAN_TURN 1
typedef f32 four_values __attribute__((vector_size(16), aligned(4)));
typedef f32 eight_values __attribute__((vector_size(32), aligned(4)));
#define FOUR_AT(place) (*(TURNED_FROM const four_values *)(place))
#define SHUFFLE __builtin_shufflevector

#define turn turn_in_registers
INLINE void turn_in_registers(TURNED_FROM const void *source, const i64 *at, void *target, i64 pitch) {
    TURNED_FROM const f32 *from = source;
    f32 *to = target;
    eight_values in[4], pairs[4];
    UNROLL for (int i = 0; i < 4; i++)
        in[i] = SHUFFLE(FOUR_AT(from + at[i]), FOUR_AT(from + at[i + 4]), 0, 1, 2, 3, 4, 5, 6, 7);
    UNROLL for (int i = 0; i < 2; i++) {
        pairs[i] = SHUFFLE(in[2 * i], in[2 * i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 2] = SHUFFLE(in[2 * i], in[2 * i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int i = 0; i < 4; i += 2) {
        *(eight_values *)(to + i * pitch) = SHUFFLE(pairs[i], pairs[i + 1], 0, 1, 8, 9, 4, 5, 12, 13);
        *(eight_values *)(to + (i + 1) * pitch) = SHUFFLE(pairs[i], pairs[i + 1], 2, 3, 10, 11, 6, 7, 14, 15);
    }
}
#else
#define CAN_TURN 0
#define turn(source, at, target, pitch)
#endif
