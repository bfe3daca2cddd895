/* Records what a program does to the files under $POWER_ROOT, in the file $POWER_LOG.
 *
 * It is loaded by LD_PRELOAD, so child processes load it too. All of them make each change and its
 * record under one lock, which puts the records in the true order. A record is a line of a word and
 * four numbers, the last of which counts the bytes that follow it. recording.py reads them.
 *
 * A sync that is missed here can only fail a test. A change that is missed is found by checksums,
 * and by comparing the real folder with a replay.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
/* On a 64-bit system these are the same function. */
#define ALSO_64(name) __asm__(".globl " #name "64\n.set " #name "64, " #name);

/* A sync lasts at least this long, so that whatever does not wait for it has time to overtake it. */
enum { SYNC_MICROSECONDS = 500, MAX_MAPPINGS = 64, PIECE_BYTES = 16384 };

/* The log */

static __thread int log_file;

static void lock(void) {
    log_file = REAL(open)(getenv("POWER_LOG"), O_RDWR | O_CLOEXEC);
    if (log_file < 0) abort();
    while (flock(log_file, LOCK_EX) < 0)
        if (errno != EINTR) abort();
}

static void unlock(int error) {
    flock(log_file, LOCK_UN); /* A child that was forked meanwhile has a copy. */
    close(log_file);
    errno = error;
}

static void put(const void *data, size_t count, off_t offset) {
    if (REAL(pwrite)(log_file, data, count, offset) != (ssize_t)count) abort();
}

/* The log begins with the length of its whole records, so a kill cannot leave half of one. */
static uint64_t record(const char *word, uint64_t a, uint64_t b, uint64_t c, const void *data,
                       size_t count) {
    char line[128];
    uint64_t start = sizeof start, end;
    if (pread(log_file, &start, sizeof start, 0) < 0) abort();
    size_t length = snprintf(line, sizeof line, "%s %lu %lu %lu %zu\n", word, a, b, c, count);
    put(line, length, start);
    put(data, count, start + length);
    end = start + length + count;
    put(&end, sizeof end, 0);
    return start;
}

/* Which files are ours */

static struct stat status_of(int file) {
    struct stat status;
    if (fstat(file, &status) < 0) abort();
    return status;
}

static int is_watched(int file) {
    const char *root = getenv("POWER_ROOT");
    char link[32], path[PATH_MAX] = "";
    if (!root) return 0;
    int error = errno;
    size_t length = strlen(root);
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    int found = readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, root, length);
    errno = error;
    return found && (path[length] == '/' || !path[length]);
}

/* A name in a folder. The folder's inode is 0 unless it is watched. */
struct entry {
    ino_t folder;
    char name[NAME_MAX + 1];
};

static struct entry entry_of(int at, const char *path) {
    struct entry entry = {0};
    char copy[PATH_MAX];
    if (!getenv("POWER_ROOT")) return entry;
    size_t length = strnlen(path, sizeof copy - 3);
    while (length > 1 && path[length - 1] == '/') length--;
    snprintf(copy, sizeof copy, "%s%.*s", *path == '/' ? "" : "./", (int)length, path);
    char *name = strrchr(copy, '/') + 1;
    snprintf(entry.name, sizeof entry.name, "%s", name);
    *name = 0;
    int folder = REAL(openat)(at, copy, O_PATH | O_CLOEXEC);
    if (folder >= 0) {
        if (is_watched(folder)) entry.folder = status_of(folder).st_ino;
        close(folder);
    }
    return entry;
}

static ino_t inode_at(int at, const char *path) {
    struct stat status;
    return fstatat(at, path, &status, AT_SYMLINK_NOFOLLOW) < 0 ? 0 : status.st_ino;
}

/* Closing a descriptor drops the process's fcntl locks, so another is opened only if need be. */
static ssize_t read_back(int file, void *data, size_t count, off_t offset) {
    ssize_t got = pread(file, data, count, offset);
    if (got < 0) {
        char link[32];
        snprintf(link, sizeof link, "/proc/self/fd/%d", file);
        int reader = REAL(open)(link, O_RDONLY | O_CLOEXEC);
        if ((got = pread(reader, data, count, offset)) < 0) abort();
        close(reader);
    }
    return got;
}

/* Writes through mappings make no call, so what those hold is recorded at each sync and unmapping. */

static struct mapping {
    char *start;
    size_t length;
    off_t offset;
    ino_t inode;
} mappings[MAX_MAPPINGS];

static void record_mappings(void) {
    for (struct mapping *each = mappings; each < mappings + MAX_MAPPINGS; each++) {
        if (!each->start) continue;
        size_t used = each->length;
        while (used && !each->start[used - 1]) used--;
        record("mapped", each->inode, each->offset, each->length, each->start, used);
    }
}

void *mmap(void *address, size_t length, int protection, int flags, int file, off_t offset) {
    char *start = REAL(mmap)(address, length, protection, flags, file, offset);
    if (start != MAP_FAILED && protection & PROT_WRITE && flags & MAP_SHARED && is_watched(file)) {
        lock();
        struct mapping *spare = mappings;
        while (spare->start)
            if (++spare == mappings + MAX_MAPPINGS) abort();
        struct stat status = status_of(file);
        size_t held = status.st_size - offset;
        *spare = (struct mapping){start, held < length ? held : length, offset, status.st_ino};
        unlock(0);
    }
    return start;
}
ALSO_64(mmap)

int munmap(void *start, size_t length) {
    for (struct mapping *each = mappings; each < mappings + MAX_MAPPINGS; each++)
        if (start && each->start == start) {
            lock();
            record_mappings();
            each->start = NULL;
            unlock(0);
        }
    return REAL(munmap)(start, length);
}

/* Syncs. One covers what was written before it began, and counts from when it ends. */

static void end_sync(uint64_t begun, int error) {
    usleep(SYNC_MICROSECONDS);
    lock();
    if (!error) record("synced", begun, 0, 0, "", 0);
    unlock(error);
}

static uint32_t adler32_of(int file) {
    unsigned char piece[PIECE_BYTES];
    uint64_t low = 1, high = 0;
    ssize_t got;
    for (off_t at = 0; (got = read_back(file, piece, sizeof piece, at)); at += got) {
        for (ssize_t i = 0; i < got; i++) high += low += piece[i];
        low %= 65521, high %= 65521;
    }
    return high << 16 | low;
}

static char fatal_call[16];
static int calls_to_live;

/* Has this process killed as it is about to make that call, fsync or fdatasync, the nth time. */
void power_die_at(const char *call, int nth) {
    snprintf(fatal_call, sizeof fatal_call, "%s", call);
    calls_to_live = nth;
}

static int sync_by(const char *call, int (*real)(int), int file) {
    if (!is_watched(file)) return real(file);
    lock();
    record_mappings();
    if (!strcmp(call, fatal_call) && !--calls_to_live) raise(SIGKILL);
    struct stat status = status_of(file);
    if (S_ISREG(status.st_mode)) record("checksum", status.st_ino, adler32_of(file), 0, "", 0);
    uint64_t begun = record(call, status.st_ino, 0, 0, "", 0);
    unlock(0);
    int result = real(file);
    end_sync(begun, result < 0 ? errno : 0);
    return result;
}

int fsync(int file) { return sync_by("fsync", REAL(fsync), file); }
int fdatasync(int file) { return sync_by("fdatasync", REAL(fdatasync), file); }

/* Writes. The bytes are read back from the file, so it does not matter where they came from. */

static ssize_t wrote(int file, off_t offset, ssize_t count) {
    if (count <= 0) return unlock(errno), count;
    struct stat status = status_of(file);
    int flags = fcntl(file, F_GETFL);
    if (flags & O_APPEND) offset = status.st_size - count;
    if (offset < 0) offset = lseek(file, 0, SEEK_CUR) - count;
    char *data = malloc(count);
    if (!data || read_back(file, data, count, offset) != count) abort();
    record("write", status.st_ino, offset, 0, data, count);
    free(data);
    /* Such a descriptor syncs the bytes of this write, and no others. */
    uint64_t begun = flags & O_DSYNC ? record("dsync", status.st_ino, offset, count, "", 0) : 0;
    unlock(0);
    if (begun) end_sync(begun, 0);
    return count;
}

#define WRITER(name, offset, parameters, arguments)           \
    ssize_t name parameters {                                 \
        if (!is_watched(file)) return REAL(name) arguments;   \
        lock();                                               \
        off_t start = offset;                                 \
        return wrote(file, start, REAL(name) arguments);      \
    }

WRITER(write, -1, (int file, const void *data, size_t n), (file, data, n))
WRITER(writev, -1, (int file, const struct iovec *parts, int n), (file, parts, n))
WRITER(pwrite, at, (int file, const void *data, size_t n, off_t at), (file, data, n, at))
WRITER(pwritev, at, (int file, const struct iovec *parts, int n, off_t at), (file, parts, n, at))
WRITER(pwritev64v2, at, (int file, const struct iovec *parts, int n, off_t at, int flags),
       (file, parts, n, at, flags))
WRITER(sendfile, -1, (int file, int source, off_t *from, size_t n), (file, source, from, n))
WRITER(copy_file_range, at ? *at : -1,
       (int source, off_t *from, int file, off_t *at, size_t n, unsigned flags),
       (source, from, file, at, n, flags))
ALSO_64(pwrite)
ALSO_64(pwritev)
ALSO_64(sendfile)

static void record_size(int file) {
    struct stat status = status_of(file);
    record("size", status.st_ino, status.st_size, 0, "", 0);
}

#define RESIZER(name, parameters, arguments)                  \
    int name parameters {                                     \
        if (!is_watched(file)) return REAL(name) arguments;   \
        lock();                                               \
        int result = REAL(name) arguments, error = errno;     \
        record_size(file);                                    \
        return unlock(error), result;                         \
    }                                                         \
    ALSO_64(name)

RESIZER(ftruncate, (int file, off_t size), (file, size))
RESIZER(fallocate, (int file, int mode, off_t at, off_t n), (file, mode, at, n))
RESIZER(posix_fallocate, (int file, off_t at, off_t n), (file, at, n))

/* Names */

static void record_entry(const char *word, struct entry entry, ino_t inode) {
    record(word, entry.folder, inode, 0, entry.name, strlen(entry.name));
}

static int open_at(int at, const char *path, int flags, va_list rest) {
    int is_nameless = (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = flags & O_CREAT || is_nameless ? va_arg(rest, mode_t) : 0;
    struct entry entry = {0};
    if (is_nameless) {
        int file = REAL(openat)(at, path, flags, mode);
        if (file >= 0 && is_watched(file)) {
            lock();
            record_entry("create", entry, status_of(file).st_ino);
            unlock(0);
        }
        return file;
    }
    if (flags & (O_CREAT | O_TRUNC)) entry = entry_of(at, path);
    if (!entry.folder) return REAL(openat)(at, path, flags, mode);
    lock();
    int is_new = !inode_at(at, path), file = REAL(openat)(at, path, flags, mode), error = errno;
    if (file >= 0 && is_new) record_entry("create", entry, status_of(file).st_ino);
    else if (file >= 0 && flags & O_TRUNC) record_size(file);
    return unlock(error), file;
}

int openat(int at, const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int file = open_at(at, path, flags, rest);
    va_end(rest);
    return file;
}
ALSO_64(openat)

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int file = open_at(AT_FDCWD, path, flags, rest);
    va_end(rest);
    return file;
}
ALSO_64(open)

#define NAMER(name, word, parameters, arguments)                       \
    int name parameters {                                              \
        struct entry entry = entry_of(at, path);                       \
        if (!entry.folder) return REAL(name) arguments;                \
        lock();                                                        \
        int result = REAL(name) arguments, error = errno;              \
        if (!result) record_entry(word, entry, inode_at(at, path));    \
        return unlock(error), result;                                  \
    }

NAMER(mkdirat, "mkdir", (int at, const char *path, mode_t mode), (at, path, mode))
NAMER(unlinkat, "unlink", (int at, const char *path, int flags), (at, path, flags))
NAMER(linkat, "link", (int old_at, const char *old, int at, const char *path, int flags),
      (old_at, old, at, path, flags))

int renameat(int old_at, const char *old_path, int at, const char *path) {
    struct entry old = entry_of(old_at, old_path), new = entry_of(at, path);
    if (!old.folder && !new.folder) return REAL(renameat)(old_at, old_path, at, path);
    lock();
    int result = REAL(renameat)(old_at, old_path, at, path), error = errno;
    char names[2 * sizeof old.name];
    size_t length = snprintf(names, sizeof names, "%s/%s", old.name, new.name);
    if (!result) record("rename", old.folder, new.folder, inode_at(at, path), names, length);
    return unlock(error), result;
}

int mkdir(const char *path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }
int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
int link(const char *old, const char *path) { return linkat(AT_FDCWD, old, AT_FDCWD, path, 0); }
int rename(const char *old, const char *path) { return renameat(AT_FDCWD, old, AT_FDCWD, path); }

/* What the program says, such as that a call has been acknowledged. */
void power_note(const char *text) {
    lock();
    record("note", 0, 0, 0, text, strlen(text));
    unlock(0);
}
