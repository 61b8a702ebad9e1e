/* The kernel: rows to LZ4 chunks, and single rows back out of them.
 *
 * It takes pointers and lengths, allocates nothing, keeps no state, and trusts no stored byte.
 * Every field of a struct that Python fills is 64 bits wide, so none has padding.
 */
#ifndef STITCHER_KERNEL_H
#define STITCHER_KERNEL_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

_Static_assert(sizeof(void *) == 8, "the kernel needs a 64-bit machine");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernel needs a little-endian one");

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum {
    FRAME_BYTES = 28, /* What a frame adds to its LZ4 block: Blosc's header, and the CRC-32C. */
    SLACK = 64,       /* The decoder copies in wide steps, and may write so far past a chunk. */
    STAMP_BYTES = 44,
};

/* As in layout.py. */
typedef struct {
    int64_t row_bytes, lanes, chunk_rows, chunk_lanes, shard_rows, shard_lanes, planes;
} Layout;

static inline int64_t chunk_bytes(const Layout *layout) {
    return layout->chunk_rows * layout->chunk_lanes * layout->row_bytes;
}

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline uint32_t load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static inline uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* lz4.c */

/* A block that is decoded only as far as it is needed. Bytes before `done` are valid. */
typedef struct {
    const uint8_t *in, *in_end;
    uint8_t *out; /* With room for `size + SLACK` bytes. */
    int64_t size, done;
    int64_t distance, pending; /* The match that it has stopped in. */
} Decoder;

enum { HASH_BITS = 14, WINDOW = 1 << 16 };

/* The encoder's hash chains: the positions at which each hash was seen. */
typedef struct {
    int32_t newest[1 << HASH_BITS];
    uint16_t older[WINDOW];
} History;

bool lz4_decode_to(Decoder *decoder, int64_t stop);
int64_t lz4_encode(const uint8_t *in, int64_t size, int64_t stride, uint8_t *out, History *history);

/* frame.c */

bool frame_is_intact(const uint8_t *frame, int64_t size);
bool frame_open(const Layout *layout, const uint8_t *frame, int64_t size, uint8_t *out,
                Decoder *decoder);

/* files.c */

/* A shard in memory, or a file that Python has checked. Only the rows `start:stop` are real. */
typedef struct {
    int64_t number, start, stop;
    const uint8_t *index; /* An offset and a length for each chunk. */
    int64_t size;         /* Of all its chunks together. */
    const uint8_t *bytes; /* Its chunks or, for a file, the stamp that must follow them. */
    const char *path;     /* NULL in memory. */
} Shard;

/* The one file that is open. `descriptor` is -1 if it is gone, or has changed. */
typedef struct {
    const Shard *shard;
    int descriptor;
} File;

const Shard *shard_find(const Shard *shards, int64_t count, int64_t number);
bool shard_span(const Shard *shard, int64_t entry, int64_t *offset, int64_t *size);
bool file_switch(File *file, const Shard *shard);
bool file_read(const File *file, uint8_t *out, int64_t offset, int64_t size);

#endif
