/* Loads the module $REAL_MODULE with libc's malloc in place of the server's allocator.
 *
 * Valgrind sees a jemalloc that is a shared library, but not one that is compiled into the server,
 * as it is by default. This way it sees the module's own heap on every server. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef int (*GetApi)(const char *name, void **function);

static void *module;
static GetApi servers_get_api;

/* The test knows the module's blocks by this name in their stacks. */
static void *module_alloc(size_t size) { return malloc(size); }

/* The test must find this one leak, or else it would miss the module's too. */
static void leak_on_purpose(void) { module_alloc(1); }

static int get_api(const char *name, void **function) {
    if (!strcmp(name, "RedisModule_Alloc")) {
        *function = module_alloc;
        leak_on_purpose();
    } else if (!strcmp(name, "RedisModule_Free")) {
        *function = free;
    } else {
        return servers_get_api(name, function);
    }
    return 0;
}

/* A context begins with the function by which a module looks up all others. */
int RedisModule_OnLoad(GetApi *context, void *argv, int argc) {
    module = dlopen(getenv("REAL_MODULE"), RTLD_NOW);
    if (!module) return 1;
    int (*on_load)(void *, void *, int) = dlsym(module, "RedisModule_OnLoad");
    servers_get_api = *context;
    *context = get_api;
    int failed = on_load(context, argv, argc);
    *context = servers_get_api;
    return failed;
}

int RedisModule_OnUnload(void *context) {
    int (*on_unload)(void *) = dlsym(module, "RedisModule_OnUnload");
    return on_unload(context);
}
