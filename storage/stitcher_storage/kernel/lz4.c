/* LZ4's block format: a decoder that can stop at any byte, and an encoder that knows about rows.
 *
 * A block is a series of sequences. Each has a token, literal bytes, and a match: a distance back
 * and a length. The token's two halves begin the two lengths. The last sequence has no match.
 */
#include "kernel.h"

enum {
    MIN_MATCH = 4,
    LAST_LITERALS = 5, /* Other decoders need a block to end in so many literals, */
    LAST_MATCH = 12,   /* and its last match to begin at least so far from the end. */
};

/* Adds the further bytes of a length that its token could not hold. */
static inline bool read_length(const uint8_t **in, const uint8_t *end, int64_t *length) {
    for (uint8_t byte = 255; byte == 255; *length += byte) {
        if (*in == end) return false;
        byte = *(*in)++;
    }
    return true;
}

/* Repeats what lies `distance` bytes before `to`. It may write up to `SLACK` bytes too many. */
static inline void copy_match(uint8_t *to, int64_t distance, int64_t length) {
    const uint8_t *from = to - distance, *end = to + length;
    if (distance < 32) {
        if (distance == 1) {
            memset(to, *from, (size_t)length);
            return;
        }
        /* Each copy of a short pattern doubles it, until wide steps no longer overlap. */
        for (; to - from < 32 && to < end; to += to - from) memmove(to, from, 32);
    }
    for (; to < end; to += 64, from += 64) { /* A single call takes 40% longer on Atari. */
        memcpy(to, from, 32);
        memcpy(to + 32, from + 32, 32);
    }
}

/* Decodes at least the bytes before `stop`. False if the block is malformed that far. */
bool lz4_decode_to(Decoder *decoder, int64_t stop) {
    const uint8_t *in = decoder->in, *const end = decoder->in_end;
    uint8_t *const out = decoder->out;
    const int64_t size = decoder->size;
    int64_t done = decoder->done, distance = decoder->distance, pending = decoder->pending;
    while (done < stop) {
        if (!pending) {
            if (in == end) return false;
            const uint8_t token = *in++;
            int64_t literals = token >> 4;
            if (literals == 15 && !read_length(&in, end, &literals)) return false;
            if (literals > end - in || literals > size - done) return false;
            if (literals <= 16 && end - in >= 16) {
                memcpy(out + done, in, 16);
            } else {
                memcpy(out + done, in, (size_t)literals);
            }
            in += literals;
            done += literals;
            if (end - in < 2) {
                if (in != end || done != size) return false;
                break;
            }
            distance = in[0] | in[1] << 8;
            in += 2;
            pending = token & 15;
            if (pending == 15 && !read_length(&in, end, &pending)) return false;
            pending += MIN_MATCH;
            if (!distance || distance > done || pending >= size - done) return false;
            if (done >= stop) break;
        }
        const int64_t length = min(pending, stop - done);
        copy_match(out + done, distance, length);
        done += length;
        pending -= length;
    }
    decoder->in = in;
    decoder->done = done;
    decoder->distance = distance;
    decoder->pending = pending;
    return true;
}

/* The encoder's effort. On Craftax's packed rows, twice the tries save 1% of the bytes. */
enum {
    KEY_BYTES = 6, /* Places are remembered by a hash of so many bytes. */
    TRIES = 8,     /* So many places with the same hash are compared. */
    LAZY = 32,     /* A shorter match waits to see whether the next byte has a longer one. */
    EDGE = 8,      /* Of a long match, only so many places at each end are remembered. */
};

typedef struct {
    int64_t distance, length;
} Match;

typedef struct {
    const uint8_t *in;
    int64_t limit;  /* No match goes past this. */
    int64_t stride; /* The distance to the same place in the row before. */
    int64_t last;   /* The distance of the last match. */
    int64_t noted;  /* The positions before this are in `history`, or were passed over. */
    int shift;
    History *history;
} Search;

static inline int32_t *bucket(const Search *search, int64_t at) {
    const uint64_t bytes = load64(search->in + at) << (64 - 8 * KEY_BYTES);
    return &search->history->newest[bytes * 0x9E3779B97F4A7C15u >> search->shift];
}

static inline void note_up_to(Search *search, int64_t stop) {
    for (int64_t at = search->noted; at < stop; at++) {
        int32_t *newest = bucket(search, at);
        const int64_t distance = at - *newest;
        search->history->older[at & (WINDOW - 1)] = (uint16_t)(distance < WINDOW ? distance : 0);
        *newest = (int32_t)at;
    }
    if (stop > search->noted) search->noted = stop;
}

/* Takes the match at this distance if it is longer than the best. */
static inline void try_match(const Search *search, int64_t at, int64_t distance, Match *best) {
    const int64_t most = search->limit - at;
    if (distance > at || distance >= WINDOW || best->length >= most) return;
    const uint8_t *here = search->in + at, *there = here - distance;
    if (load32(here + best->length - 3) != load32(there + best->length - 3)) return;
    int64_t length = 0;
    uint64_t differs = 0;
    while (length + 8 <= most && !(differs = load64(here + length) ^ load64(there + length))) {
        length += 8;
    }
    if (differs) {
        length += __builtin_ctzll(differs) / 8;
    } else {
        while (length < most && here[length] == there[length]) length++;
    }
    if (length > best->length) *best = (Match){distance, length};
}

/* The longest match that a short search finds. Its distance is 0 if there is none. */
static inline Match find_match(Search *search, int64_t at) {
    Match best = {0, MIN_MATCH - 1};
    try_match(search, at, search->stride, &best);
    try_match(search, at, search->last, &best);
    note_up_to(search, at);
    int64_t key = at, seen = *bucket(search, key);
    for (int tries = TRIES; tries; tries--) {
        /* A longer match must have the byte at which the best one ends, so look that up. */
        const int64_t end = at + best.length + 1 - KEY_BYTES;
        if (end > key && end + 8 <= search->limit) seen = *bucket(search, key = end);
        if (key - seen >= WINDOW) break;
        try_match(search, at, key - seen, &best);
        const int64_t step = search->history->older[seen & (WINDOW - 1)];
        seen -= step ? step : WINDOW;
    }
    return best;
}

static inline uint8_t *write_length(uint8_t *out, int64_t length) {
    if (length < 15) return out;
    for (length -= 15; length >= 255; length -= 255) *out++ = 255;
    *out++ = (uint8_t)length;
    return out;
}

/* Writes a sequence, and returns its end. NULL if it might not fit before `end`. */
static inline uint8_t *write_sequence(uint8_t *out, const uint8_t *end, const uint8_t *literals,
                                      int64_t count, Match match) {
    if (count + (count + match.length) / 255 + 5 >= end - out) return NULL;
    const int64_t extra = match.distance ? match.length - MIN_MATCH : 0;
    *out++ = (uint8_t)(min(count, 15) << 4 | min(extra, 15));
    out = write_length(out, count);
    memcpy(out, literals, (size_t)count);
    out += count;
    if (!match.distance) return out;
    *out++ = (uint8_t)match.distance;
    *out++ = (uint8_t)(match.distance >> 8);
    return write_length(out, extra);
}

/* Compresses `size` bytes in rows of `stride` bytes. Returns the new size, or 0 if not smaller. */
int64_t lz4_encode(const uint8_t *in, int64_t size, int64_t stride, uint8_t *out,
                   History *history) {
    int bits = 8;
    while (bits < HASH_BITS && 2 << bits < size) bits++;
    for (int i = 0; i < 1 << bits; i++) history->newest[i] = -WINDOW;
    Search search = {in, size - LAST_LITERALS, stride, 1, 0, 64 - bits, history};
    uint8_t *next = out;
    int64_t written = 0, at = 1;
    while (at + LAST_MATCH <= size) {
        Match match = find_match(&search, at);
        if (!match.distance) { /* The longer nothing matches, the more bytes are skipped. */
            note_up_to(&search, at + 1);
            search.noted = at += 1 + (at - written) / 64;
            continue;
        }
        while (match.length < LAZY && at + LAST_MATCH < size) {
            const Match later = find_match(&search, at + 1);
            if (later.length <= match.length) break;
            match = later;
            at++;
        }
        while (at > written && at > match.distance && in[at - 1] == in[at - 1 - match.distance]) {
            match.length++;
            at--;
        }
        next = write_sequence(next, out + size, in + written, at - written, match);
        if (!next) return 0;
        search.last = match.distance;
        written = at += match.length;
        if (match.length > 2 * EDGE && at + LAST_MATCH <= size) {
            note_up_to(&search, at - match.length + EDGE);
            if (search.noted < at - EDGE) search.noted = at - EDGE;
        }
    }
    next = write_sequence(next, out + size, in + written, size - written, (Match){0, 0});
    return next ? next - out : 0;
}
