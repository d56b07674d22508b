/* Reads the addresses and layouts of many NumPy arrays at once; from Python that costs a microsecond an array.
 *
 * The struct is the start of NumPy's PyArrayObject, which its binary interface fixes. The caller holds the GIL, and
 * checks these fields on a sample before it relies on them.
 */
#include <stdint.h>

typedef struct { char *data; int rank; intptr_t *shape, *strides; void *base, *dtype; int flags; } array_fields;
typedef void *(*get_item_fn)(void *list, intptr_t index);

#define ALIGNED_AND_WRITEABLE 0x500

/* Writes an address for each item, then words that describe the layouts. Returns the number of words, or -1 if an
 * item is neither a plain array nor None, or if the words do not fit.
 */
int64_t tercet_survey(void *list, int64_t count, int64_t *out, int64_t room, const intptr_t *python) {
    const get_item_fn get_item = (get_item_fn)python[0];
    const intptr_t header = python[1], array_type = python[2], none = python[3];
    int64_t used = count;
    for (int64_t i = 0; i < count; i++) {
        const char *item = get_item(list, i);
        if ((intptr_t)item == none && used < room) {
            out[i] = 0;
            out[used++] = -1;
            continue;
        }
        /* An object's header ends with its type. */
        if (((const intptr_t *)(item + header))[-1] != array_type) return -1;
        const array_fields *array = (const array_fields *)(item + header);
        if (used + 3 + 2 * array->rank > room) return -1;
        out[i] = (intptr_t)array->data;
        out[used++] = array->rank;
        out[used++] = (intptr_t)array->dtype;
        out[used++] = array->flags & ALIGNED_AND_WRITEABLE;
        for (int axis = 0; axis < array->rank; axis++) {
            out[used++] = array->shape[axis];
            out[used++] = array->strides[axis];
        }
    }
    return used;
}
