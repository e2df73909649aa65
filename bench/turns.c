// Preloaded into a server, this keeps the CPU time of its event loop's longest turn, in
// nanoseconds, in the file that LONGEST_TURN_FILE names. A turn runs from one poll to the next.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <time.h>

static volatile int64_t *longest_ns;
static int64_t woke_ns;

static int64_t thread_cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

__attribute__((constructor)) static void map_file(void) {
    int file = open(getenv("LONGEST_TURN_FILE"), O_RDWR | O_CLOEXEC);
    longest_ns = mmap(NULL, sizeof *longest_ns, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (longest_ns == MAP_FAILED) abort();
}

int epoll_wait(int poll, struct epoll_event *events, int most, int timeout_ms) {
    int64_t turn_ns = thread_cpu_ns() - woke_ns;
    if (turn_ns > *longest_ns) *longest_ns = turn_ns;
    int ready = epoll_pwait(poll, events, most, timeout_ms, NULL);
    woke_ns = thread_cpu_ns();
    return ready;
}
