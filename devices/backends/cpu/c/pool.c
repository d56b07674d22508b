/* The CPU thread pool. It follows threads.h.
 *
 * The caller works too, and never waits for a worker that has not woken up. Each thread starts on its own share of
 * the groups, which keeps data in one core's cache from step to step, and then takes from the others' shares.
 * Workers spin briefly and then sleep, so they do not fight another library's threads for the cores.
 */
#include <stdatomic.h>

#define MAX_THREADS 256
#define SPIN_NANOSECONDS 100000
/* Work, in elements, that pays for one more thread. */
#define WORK_PER_THREAD 16384

typedef void (*kernel_fn)(const int64_t *table, int64_t group);
typedef struct { kernel_fn kernel; const int64_t *table; int64_t groups, work; } command;

/* Kernels need round-to-nearest with subnormals, whatever mode another library has left the thread in. */
#if defined(__x86_64__)
typedef unsigned fp_mode;
#define IEEE_MODE 0x1F80u
static fp_mode get_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_mode(fp_mode mode) { __builtin_ia32_ldmxcsr(mode); }
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
typedef uint64_t fp_mode;
#define IEEE_MODE 0
static fp_mode get_mode(void) { fp_mode mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
static void set_mode(fp_mode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
#else
typedef int fp_mode;
#define IEEE_MODE 0
static fp_mode get_mode(void) { return 0; }
static void set_mode(fp_mode mode) { (void)mode; }
static void relax(void) {}
#endif

static struct { _Alignas(128) _Atomic int64_t next; int64_t end; } shares[MAX_THREADS];
static command current;
static int team, started;
static _Atomic int limit = 1, busy, inside, sleepers;
/* Odd while a command is open to workers. */
static _Alignas(128) _Atomic uint64_t epoch;

static void work(int self) {
    for (int turn = 0; turn < team; turn++) {
        const int share = (self + turn) % team;
        const int64_t end = shares[share].end;
        for (;;) {
            /* Claim a 16th of what is left: few atomic operations, and still an even finish. */
            const int64_t left = end - atomic_load_explicit(&shares[share].next, memory_order_relaxed);
            if (left <= 0) break;
            const int64_t count = left > 1024 ? 64 : 1 + left / 16;
            int64_t group = atomic_fetch_add_explicit(&shares[share].next, count, memory_order_relaxed);
            for (const int64_t stop = group + count; group < stop && group < end; group++)
                current.kernel(current.table, group);
        }
    }
}

static uint64_t await_command(uint64_t seen, int spin) {
    uint64_t found;
    for (const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS; spin && nanoseconds() < deadline;) {
        for (int i = 0; i < 16; i++) {
            if ((found = epoch) != seen && found & 1) return found;
            relax();
        }
    }
    take_lock();
    sleepers++;
    /* Waking for a command that has already closed is still worth it: the next one finds this thread spinning. */
    while ((found = epoch) <= seen + (seen & 1)) sleep_until_woken();
    sleepers--;
    release_lock();
    return found;
}

static void *worker(void *argument) {
    const int self = (int)(intptr_t)argument;
    set_mode(IEEE_MODE);
    for (uint64_t seen = 0;;) {
        seen = await_command(seen, self < limit);
        inside++;
        if (seen & 1 && epoch == seen && self < team) work(self);
        inside--;
    }
    return 0;
}

/* PyTorch's OpenMP threads spin for milliseconds after each of its operations and would starve the workers above, so
 * work on its tensors borrows them instead. Nothing links to OpenMP: these point into the runtime that it has loaded.
 */
typedef void (*parallel_fn)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
static parallel_fn openmp_parallel;
static int (*openmp_thread)(void);
static THREAD_LOCAL int is_borrowing;
static int was_forked;

static void borrowed_worker(void *unused) {
    (void)unused;
    const fp_mode before = get_mode();
    const int self = openmp_thread();
    set_mode(IEEE_MODE);
    if (self < team) work(self);
    set_mode(before);
}

EXPORT void tercet_set_openmp(parallel_fn parallel, int (*thread)(void)) {
    openmp_thread = thread;
    openmp_parallel = parallel;
}

EXPORT void tercet_borrow(int wanted) { is_borrowing = wanted && openmp_parallel && !was_forked; }

static void run(const command *job) {
    int64_t threads = job->work / WORK_PER_THREAD;
    if (threads > job->groups) threads = job->groups;
    if (threads > limit) threads = limit;
    /* A second caller does its own work rather than wait for the pool. */
    if (threads < 2 || atomic_exchange(&busy, 1)) {
        for (int64_t group = 0; group < job->groups; group++) job->kernel(job->table, group);
        return;
    }
    current = *job;
    team = (int)threads;
    for (int i = 0; i < team; i++) {
        atomic_store_explicit(&shares[i].next, job->groups * i / team, memory_order_relaxed);
        shares[i].end = job->groups * (i + 1) / team;
    }
    if (is_borrowing) {
        /* The team keeps its usual size, since changing that makes OpenMP restart threads. */
        openmp_parallel(borrowed_worker, 0, 0, 0);
        busy = 0;
        return;
    }
    while (started < team - 1 && start_thread(worker, (void *)(intptr_t)(started + 1))) started++;
    epoch++;
    if (sleepers) {
        take_lock();
        release_lock();
        wake_sleepers();
    }
    work(0);
    epoch++;
    for (int spins = 0; inside; spins++) spins < 2000 ? relax() : yield_core();
    busy = 0;
}

EXPORT void tercet_run_all(const command *commands, int count) {
    const fp_mode before = get_mode();
    set_mode(IEEE_MODE);
    for (int i = 0; i < count; i++) run(&commands[i]);
    set_mode(before);
}

/* A kernel that fills in addresses for later ones: a count, and then triples of a target, a source and an offset. */
EXPORT void tercet_relocate(const int64_t *table, int64_t group) {
    for (const int64_t *each = table + 1, *end = each + 3 * table[0]; each < end; each += 3)
        *(int64_t *)(intptr_t)each[0] = *(const int64_t *)(intptr_t)each[1] + each[2];
}

/* Its major version, or 0 for another compiler. */
EXPORT int tercet_gcc_version(void) {
#if defined(__GNUC__) && !defined(__clang__)
    return __GNUC__;
#else
    return 0;
#endif
}

EXPORT void tercet_set_threads(int threads) { limit = threads; }

/* A forked child has none of the workers, and its copies of the locks may be held. */
static void forget_workers(void) {
    was_forked = 1;
    started = 0;
    busy = 0;
    inside = 0;
    sleepers = 0;
    epoch += epoch & 1;
    renew_lock();
}

EXPORT void tercet_prepare(void) { prepare_threads(forget_workers); }
