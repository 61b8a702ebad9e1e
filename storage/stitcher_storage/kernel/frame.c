/* Chunks as Zarr readers know them: a Blosc 1 frame with one LZ4 block, and then its CRC-32C. */
#include "kernel.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* The bytes of the header. Four of them begin it, and the rest are 32-bit sizes. */
enum { VERSION, LZ4_VERSION, FLAGS, TYPE_SIZE, DECODED = 4, BLOCK = 8, TOTAL = 12, FIRST = 16 };
enum { ENCODED = 20, HEADER = 24, CRC_BYTES = 4 };
enum { SHUFFLED = 0x01, UNSPLIT = 0x10, IS_LZ4 = 0x20 };

static uint32_t crc_table[256];

static uint32_t crc_by_table(uint32_t crc, const uint8_t *at, int64_t size) {
    while (size--) crc = crc_table[(crc ^ *at++) & 255] ^ crc >> 8;
    return crc;
}

static uint32_t (*crc_update)(uint32_t, const uint8_t *, int64_t) = crc_by_table;

#if defined(__x86_64__)
/* In assembly, since compilers disagree on the feature that their built-in needs. */
static uint32_t crc_by_words(uint32_t crc, const uint8_t *at, int64_t size) {
    uint64_t wide = crc;
    for (; size >= 8; at += 8, size -= 8) __asm__("crc32q %1, %0" : "+r"(wide) : "r"(load64(at)));
    return crc_by_table((uint32_t)wide, at, size);
}
#endif

__attribute__((constructor)) static void prepare_crc(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
        crc_table[byte] = crc;
    }
#if defined(__x86_64__)
    unsigned a, b, c, d;
    if (__get_cpuid(1, &a, &b, &c, &d) && c & bit_SSE4_2) crc_update = crc_by_words;
#endif
}

static uint32_t crc32c(const uint8_t *at, int64_t size) { return ~crc_update(~0u, at, size); }

static void store32(uint8_t *at, int64_t value) {
    const uint32_t word = (uint32_t)value;
    memcpy(at, &word, sizeof word);
}

/* With planes, Blosc's "type" is one step of all of a chunk's lanes. */
static int64_t type_size(const Layout *layout) {
    return layout->planes ? layout->chunk_lanes * layout->row_bytes : 1;
}

bool frame_is_intact(const uint8_t *frame, int64_t size) {
    size -= CRC_BYTES;
    return size >= HEADER && crc32c(frame, size) == load32(frame + size);
}

/* Begins to decode a frame into `out`. False unless its header is that of this layout's chunks. */
bool frame_open(const Layout *layout, const uint8_t *frame, int64_t size, uint8_t *out,
                Decoder *decoder) {
    const int64_t decoded = chunk_bytes(layout), encoded = size - FRAME_BYTES;
    const bool fits = encoded > 0 && frame[VERSION] == 2 && frame[LZ4_VERSION] == 1 &&
                      (frame[FLAGS] & ~UNSPLIT) == (IS_LZ4 | (layout->planes ? SHUFFLED : 0)) &&
                      frame[TYPE_SIZE] == type_size(layout) && load32(frame + DECODED) == decoded &&
                      load32(frame + BLOCK) == decoded && load32(frame + FIRST) == ENCODED &&
                      load32(frame + TOTAL) == HEADER + encoded &&
                      load32(frame + ENCODED) == encoded;
    if (!fits) return false;
    *decoder = (Decoder){frame + HEADER, frame + HEADER + encoded, out, decoded, 0, 0, 0};
    if (encoded == decoded) { /* It would not compress, and lies there as it is. */
        decoder->out = (uint8_t *)(uintptr_t)decoder->in;
        decoder->done = decoded;
    }
    return true;
}

/* Writes a chunk's frame, and returns its size: at most `FRAME_BYTES` more than the chunk's. */
static int64_t write_frame(const Layout *layout, const uint8_t *chunk, uint8_t *out,
                           History *history) {
    const int64_t decoded = chunk_bytes(layout);
    const int64_t stride = layout->planes ? layout->chunk_rows : decoded / layout->chunk_rows;
    int64_t encoded = lz4_encode(chunk, decoded, stride, out + HEADER, history);
    if (!encoded) memcpy(out + HEADER, chunk, (size_t)(encoded = decoded));
    out[VERSION] = 2;
    out[LZ4_VERSION] = 1;
    out[FLAGS] = IS_LZ4 | UNSPLIT | (layout->planes ? SHUFFLED : 0);
    out[TYPE_SIZE] = (uint8_t)type_size(layout);
    store32(out + DECODED, decoded);
    store32(out + BLOCK, decoded);
    store32(out + TOTAL, HEADER + encoded);
    store32(out + FIRST, ENCODED);
    store32(out + ENCODED, encoded);
    store32(out + HEADER + encoded, crc32c(out, HEADER + encoded));
    return encoded + FRAME_BYTES;
}

/* Copies the chunk that begins at this lane out of its steps. Lanes past the last are zeros. */
static void collect(const Layout *layout, const uint8_t *const *steps, int64_t lane,
                    uint8_t *restrict chunk) {
    const int64_t rows = layout->chunk_rows, width = layout->chunk_lanes * layout->row_bytes;
    const int64_t real = min(width, (layout->lanes - lane) * layout->row_bytes);
    const int64_t offset = lane * layout->row_bytes;
    if (real < width) memset(chunk, 0, (size_t)(rows * width));
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *from = steps[row] + offset;
        if (layout->planes) {
            for (int64_t byte = 0; byte < real; byte++) chunk[byte * rows + row] = from[byte];
        } else {
            memcpy(chunk + row * width, from, (size_t)real);
        }
    }
}

/* The digest of the source that this library was built from. */
EXPORT int source_digest(void) { return SOURCE_DIGEST; }

EXPORT int64_t encode_scratch(const Layout *layout) {
    return (int64_t)sizeof(History) + chunk_bytes(layout);
}

/* Compresses `down` by `wide` chunks, from the `left`-th on, into frames that follow each other.
 *
 * steps: where each step's row of lane 0 lies.
 * ends: gets where each frame ends in `out`, which has room for chunks that do not compress.
 */
EXPORT void encode(const Layout *layout, const uint8_t *const *steps, int64_t down, int64_t left,
                   int64_t wide, uint8_t *out, int64_t *ends, History *scratch) {
    uint8_t *chunk = (uint8_t *)(scratch + 1);
    int64_t end = 0;
    for (int64_t band = 0; band < down; band++, steps += layout->chunk_rows) {
        for (int64_t column = left; column < left + wide; column++) {
            collect(layout, steps, column * layout->chunk_lanes, chunk);
            *ends++ = end += write_frame(layout, chunk, out + end, scratch);
        }
    }
}

/* Checks consecutive frames, and decodes them into consecutive chunks. False at a damaged one.
 *
 * out: has `SLACK` more bytes than the chunks need. Planes stay planes.
 */
EXPORT bool decode(const Layout *layout, const uint8_t *frames, const int64_t *sizes, int64_t count,
                   uint8_t *out) {
    const int64_t size = chunk_bytes(layout);
    for (int64_t i = 0; i < count; frames += sizes[i++], out += size) {
        Decoder decoder;
        if (!frame_is_intact(frames, sizes[i])) return false;
        if (!frame_open(layout, frames, sizes[i], out, &decoder)) return false;
        if (!lz4_decode_to(&decoder, size)) return false;
        if (decoder.out != out) memcpy(out, decoder.out, (size_t)size);
    }
    return true;
}
