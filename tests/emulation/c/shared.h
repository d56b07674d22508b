/* What a compiled kernel and the runtime know of each other. */
struct Index { unsigned x, y, z; };

struct EmulatedState {
    Index thread, block, block_size, grid_size;
    /* A device pointer is a host pointer plus its GPU's base. Any other pointer faults once the base is taken off. */
    unsigned long long base;
};

extern "C" EmulatedState emulated_state;
extern "C" void emulated_barrier(int site);
extern "C" [[noreturn]] void emulated_fault(const char *reason);
