// Attention for the few queries of a decode step, in F32, straight from the KV cache. Each chunk of keys and values is
// read once for a group of queries and all the heads that share it. The chunks' results are then merged.
#pragma once

#include "f32_tile.h"
#include "query_groups.h"

namespace lv {
namespace {
namespace decode_attention {

// The result for one query and one head over one chunk of keys, before it is normalised.
struct Partial {
    float * sums;
    float &maximum, &total;

    static int64_t n_floats(const Attention & op) { return round_up(op.value_size + 2, cache_line / sizeof(float)); }

    static Partial at(const Attention & op, Scratch scratch, int64_t seq, int64_t query, int64_t head, int64_t chunk) {
        const int64_t index = ((chunk * op.n_seqs + seq) * op.n_queries + query) * op.n_heads + head;
        float * sums = reinterpret_cast<float *>(scratch.shared) + index * n_floats(op);
        return {sums, sums[op.value_size], sums[op.value_size + 1]};
    }
};

// A row is one query and one head.
struct Buffers {
    int64_t stride;  // of `queries` and `keys`
    float *queries, *keys, *panel, *scores;

    Buffers(const Attention & op, Arena & local) : stride(padded_size(op.key_size)) {
        const int64_t max_rows = min(max_group_queries, op.n_queries) * op.n_heads / op.n_kv_heads;
        queries = local.allocate<float>(max_rows * stride);
        keys = local.allocate<float>(lanes * stride);
        panel = local.allocate<float>(stride * panel_width);
        scores = local.allocate<float>(max_rows * chunk_keys);
    }
};

// One head's keys or values in a chunk. An element is an F16 value or a block of Q8_0.
template <typename Element>
struct CacheRows {
    const char * head;
    size_t stride;
    int64_t size;
    const int32_t * cells;
    int64_t count;

    // An index past the end gives the last row.
    LV_INLINE const Element * operator[](int64_t i) const { return reinterpret_cast<const Element *>(head + cells[min(i, count - 1)] * stride); }

    LV_INLINE void prefetch_row(int64_t i) const {
        const int64_t n_elements = sizeof(Element) == sizeof(f16) ? size : size / group_size;
        prefetch(reinterpret_cast<const char *>((*this)[i]), n_elements * sizeof(Element));
    }
};

// Transposes `panel_width` keys, so that a lane is a key. It also prefetches later keys and these keys' values, as a
// head's cells are too far apart for the hardware prefetcher.
template <typename Element>
void pack_keys(const CacheRows<Element> & keys, const CacheRows<Element> & values, int64_t first, const Buffers & buffers) {
    for (int v = 0; v < tile_vectors; v++, first += lanes) {
        for (int i = 0; i < lanes; i++) {
            keys.prefetch_row(first + i + 32);
            values.prefetch_row(first + i);
            widen_row(keys[first + i], keys.size, buffers.keys + i * buffers.stride);
        }
        for (int64_t at = 0; at < keys.size; at += 8) {
            Ints columns[8];
            load_transposed([&](int i) LV_LAMBDA { return buffers.keys + i * buffers.stride + at; }, columns);
            LV_UNROLL for (int i = 0; i < 8; i++) store(buffers.panel + (at + i) * panel_width + v * lanes, Vec(columns[i]));
        }
    }
}

// Turns scores into weights in place. A masked key's weight is exactly zero.
void exponentiate(float * scores, int64_t count, const Partial & out) {
    for (int64_t at = count; at % lanes; at++) scores[at] = -INFINITY;
    const float maximum = max_score(scores, count);
    Vec total = {};
    for (int64_t at = 0; at < count; at += lanes) {
        const Vec score = load(scores + at), weight = score == -INFINITY ? Vec{} : exp2(score - maximum);
        store(scores + at, weight);
        total += weight;
    }
    out.maximum = maximum, out.total = hsum(total);
}

template <int n_rows, int n_vectors, typename Element>
LV_NOINLINE void add_values(const float * weights, CacheRows<Element> values, int64_t n_common, int64_t column, float * const * out) {
    Vec sums[n_rows][n_vectors] = {};
    const int64_t n_last = values.size - column - (n_vectors - 1) * lanes;
    auto add = [&](int64_t i, bool may_be_masked, int64_t n_last) LV_LAMBDA {
        const auto * value = reinterpret_cast<const Element *>(values.head + values.cells[i] * values.stride);
        Vec parts[n_vectors];
        LV_UNROLL for (int v = 0; v < n_vectors; v++) parts[v] = load_cached(value, column + v * lanes, v + 1 < n_vectors ? lanes : n_last);
        LV_UNROLL for (int row = 0; row < n_rows; row++) {
            const float weight = weights[row * chunk_keys + i];
            if (may_be_masked && weight == 0) continue;  // a masked key's value may not be finite
            LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row][v] = madd(broadcast(weight), parts[v], sums[row][v]);
        }
    };
    int64_t i = 0;
    if (n_last >= lanes) for (; i < n_common; i++) add(i, false, lanes);
    for (; i < values.count; i++) add(i, true, n_last);
    LV_UNROLL for (int row = 0; row < n_rows; row++) {
        LV_UNROLL for (int v = 0; v < n_vectors; v++) store(out[row] + column + v * lanes, sums[row][v], values.size - column - v * lanes);
    }
}

// Splits the rows into register tiles of nearly equal size, and calls `body(first, n_rows)` for each tile.
template <typename Body>
LV_INLINE void for_each_tile(int64_t n_rows, Body body) {
    const int64_t step = ceil_div(n_rows, ceil_div(n_rows, tile_rows));
    for (int64_t row = 0; row < n_rows; row += step) with_constant<tile_rows>(min(step, n_rows - row), [&](auto n) { body(row, n); });
}

int64_t count_chunks(const Operation & operation, Scratch scratch) {
    const Attention op(operation.node);
    Arena mask = {scratch.mask};
    return *QueryGroups(op, mask).n_chunks * op.n_kv_heads;
}

template <typename Element>
void attend(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    Arena mask = {scratch.mask}, local = {scratch.local};
    const Buffers buffers(op, local);
    const KeyChunk chunk = QueryGroups(op, mask).chunks[item / op.n_kv_heads];
    const QueryGroup & group = *chunk.group;
    const int64_t kv_head = item % op.n_kv_heads, n_heads = op.n_heads / op.n_kv_heads, n_rows = group.n_queries * n_heads;
    const int64_t first = chunk.index * chunk_keys, count = min(chunk_keys, group.n_keys - first);
    const int64_t n_common = max(0, min(count, group.n_common - first));
    const CacheRows<Element> keys = {op.head_of(op.k, kv_head, group.seq), op.k->nb[1], op.key_size, group.cells + first, count};
    const CacheRows<Element> values = {op.head_of(op.v, kv_head, group.seq), op.v->nb[1], op.value_size, group.cells + first, count};
    auto query_of = [&](int64_t row) { return group.first_query + row / n_heads; };
    auto head_of = [&](int64_t row) { return kv_head * n_heads + row % n_heads; };

    for (int64_t i = 0; i < 32; i++) keys.prefetch_row(i);
    for (int64_t row = 0; row < n_rows; row++) {
        const float * query = row_at<float>(op.q, query_of(row), head_of(row), group.seq);
        float * scaled = buffers.queries + row * buffers.stride;
        for (int64_t at = 0; at < op.key_size; at += lanes) store(scaled + at, load(query + at, op.key_size - at) * op.scale);
    }
    for (int64_t key = 0; key < count; key += panel_width) {
        pack_keys(keys, values, key, buffers);
        for_each_tile(n_rows, [&](int64_t row, auto n) {
            const Matrix queries = {buffers.queries + row * buffers.stride, buffers.stride};
            multiply_f32<n.value>(queries, buffers.panel, op.key_size, {buffers.scores + row * chunk_keys + key, chunk_keys});
        });
    }
    for_each_tile(n_rows, [&](int64_t first_row, auto n) {
        constexpr int n_tile_rows = n.value;
        float * sums[n_tile_rows];
        for (int64_t row = first_row; row < first_row + n_tile_rows; row++) {
            float * scores = buffers.scores + row * chunk_keys;
            for (int64_t i = n_common; i < count; i++) {
                const float bias = load(op.mask_row(query_of(row), group.seq) + group.keys[first + i], 1)[0];
                scores[i] = bias == -INFINITY ? bias : scores[i] + bias * log2_e;
            }
            const Partial partial = Partial::at(op, scratch, group.seq, query_of(row), head_of(row), chunk.index);
            exponentiate(scores, count, partial);
            sums[row - first_row] = partial.sums;
        }
        for (int64_t column = 0; column < op.value_size; column += panel_width) {
            with_constant<tile_vectors>(ceil_div(op.value_size - column, lanes), [&](auto n_vectors) {
                add_values<n_tile_rows, n_vectors.value>(buffers.scores + first_row * chunk_keys, values, n_common, column, sums);
            });
        }
    });
}

void merge(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    Arena mask = {scratch.mask};
    const int64_t seq = item / op.n_queries, query = item % op.n_queries, n_chunks = QueryGroups(op, mask).groups[item].n_chunks();
    for (int64_t head = 0; head < op.n_heads; head++) {
        auto partial = [&](int64_t chunk) { return Partial::at(op, scratch, seq, query, head, chunk); };
        float * out = op.out_row(query, head, seq);
        Vec maximum = broadcast(lowest_score), total = {};
        for (int64_t chunk = 0; chunk < n_chunks; chunk++) maximum = max(maximum, broadcast(partial(chunk).maximum));
        std::memset(out, 0, op.value_size * sizeof(float));
        for (int64_t chunk = 0; chunk < n_chunks; chunk++) {
            const Partial part = partial(chunk);
            const Vec weight = exp2(part.maximum - maximum);
            total = madd(weight, broadcast(part.total), total);
            for (int64_t at = 0, n = op.value_size; at < n; at += lanes) {
                store(out + at, madd(weight, load(part.sums + at, n - at), load(out + at, n - at)), n - at);
            }
        }
        const float scale = total[0] == 0 ? 0 : 1 / total[0];
        for (int64_t at = 0, n = op.value_size; at < n; at += lanes) store(out + at, load(out + at, n - at) * scale, n - at);
    }
}

Schedule schedule(const Attention & op) {
    Arena local, mask;
    Buffers(op, local);
    QueryGroups(op, mask);
    const int64_t n_queries = op.n_seqs * op.n_queries, max_chunks = n_queries * ceil_div(op.n_keys, chunk_keys);
    const auto attend_to_chunk = op.is_quantized() ? attend<Q8_0::Block> : attend<f16>;
    return {{{QueryGroups::fill, 1}, {attend_to_chunk, max_chunks * op.n_kv_heads, count_chunks}, {merge, n_queries}},
            max_chunks * op.n_heads * Partial::n_floats(op) * sizeof(float), local.size, mask.size, op.mask};
}

}  // namespace decode_attention
}  // namespace
}  // namespace lv
