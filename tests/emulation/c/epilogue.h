/* Follows the CUDA source, and describes its kernel, EMULATED_KERNEL, to the launcher. */
namespace emulated {

/* Each parameter is read from a 64-bit word, and has a code in the manner of NumPy's: its kind, then its size. */
template <class T> struct Parameter {
    static constexpr char kind = T(0.5) != T(0) ? 'f' : T(-1) < T(0) ? 'i' : 'u';
    static T read(const unsigned long long *word) { T value; __builtin_memcpy(&value, word, sizeof value); return value; }
};

template <class T> struct Parameter<T *> {
    static constexpr char kind = 'p';
    static T *read(const unsigned long long *word) { return (T *)__cvta_global_to_generic(*word); }
};

template <class... T> void describe(void (*)(T...), char *codes) {
    ((*codes++ = Parameter<T>::kind, *codes++ = '0' + sizeof(T), *codes++ = ' '), ...);
}

/* Braces, because they evaluate their arguments from left to right. */
template <class... T> struct Call {
    Call(void (*kernel)(T...), T... arguments) { kernel(arguments...); }
};

template <class... T> void call(void (*kernel)(T...), const unsigned long long *words) {
    Call<T...>{kernel, Parameter<T>::read(words++)...};
}

}

extern "C" {
extern char __start_emulated_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_emulated_shared[] __attribute__((weak, visibility("hidden")));

char *emulated_shared_start() { return __start_emulated_shared; }
long emulated_shared_bytes() { return __stop_emulated_shared - __start_emulated_shared; }
void emulated_describe(char *codes) { emulated::describe(EMULATED_KERNEL, codes); }
void emulated_thread(const unsigned long long *words) { emulated::call(EMULATED_KERNEL, words); }
}
