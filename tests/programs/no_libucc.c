/* When preloaded, makes every dlopen of libucc fail, even if Open MPI itself links to it. */
#include <dlfcn.h>
#include <string.h>

void *dlopen(const char *name, int flags) {
    void *(*real_dlopen)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    return real_dlopen(name && strstr(name, "libucc.so") ? "/absent/libucc.so.1" : name, flags);
}
