/* Finds chunks in shards, and takes those of files from Linux's page cache.
 *
 * No read waits for a disk. What is not cached is left to Python, which asks for it all at once.
 */
#define _GNU_SOURCE
#include "kernel.h"

#ifdef __linux__
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { NO_WAIT = 8 }; /* RWF_NOWAIT. Older C libraries have neither it nor `preadv2`. */

bool file_read(const File *file, uint8_t *out, int64_t offset, int64_t size) {
    struct iovec to = {out, (size_t)size};
    return syscall(SYS_preadv2, (long)file->descriptor, &to, 1L, offset, 0L, (long)NO_WAIT) == size;
}

/* Opens this shard's file in place of the last, or none for NULL. False if its stamp differs. */
bool file_switch(File *file, const Shard *shard) {
    if (file->shard == shard) return file->descriptor >= 0;
    if (file->descriptor >= 0) close(file->descriptor);
    *file = (File){shard, shard ? open(shard->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1};
    if (file->descriptor < 0) return false;
    uint8_t stamp[STAMP_BYTES];
    if (file_read(file, stamp, shard->size, STAMP_BYTES) &&
        !memcmp(stamp, shard->bytes, STAMP_BYTES)) {
        return true;
    }
    close(file->descriptor);
    file->descriptor = -1;
    return false;
}
#else
bool file_read(const File *file, uint8_t *out, int64_t offset, int64_t size) {
    (void)file, (void)out, (void)offset, (void)size;
    return false;
}

bool file_switch(File *file, const Shard *shard) {
    (void)file, (void)shard;
    return false;
}
#endif

/* Finds the shard with this number in a sorted array, or returns NULL. */
const Shard *shard_find(const Shard *shards, int64_t count, int64_t number) {
    if (!count) return NULL;
    const int64_t guess = number - shards->number; /* Mostly there is no gap. */
    if (guess >= 0 && guess < count && shards[guess].number == number) return shards + guess;
    while (count > 1) {
        const int64_t half = count / 2;
        shards += shards[half].number <= number ? half : 0;
        count -= half;
    }
    return shards->number == number ? shards : NULL;
}

/* Where a chunk lies in its shard. False if the index has none, or one outside the shard. */
bool shard_span(const Shard *shard, int64_t entry, int64_t *offset, int64_t *size) {
    const uint64_t start = load64(shard->index + 16 * entry);
    const uint64_t length = load64(shard->index + 16 * entry + 8), room = (uint64_t)shard->size;
    if (start > room || length > room - start) return false;
    *offset = (int64_t)start;
    *size = (int64_t)length;
    return true;
}

/* Copies chunks of any codec out of files, one after the other.
 *
 * chunks: a shard's number and an entry of its index, for each.
 * sizes: gets each chunk's size, or 0 for one that cannot be read from the page cache.
 * out: `room` bytes. With NULL nothing is read, and the sizes say how much room to give.
 */
EXPORT void fetch(const Shard *files, int64_t file_count, const int64_t (*chunks)[2], int64_t count,
                  int64_t *sizes, uint8_t *out, int64_t room) {
    File file = {NULL, -1};
    for (int64_t i = 0, used = 0; i < count; used += sizes[i++]) {
        const Shard *shard = shard_find(files, file_count, chunks[i][0]);
        int64_t offset = 0, size = 0;
        bool found = shard && shard_span(shard, chunks[i][1], &offset, &size);
        if (found && out) {
            found = size <= room - used && file_switch(&file, shard) &&
                    file_read(&file, out + used, offset, size);
        }
        sizes[i] = found ? size : 0;
    }
    file_switch(&file, NULL);
}
