/* Preloaded into a server, this lets a test step its wall clock, cut it off from other servers and
 * break the disk under the module's journal. The test's settings are in the file $TESTBED_CONTROL;
 * shim.rs writes it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

static volatile struct {
    int64_t clock_offset_ms;
    /* 1 or 2 in a partition, and otherwise 0. */
    int64_t side;
    int64_t side_in_force;
    int64_t disk;
    int64_t hung_calls;
} *control;

static __typeof__(clock_gettime) *real_clock_gettime;
static __typeof__(epoll_wait) *real_epoll_wait;

__attribute__((constructor)) static void map_control(void) {
    int file = open(getenv("TESTBED_CONTROL"), O_RDWR);
    void *mapped = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) abort();
    close(file);
    real_clock_gettime = REAL(clock_gettime);
    real_epoll_wait = REAL(epoll_wait);
    control = mapped;
}

/* The clock. The steady one is left alone, as in a real step. */

int clock_gettime(clockid_t clock, struct timespec *now) {
    /* The allocator reads the clock before any constructor runs. */
    if (!control) return syscall(SYS_clock_gettime, clock, now);
    int failed = real_clock_gettime(clock, now);
    if (failed || clock != CLOCK_REALTIME) return failed;
    int64_t ns = now->tv_sec * 1000000000 + now->tv_nsec + control->clock_offset_ms * 1000000;
    *now = (struct timespec){ns / 1000000000, ns % 1000000000};
    return 0;
}

int gettimeofday(struct timeval *now, void *zone) {
    struct timespec exact;
    int failed = clock_gettime(CLOCK_REALTIME, &exact);
    *now = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
    return failed;
}

time_t time(time_t *also) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (also) *also = now.tv_sec;
    return now.tv_sec;
}

/* Valkey binds a module straight to libc, which would leave the module on the true clock. */
void *dlopen(const char *path, int flags) {
    return REAL(dlopen)(path, flags & ~RTLD_DEEPBIND);
}

/* The network. Each side marks its packets with a time-to-live of its own, and a socket filter
 * drops those of the other side. A client's packets have neither mark. */

enum { MARK = 200, IP_HEADER_TTL = 8, TCP_LONGEST_BACK_OFF = 44 };

static int side, highest_socket;

/* On anything but an IP socket these calls fail or change nothing. */
static void take_side(int fd) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SKF_NET_OFF + IP_HEADER_TTL),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MARK + 3 - side, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    int ttl = side ? MARK + side : -1, back_off_ms = 1000, timeout_ms = 900000;
    if (setsockopt(fd, IPPROTO_IP, IP_TTL, &ttl, sizeof ttl)) return;
    if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter)) abort();
    /* This is TCP_RTO_MAX_MS. Before Linux 6.15 it fails, and a healed link may rest for as long
     * as it was cut. */
    setsockopt(fd, IPPROTO_TCP, TCP_LONGEST_BACK_OFF, &back_off_ms, sizeof back_off_ms);
    /* TCP would use up its retries within 15 s at that pace, not the usual 15 minutes. */
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout_ms, sizeof timeout_ms);
}

static int enrol(int fd) {
    if (fd > highest_socket) highest_socket = fd;
    if (fd >= 0 && side) take_side(fd);
    return fd;
}

int socket(int domain, int type, int protocol) {
    return enrol(syscall(SYS_socket, domain, type, protocol));
}

int accept4(int listener, __SOCKADDR_ARG address, socklen_t *length, int flags) {
    return enrol(syscall(SYS_accept4, listener, address.__sockaddr__, length, flags));
}

int epoll_wait(int poller, struct epoll_event *events, int most, int timeout_ms) {
    if (side != control->side) {
        side = control->side;
        for (int fd = 0; fd <= highest_socket; fd++) take_side(fd);
    }
    control->side_in_force = side;
    return real_epoll_wait(poller, events, most, timeout_ms);
}

/* The disk. Its faults touch only the journal's files, except that a hung disk holds up every sync. */

/* In the order of `Disk` in shim.rs. */
enum { HEALTHY, FOLDER_READ_ONLY, READ_ONLY, HUNG, SLOW, FULL };

static int disk(void) { return control ? control->disk : HEALTHY; }

static int is_journal(const char *path) { return strstr(path, ".marker") != NULL; }

static void wait_for_disk(void) {
    if (disk() != HUNG) return;
    __sync_fetch_and_add(&control->hung_calls, 1);
    while (disk() == HUNG) usleep(1000);
    __sync_fetch_and_sub(&control->hung_calls, 1);
}

/* Waits for a hung disk. If the change is refused, it sets errno and returns 1. */
static int refuses_change(const char *path, int changes_folder) {
    if (!is_journal(path)) return 0;
    wait_for_disk();
    if (disk() == READ_ONLY) {
        errno = EROFS;
        return 1;
    }
    if (disk() == FOLDER_READ_ONLY && changes_folder) {
        errno = EACCES;
        return 1;
    }
    return 0;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    int writes = (flags & O_ACCMODE) != O_RDONLY;
    if (writes && refuses_change(path, (flags & O_CREAT) && access(path, F_OK))) return -1;
    return openat64(AT_FDCWD, path, flags, mode);
}

int unlink(const char *path) { return refuses_change(path, 1) ? -1 : unlinkat(AT_FDCWD, path, 0); }

int rename(const char *from, const char *to) {
    return refuses_change(from, 1) ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

ssize_t write(int fd, const void *bytes, size_t length) {
    if (disk() != HEALTHY && disk() != SLOW) {
        char link[32], path[PATH_MAX] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (readlink(link, path, sizeof path - 1) > 0 && refuses_change(path, 0)) return -1;
        if (disk() == FULL && is_journal(path)) {
            errno = ENOSPC;
            return -1;
        }
    }
    return syscall(SYS_write, fd, bytes, length);
}

static int sync_by(long call, int fd) {
    wait_for_disk();
    if (disk() == SLOW) usleep(2000);
    return syscall(call, fd);
}

int fsync(int fd) { return sync_by(SYS_fsync, fd); }

int fdatasync(int fd) { return sync_by(SYS_fdatasync, fd); }
