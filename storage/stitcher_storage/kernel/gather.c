/* Gathers single rows of several arrays. It decodes each chunk once, and no further than needed. */
#include <pthread.h>
#include <stdatomic.h>

#include "kernel.h"

/* As in array.py. Rows `start:stop` are in files, then in shards in memory, then in the tail. */
typedef struct {
    Layout layout;
    int64_t start, memory_start, tail_start, stop;
    const uint8_t *tail;
    const Shard *shards;
    int64_t shard_count;
    const Shard *files;
    int64_t file_count;
} Array;

/* `out = array[rows, lanes]`, with zeros where `wanted` is 0. That and `lanes` may be NULL. */
typedef struct {
    Array array;
    int64_t count;
    const int64_t *rows, *lanes;
    const uint8_t *wanted;
    uint8_t *out;
    uint8_t *left; /* Zeros. It gets the `Reason` of each row that is not read. */
} Read;

/* Why a row is skipped: its file is unknown, changed or not cached; damage; or no such row. */
typedef enum { NOT_AT_HAND = 1, DAMAGED = 2, OUTSIDE = 4 } Reason;

/* A row to read: its chunk, counted shard by shard, and its place in the `Read`. */
typedef struct {
    int64_t chunk, place;
} Job;

/* An index entry is prefetched so many jobs ahead, and its chunk half as many. */
enum { AHEAD = 12, LINE = 64, MOST_LINES = 24 };
enum { MOST_THREADS = 64 };

static int64_t shard_chunks(const Layout *layout) {
    return layout->shard_rows / layout->chunk_rows * (layout->shard_lanes / layout->chunk_lanes);
}

/* Assigns a number to one of `parts`. It is hashed first, since wanted chunks come in strides. */
static int64_t owner(int64_t number, int64_t parts) {
    return (int64_t)(((uint64_t)number * 0x9E3779B97F4A7C15u >> 32) * (uint64_t)parts >> 32);
}

/* Fills this part's rows that need no chunk, and lists the others as jobs. Returns how many. */
static int64_t list_jobs(const Read *read, int64_t part, int64_t parts, Job *jobs, int *reasons) {
    const Array array = read->array;
    const Layout layout = array.layout;
    const int64_t across = layout.shard_lanes / layout.chunk_lanes, size = layout.row_bytes;
    const int64_t down = layout.shard_rows / layout.chunk_rows;
    const int64_t columns = (layout.lanes + layout.shard_lanes - 1) / layout.shard_lanes;
    int64_t count = 0;
    for (int64_t i = 0; i < read->count; i++) {
        const int64_t row = read->rows[i], lane = read->lanes ? read->lanes[i] : 0;
        const bool wanted = !read->wanted || read->wanted[i];
        const bool held =
            row >= array.start && row < array.stop && lane >= 0 && lane < layout.lanes;
        if (wanted && held && row < array.tail_start) {
            const int64_t band = row / layout.chunk_rows, column = lane / layout.chunk_lanes;
            if (owner(band * layout.lanes + column, parts) != part) continue;
            const int64_t shard = band / down * columns + column / across;
            jobs[count++] = (Job){(shard * down + band % down) * across + column % across, i};
        } else if (owner(i, parts) != part) {
            continue;
        } else if (!wanted) {
            memset(read->out + i * size, 0, (size_t)size);
        } else if (held) {
            const int64_t cell = (row - array.tail_start) * layout.lanes + lane;
            memcpy(read->out + i * size, array.tail + cell * size, (size_t)size);
        } else {
            *reasons |= read->left[i] = OUTSIDE;
        }
    }
    return count;
}

/* Sorts jobs by their chunks, a byte at a time. The result is `jobs` or `spare`. */
static Job *sort(Job *jobs, Job *spare, int64_t count) {
    int64_t varying = 0;
    for (int64_t i = 0; i < count; i++) varying |= jobs[i].chunk ^ jobs[0].chunk;
    for (int shift = 0; shift < 64 && varying >> shift; shift += 8) {
        int64_t starts[257] = {0};
        for (int64_t i = 0; i < count; i++) starts[(jobs[i].chunk >> shift & 255) + 1]++;
        for (int digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (int64_t i = 0; i < count; i++) spare[starts[jobs[i].chunk >> shift & 255]++] = jobs[i];
        Job *const sorted = spare;
        spare = jobs;
        jobs = sorted;
    }
    return jobs;
}

static void prefetch(const Read *read, int64_t chunks, const Job *job, bool only_entry) {
    const Array *array = &read->array;
    const Layout *layout = &array->layout;
    const int64_t chunk = job->chunk;
    const Shard *shard = shard_find(array->shards, array->shard_count, chunk / chunks);
    if (!shard) shard = shard_find(array->files, array->file_count, chunk / chunks);
    int64_t offset, size;
    if (shard && only_entry) {
        __builtin_prefetch(shard->index + 16 * (chunk % chunks));
    } else if (shard && !shard->path && shard_span(shard, chunk % chunks, &offset, &size)) {
        const int64_t end = offset + size;
        /* Of an uncompressed chunk, prefetch only the header and the row: 1.8 times as fast. */
        if (!layout->planes && size == layout->chunk_rows * layout->row_bytes + FRAME_BYTES) {
            __builtin_prefetch(shard->bytes + offset);
            offset += read->rows[job->place] % layout->chunk_rows * layout->row_bytes;
            size = layout->row_bytes + FRAME_BYTES + LINE;
        }
        const int64_t stop = min(end, offset + min(size, MOST_LINES * LINE));
        for (; offset < stop; offset += LINE) __builtin_prefetch(shard->bytes + offset);
    }
}

/* Begins to decode a chunk. One from a file is first copied to the end of `scratch` and checked. */
static int open_chunk(const Layout *layout, const Shard *shard, int64_t entry, File *file,
                      uint8_t *scratch, Decoder *decoder) {
    int64_t offset, size;
    if (!shard_span(shard, entry, &offset, &size)) return DAMAGED;
    if (size > chunk_bytes(layout) + FRAME_BYTES) return DAMAGED;
    uint8_t *const copy = scratch + chunk_bytes(layout) + SLACK;
    if (shard->path) {
        if (!file_switch(file, shard) || !file_read(file, copy, offset, size)) return NOT_AT_HAND;
        if (!frame_is_intact(copy, size)) return DAMAGED;
    }
    const uint8_t *frame = shard->path ? copy : shard->bytes + offset;
    return frame_open(layout, frame, size, scratch, decoder) ? 0 : DAMAGED;
}

/* Copies one row out of the chunk that is being decoded. */
static int take_row(const Layout *layout, Decoder *decoder, int64_t row, int64_t lane,
                    uint8_t *restrict out) {
    const int64_t size = layout->row_bytes, rows = layout->chunk_rows;
    if (layout->planes) {
        const int64_t first = lane * size * rows + row;
        if (!lz4_decode_to(decoder, first + (size - 1) * rows + 1)) return DAMAGED;
        for (int64_t byte = 0; byte < size; byte++) out[byte] = decoder->out[first + byte * rows];
    } else {
        const int64_t first = (row * layout->chunk_lanes + lane) * size;
        if (!lz4_decode_to(decoder, first + size)) return DAMAGED;
        memcpy(out, decoder->out + first, (size_t)size);
    }
    return 0;
}

static void do_jobs(const Read *read, const Job *jobs, int64_t count, uint8_t *scratch,
                    int *reasons) {
    const Array *array = &read->array;
    const Layout layout = array->layout;
    const int64_t chunks = shard_chunks(&layout);
    const Shard *shard = NULL;
    File file = {NULL, -1};
    Decoder decoder;
    int failure = 0; /* The current chunk's `Reason`, or 0. */
    for (int64_t i = 0; i < count; i++) {
        const int64_t chunk = jobs[i].chunk, place = jobs[i].place;
        const int64_t row = read->rows[place], lane = read->lanes ? read->lanes[place] : 0;
        for (int64_t step = AHEAD / 2; step <= AHEAD && i + step < count; step *= 2) {
            const Job *later = jobs + i + step;
            if (later->chunk != later[-1].chunk) prefetch(read, chunks, later, step == AHEAD);
        }
        if (!i || chunk != jobs[i - 1].chunk) {
            shard = row < array->memory_start
                        ? shard_find(array->files, array->file_count, chunk / chunks)
                        : shard_find(array->shards, array->shard_count, chunk / chunks);
            failure = shard ? open_chunk(&layout, shard, chunk % chunks, &file, scratch, &decoder)
                            : NOT_AT_HAND;
        }
        int reason = failure;
        if (!reason && (row < shard->start || row >= shard->stop)) reason = NOT_AT_HAND;
        if (!reason) {
            uint8_t *out = read->out + place * layout.row_bytes;
            reason = failure = take_row(&layout, &decoder, row % layout.chunk_rows,
                                        lane % layout.chunk_lanes, out);
        }
        if (reason) *reasons |= read->left[place] = (uint8_t)reason;
    }
    file_switch(&file, NULL);
}

/* All that the threads of one call share. Each read is cut into a part for each thread. */
typedef struct {
    const Read *reads;
    int64_t read_count, threads;
    uint8_t *scratch;
    int64_t room; /* The bytes of `scratch` for each thread. */
    atomic_llong started, taken;
    atomic_int reasons;
} Work;

/* Takes parts until none is left, so a thread that starts late holds nobody up. */
static void *do_parts(void *shared) {
    Work *work = shared;
    Job *jobs = (void *)(work->scratch + work->started++ * work->room);
    int reasons = 0;
    for (int64_t part; (part = work->taken++) < work->read_count * work->threads;) {
        const Read *read = work->reads + part / work->threads;
        const int64_t count = list_jobs(read, part % work->threads, work->threads, jobs, &reasons);
        do_jobs(read, sort(jobs, jobs + count, count), count, (uint8_t *)(jobs + 2 * count),
                &reasons);
    }
    work->reasons |= reasons;
    return NULL;
}

/* The bytes that each thread needs. */
EXPORT int64_t gather_scratch(int64_t most_rows, int64_t most_chunk_bytes) {
    const int64_t chunk_and_frame = 2 * most_chunk_bytes + SLACK + FRAME_BYTES;
    return 2 * most_rows * (int64_t)sizeof(Job) + (chunk_and_frame / LINE + 1) * LINE;
}

/* Does the reads on `threads` threads. Returns the OR of the `Reason`s of skipped rows, or 0. */
EXPORT int gather(const Read *reads, int64_t read_count, int64_t threads, uint8_t *scratch,
                  int64_t room) {
    Work work = {reads, read_count, min(threads, MOST_THREADS), scratch, room, 0, 0, 0};
    pthread_t helpers[MOST_THREADS];
    int count = 0;
    for (; count + 1 < work.threads; count++) {
        if (pthread_create(helpers + count, NULL, do_parts, &work)) break;
    }
    do_parts(&work);
    while (count) pthread_join(helpers[--count], NULL);
    return work.reasons;
}
