/* Loads the module $REAL_MODULE as an unusual server would, by $ODDITY: one that lacks the call of that
 * name, "7.0.5", or "unaligned", whose allocator gives addresses that are never a multiple of 16. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef int (*GetApi)(const char *name, void **function);

static GetApi servers_get_api;

static void *unaligned_alloc(size_t size) { return (char *)malloc(size + 8) + 8; }
static void unaligned_free(void *block) { free((char *)block - 8); }
static int old_version(void) { return 0x070005; }

static int is(const char *oddity) { return !strcmp(getenv("ODDITY"), oddity); }

static int get_api(const char *name, void **function) {
    if (is(name)) return 1;
    if (is("unaligned") && !strcmp(name, "RedisModule_Alloc")) {
        *function = unaligned_alloc;
    } else if (is("unaligned") && !strcmp(name, "RedisModule_Free")) {
        *function = unaligned_free;
    } else if (is("7.0.5") && !strcmp(name, "RedisModule_GetServerVersion")) {
        *function = old_version;
    } else {
        return servers_get_api(name, function);
    }
    return 0;
}

/* A context begins with the function by which a module looks up all others. */
int RedisModule_OnLoad(GetApi *context, void *argv, int argc) {
    int (*on_load)(void *, void *, int) = dlsym(dlopen(getenv("REAL_MODULE"), RTLD_NOW), "RedisModule_OnLoad");
    servers_get_api = *context;
    *context = get_api;
    int failed = on_load(context, argv, argc);
    *context = servers_get_api;
    return failed;
}
