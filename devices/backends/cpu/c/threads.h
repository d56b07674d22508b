/* What the pool needs of the operating system: a clock, threads, and a place where they sleep. */
#include <stdint.h>

#define STACK_BYTES (2 << 20)

#ifdef _WIN32
/* A slim lock and a condition variable are one pointer each, and start as zero. */
static void *lock, *wake;
static int64_t ticks_a_second;

#define KERNEL32(X) \
    X(void, AcquireSRWLockExclusive, (void **)) \
    X(void, ReleaseSRWLockExclusive, (void **)) \
    X(int, SleepConditionVariableSRW, (void **, void **, uint32_t, uint32_t)) \
    X(void, WakeAllConditionVariable, (void **)) \
    X(void *, CreateThread, (void *, uint64_t, void *(*)(void *), void *, uint32_t, uint32_t *)) \
    X(int, CloseHandle, (void *)) \
    X(int, SwitchToThread, (void)) \
    X(int, QueryPerformanceCounter, (int64_t *)) \
    X(int, QueryPerformanceFrequency, (int64_t *))
#define DECLARE_FUNCTION(result, name, parameters) static result (*name) parameters;
KERNEL32(DECLARE_FUNCTION)

static void prepare_threads(void (*after_fork)(void)) {
#define FIND_FUNCTION(result, name, parameters) name = (result (*) parameters)find_function(kernel32, #name);
    KERNEL32(FIND_FUNCTION)
    QueryPerformanceFrequency(&ticks_a_second);
}

static int64_t nanoseconds(void) {
    int64_t ticks;
    QueryPerformanceCounter(&ticks);
    return ticks / ticks_a_second * 1000000000 + ticks % ticks_a_second * 1000000000 / ticks_a_second;
}

static int start_thread(void *(*body)(void *), void *argument) {
    enum { SIZE_IS_A_RESERVATION = 0x10000 };
    void *thread = CreateThread(0, STACK_BYTES, body, argument, SIZE_IS_A_RESERVATION, 0);
    return thread && CloseHandle(thread);
}

static void yield_core(void) { SwitchToThread(); }
static void take_lock(void) { AcquireSRWLockExclusive(&lock); }
static void release_lock(void) { ReleaseSRWLockExclusive(&lock); }
static void sleep_until_woken(void) { SleepConditionVariableSRW(&wake, &lock, UINT32_MAX, 0); }
static void wake_sleepers(void) { WakeAllConditionVariable(&wake); }
static void renew_lock(void) {}
/* Thread-local storage needs a C runtime. Only the borrowing of OpenMP threads uses it, which Windows never does. */
#define THREAD_LOCAL

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#define EXPORT
#define THREAD_LOCAL _Thread_local

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static void prepare_threads(void (*after_fork)(void)) { pthread_atfork(0, 0, after_fork); }

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static int start_thread(void *(*body)(void *), void *argument) {
    /* Signals belong to Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t thread;
    const int error = pthread_create(&thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    return !error;
}

static void yield_core(void) { sched_yield(); }
static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }
static void sleep_until_woken(void) { pthread_cond_wait(&wake, &lock); }
static void wake_sleepers(void) { pthread_cond_broadcast(&wake); }

static void renew_lock(void) {
    pthread_mutex_init(&lock, 0);
    pthread_cond_init(&wake, 0);
}
#endif
