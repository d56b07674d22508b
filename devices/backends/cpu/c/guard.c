/* Reads the addresses and layouts of many NumPy arrays at once; from Python that costs a microsecond an array.
 *
 * The struct is the start of NumPy's PyArrayObject, which its binary interface fixes. The caller holds the GIL, and
 * checks these fields on a sample before it relies on them.
 */

typedef struct { char *data; int rank; intptr_t *shape, *strides; void *base, *dtype; int flags; } array_fields;
typedef void *(*get_item_fn)(void *list, intptr_t index);
/* `words` holds an address for each item, then words that describe the layouts, `used` in all. */
typedef struct { int64_t get_item, header, array_type, none, count, room, used, words[]; } snapshot;

#define ALIGNED_AND_WRITEABLE 0x500
enum { UNFIT = -1, NEW_ADDRESSES = 1, NEW_LAYOUTS = 2 };
#define NOTE(place, value, kind) { int64_t *word = &out->words[place]; if (*word != (value)) *word = (value), changes |= kind; }

/* Says what has changed since the last call, or UNFIT if an item is neither a plain array nor None, or the words do not
 * fit.
 */
EXPORT int tercet_guard(void *list, snapshot *out) {
    const int64_t before = out->used;
    int64_t used = out->count;
    int changes = before ? 0 : NEW_ADDRESSES;
    out->used = 0;
    for (int64_t i = 0; i < out->count; i++) {
        const char *item = ((get_item_fn)(intptr_t)out->get_item)(list, i);
        if ((intptr_t)item == out->none && used < out->room) {
            NOTE(i, 0, NEW_ADDRESSES)
            NOTE(used++, -1, NEW_LAYOUTS)
            continue;
        }
        /* An object's header ends with its type. */
        if (!item || ((const intptr_t *)(item + out->header))[-1] != out->array_type) return UNFIT;
        const array_fields *array = (const array_fields *)(item + out->header);
        if (used + 3 + 2 * array->rank > out->room) return UNFIT;
        NOTE(i, (intptr_t)array->data, NEW_ADDRESSES)
        NOTE(used++, array->rank, NEW_LAYOUTS)
        NOTE(used++, (intptr_t)array->dtype, NEW_LAYOUTS)
        NOTE(used++, array->flags & ALIGNED_AND_WRITEABLE, NEW_LAYOUTS)
        for (int axis = 0; axis < array->rank; axis++) {
            NOTE(used++, array->shape[axis], NEW_LAYOUTS)
            NOTE(used++, array->strides[axis], NEW_LAYOUTS)
        }
    }
    out->used = used;
    return used == before ? changes : changes | NEW_LAYOUTS;
}
