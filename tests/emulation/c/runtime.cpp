/* Runs a grid on the calling thread, one block at a time, with a fiber for each thread that waits at a barrier. */
#undef _FORTIFY_SOURCE /* Its longjmp refuses to change stacks. */
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "shared.h"

EmulatedState emulated_state;

namespace {

constexpr int MAX_THREADS = 1024, FINISHED = -1;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE};
/* Not a power of two, which would put every stack's top in the same cache lines. */
constexpr size_t STACK_BYTES = 64 * 1024 + 320;
constexpr const char *DIVERGED = "the threads of a block did not all reach the same barrier";

/* A context only starts a fiber. Switching uses _longjmp, which makes no system call. */
struct Fiber { jmp_buf place; bool is_started; } fibers[MAX_THREADS], *running;
alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
jmp_buf scheduler;
sigjmp_buf launcher;
int stopped_at;
const char *fault;
void (*kernel)(const unsigned long long *);
const unsigned long long *arguments;

void pause_fiber(int site) {
    stopped_at = site;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        kernel(arguments);
        pause_fiber(FINISHED);
    }
}

void start_fiber(int number) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[number];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    fibers[number].is_started = true;
    setcontext(&context);
}

/* Gives the barrier at which the thread stops next. */
__attribute__((noinline)) int resume(int number) {
    running = &fibers[number];
    if (!_setjmp(scheduler)) {
        if (!running->is_started) start_fiber(number);
        _longjmp(running->place, 1);
    }
    running = nullptr;
    return stopped_at;
}

Index unravel(unsigned long long number, Index size) {
    if (number < size.x) return {unsigned(number), 0, 0};
    return {unsigned(number % size.x), unsigned(number / size.x % size.y), unsigned(number / size.x / size.y)};
}

void run_block(bool backwards) {
    const Index size = emulated_state.block_size;
    const int threads = size.x * size.y * size.z;
    bool has_barriers = false;
    for (int site = 0; site != FINISHED;) {
        for (int turn = 0; turn < threads; turn++) {
            emulated_state.thread = unravel(backwards ? threads - 1 - turn : turn, size);
            if (turn == 0) has_barriers |= (site = resume(0)) != FINISHED;
            /* If the first thread met no barrier then none may, and the others need no fiber. */
            else if (!has_barriers) kernel(arguments);
            else if (resume(turn) != site) emulated_fault(DIVERGED);
        }
    }
}

void on_signal(int number) {
    emulated_fault(number == SIGFPE ? "an integer was divided by zero" : "an illegal memory access was encountered");
}

}

extern "C" {

void emulated_barrier(int site) {
    if (!running) emulated_fault(DIVERGED);
    pause_fiber(site);
}

void emulated_fault(const char *reason) {
    fault = reason;
    siglongjmp(launcher, 1);
}

/* The compiler's checks call these. */
void __ubsan_handle_type_mismatch_v1(void *, void *) { emulated_fault("misaligned address"); }
void __ubsan_handle_out_of_bounds(void *, void *) { emulated_fault("an index is outside a shared or local array"); }

/* NaN in every float type, and a large number in every integer type that is wider than a byte. */
void emulated_poison(unsigned char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at++) start[at] = at % 2 ? 0x7F : 0xFF;
}

/* Memory that ends where a guard page begins. */
char *emulated_map(size_t bytes) {
    const size_t page = getpagesize(), usable = (bytes + page - 1) / page * page;
    char *start = (char *)mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE)) return nullptr;
    return start + usable - bytes;
}

void emulated_unmap(char *memory, size_t bytes) {
    const size_t page = getpagesize(), usable = (bytes + page - 1) / page * page;
    munmap(memory + bytes - usable, usable + page);
}

/* Gives null, or the fault. Blocks run from the last to the first, and every other one runs its threads backwards. */
const char *emulated_launch(void (*thread)(const unsigned long long *), const unsigned long long *words,
                            const Index *sizes, unsigned char *shared, size_t shared_bytes, unsigned long long base,
                            int reversed) {
    kernel = thread, arguments = words, fault = nullptr;
    emulated_state.grid_size = sizes[0], emulated_state.block_size = sizes[1], emulated_state.base = base;
    struct sigaction handler = {}, previous[3];
    handler.sa_handler = on_signal;
    for (int n = 0; n < 3; n++) sigaction(SIGNALS[n], &handler, &previous[n]);
    if (!sigsetjmp(launcher, 1)) {
        for (unsigned long long block = 1ull * sizes[0].x * sizes[0].y * sizes[0].z; block--;) {
            emulated_state.block = unravel(block, sizes[0]);
            emulated_poison(shared, shared_bytes);
            run_block((block + reversed) % 2);
        }
    } else {
        running = nullptr;
        for (Fiber &fiber : fibers) fiber.is_started = false;
    }
    for (int n = 0; n < 3; n++) sigaction(SIGNALS[n], &previous[n], nullptr);
    return fault;
}

}
