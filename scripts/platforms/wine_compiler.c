/* A Windows program that passes its arguments on to a cross-compiler outside Wine, and waits for it.
 *
 * Build it with -DCOMMAND='"program", "flag"', under the name that the compiler would have on Windows.
 */
#include <windows.h>

int main(int count, char **arguments) {
    char *command[256] = {COMMAND};
    int length = 0;
    while (command[length]) length++;
    for (int i = 1; i < count && length < 255; i++) command[length++] = arguments[i];
    int (*spawn)(char **, int wait) = (void *)GetProcAddress(GetModuleHandleA("ntdll"), "__wine_unix_spawnvp");
    return spawn(command, 1);
}
