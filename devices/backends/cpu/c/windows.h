/* On Windows every library is linked to nothing, and this file, which comes after fma.h, stands in for the C runtime.
 *
 * So clang needs no Visual Studio, zig builds no runtime, and gcc's output needs none of MinGW's DLLs, which Python
 * would not find. The few functions that the system must supply are looked up by name instead.
 */
#define EXPORT __declspec(dllexport)

#if defined(__x86_64__) && !defined(__clang__)
/* GCC cannot align Windows' stack beyond 16 bytes, yet moves wider vectors there with instructions that demand it.
 * These assembler macros swap in the unaligned forms, which are just as fast.
 */
#define UNALIGNED(aligned, unaligned) __asm__(".macro " aligned " all:vararg\n" unaligned " \\all\n.endm");
UNALIGNED("vmovaps", "vmovups") UNALIGNED("vmovapd", "vmovupd") UNALIGNED("vmovdqa", "vmovdqu")
UNALIGNED("vmovdqa32", "vmovdqu32") UNALIGNED("vmovdqa64", "vmovdqu64")
#endif

/* Windows grows a stack one page at a time, so compilers call this to touch each page of a large frame in order. */
#if defined(__x86_64__)
/* The frame's size is in rax. MinGW's name for it differs from Microsoft's, and no register may change. */
__asm__(".text\n.globl __chkstk, ___chkstk_ms\n__chkstk:\n___chkstk_ms:\n"
        "push %rcx\n push %rax\n mov %rsp, %rcx\n"
        "1: sub $4096, %rcx\n test %al, (%rcx)\n sub $4096, %rax\n ja 1b\n"
        "pop %rax\n pop %rcx\n ret");
#elif defined(__aarch64__)
/* A 16th of the frame's size is in x15, and only x16 and x17 may change. */
__asm__(".text\n.p2align 2\n.globl __chkstk\n__chkstk:\n"
        "lsl x16, x15, #4\n mov x17, sp\n"
        "1: sub x17, x17, #4096\n ldr xzr, [x17]\n subs x16, x16, #4096\n b.gt 1b\n"
        "ret");
#else
#error "the cpu back end needs a compiler for 64-bit Windows"
#endif

/* Compilers call these of their own accord. */
#define C_LIBRARY(X) \
    X(void *, memcpy, (void *to, const void *from, __SIZE_TYPE__ size), (to, from, size)) \
    X(void *, memmove, (void *to, const void *from, __SIZE_TYPE__ size), (to, from, size)) \
    X(void *, memset, (void *to, int byte, __SIZE_TYPE__ size), (to, byte, size))
/* The C name differs from the linker's, so that the compiler goes on treating the real name as a builtin. */
#define SUPPLY(result, name, parameters, call) \
    __attribute__((used)) result supplied_##name parameters __asm__(#name); \
    result supplied_##name parameters { return call; }
#define FORWARD(result, name, parameters, arguments) \
    static result (*found_##name) parameters; SUPPLY(result, name, parameters, found_##name arguments)
C_LIBRARY(FORWARD)
#if defined(__x86_64__) && !defined(__FMA__)
SUPPLY(float, fmaf, (float a, float b, float c), software_fmaf(a, b, c))
SUPPLY(double, fma, (double a, double b, double c), software_fma(a, b, c))
#endif

static void *(*find_function)(void *library, const char *name), *kernel32;

/* compiler.py calls this once it has loaded the library. */
EXPORT void tercet_link(void *(*get_proc_address)(void *, const char *), void *system, void *c_library) {
    find_function = get_proc_address;
    kernel32 = system;
#define FIND(result, name, parameters, arguments) found_##name = (result (*) parameters)find_function(c_library, #name);
    C_LIBRARY(FIND)
}

/* What linkers expect of a C runtime: an entry point, under either name, and a mark that floats are in use. */
int DllMainCRTStartup(void) { return 1; }
int _DllMainCRTStartup(void) { return 1; }
int _fltused;
