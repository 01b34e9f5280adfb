// Groups a decode step's queries by the keys that they see, so that a sequence's cache is read once for all its tokens.
// The layers that share a mask also share these groups.
#pragma once

#include "attention.h"

namespace lv {
namespace {

constexpr int64_t max_group_queries = 16, chunk_keys = 256;

struct QueryGroup {
    int64_t seq, first_query, n_queries;
    // The keys that the group sees, and their cells. Every query in the group sees the first `n_common`, with no bias.
    int32_t *keys, *cells;
    int64_t n_keys, n_common;

    int64_t n_chunks() const { return ceil_div(n_keys, chunk_keys); }
};

// The unit of work. Its size is fixed, so that a query's rounding does not depend on the threads or on later tokens.
struct KeyChunk {
    const QueryGroup * group;
    int64_t index;
};

struct QueryGroups {
    int64_t * n_chunks;
    KeyChunk * chunks;
    QueryGroup * groups;  // for each query of each sequence, the group that it is in
    int32_t *keys, *cells;

    QueryGroups(const Attention & op, Arena & arena) {
        const int64_t n_queries = op.n_seqs * op.n_queries;
        n_chunks = arena.allocate<int64_t>(1);
        chunks = arena.allocate<KeyChunk>(n_queries * ceil_div(op.n_keys, chunk_keys));
        groups = arena.allocate<QueryGroup>(n_queries);
        keys = arena.allocate<int32_t>(n_queries * op.n_keys);
        cells = arena.allocate<int32_t>(n_queries * op.n_keys);
    }

    // Returns a bit for each of the `lanes` keys from `first` on, which is set if the key's bias differs from `bias`.
    static LV_INLINE unsigned biases_other_than(float bias, const Attention & op, int64_t seq, int64_t query, int64_t first) {
        const Vec biases = op.mask ? load(op.mask_row(query, seq) + first, op.n_keys - first) : Vec{};
        return not_equal_bits(biases, broadcast(bias)) & tail_bits(op.n_keys - first);
    }

    // Whether this query sees the same keys as the one before, give or take two. A sequence's next token sees one more
    // key, and under a sliding window it also loses one.
    static bool follows_previous(const Attention & op, int64_t seq, int64_t query) {
        int n_different = 0;
        for (int64_t first = 0; first < op.n_keys && n_different <= 2; first += lanes) {
            n_different += __builtin_popcount(biases_other_than(-INFINITY, op, seq, query, first) ^
                                              biases_other_than(-INFINITY, op, seq, query - 1, first));
        }
        return n_different <= 2;
    }

    static void list_keys(const Attention & op, QueryGroup & group, bool common) {
        for (int64_t first = 0; first < op.n_keys; first += lanes) {
            unsigned seen = 0, biased = 0;
            for (int64_t query = group.first_query; query < group.first_query + group.n_queries; query++) {
                seen |= biases_other_than(-INFINITY, op, group.seq, query, first);
                biased |= biases_other_than(0, op, group.seq, query, first);
            }
            for (unsigned bits = seen & (common ? ~biased : biased); bits; bits &= bits - 1) {
                const int64_t key = first + __builtin_ctz(bits), cell = op.cell(group.seq, key);
                group.keys[group.n_keys] = int32_t(key), group.cells[group.n_keys] = int32_t(cell);
                group.n_keys += cell >= 0;
            }
        }
    }

    static void fill(const Operation & operation, Scratch scratch, int64_t) {
        const Attention op(operation.node);
        Arena arena = {scratch.mask};
        const QueryGroups all(op, arena);
        int64_t n_listed = *all.n_chunks = 0;
        for (int64_t at = 0; at < op.n_seqs * op.n_queries;) {
            QueryGroup & group = all.groups[at] = {at / op.n_queries, at % op.n_queries, 1, all.keys + n_listed, all.cells + n_listed, 0, 0};
            const int64_t limit = min(max_group_queries, op.n_queries - group.first_query);
            while (group.n_queries < limit && follows_previous(op, group.seq, group.first_query + group.n_queries)) group.n_queries++;
            list_keys(op, group, true);
            group.n_common = group.n_keys;
            list_keys(op, group, false);
            n_listed += group.n_keys;
            for (int64_t index = 0; index < group.n_chunks(); index++) all.chunks[(*all.n_chunks)++] = {&group, index};
            for (int64_t n = group.n_queries; n--;) all.groups[at++] = group;
        }
    }
};

}  // namespace
}  // namespace lv
