// Attention for the few queries of a decode step. It reads the unmasked cells straight from the KV cache, in F32.
#pragma once

#include "attention.h"

namespace lv {
namespace {
namespace decode_attention {

constexpr int max_vectors = 8;

// A head's cells are too far apart for the hardware prefetcher.
template <int n_vectors>
LV_INLINE void prefetch_cell(const char * first, size_t stride, const int32_t * cells, int64_t i, int64_t count) {
    const char * cell = first + cells[min(i + 24, count - 1)] * stride;
    LV_UNROLL for (size_t at = 0; at < n_vectors * lanes * sizeof(f16); at += cache_line) __builtin_prefetch(cell + at);
}

struct Buffers {
    int32_t * cells;
    float *biases, *scores, *query;

    Buffers(const Attention & op, Arena & local)
        : cells(local.allocate<int32_t>(op.n_keys)), biases(local.allocate<float>(op.n_keys)),
          scores(local.allocate<float>(op.n_keys + lanes)), query(local.allocate<float>(op.key_size + lanes)) {}
};

// Lists the unmasked cells and their mask biases, and returns their number.
int64_t gather_unmasked(const Attention & op, int64_t query, int64_t seq, const Buffers & buffers) {
    const f16 * mask = op.mask ? op.mask_row(query, seq) : nullptr;
    const int32_t * cells = op.cells ? row_at<int32_t>(op.cells, seq, 0, 0) : nullptr;
    int64_t count = 0;
    for (int64_t first = 0; first < op.n_keys; first += lanes) {
        const Vec bias = mask ? load(mask + first, op.n_keys - first) * log2_e : Vec{};
        float biases[lanes];
        store(biases, bias);
        const unsigned unmasked = not_equal_bits(bias, broadcast(-INFINITY)) & tail_bits(op.n_keys - first);
        for (unsigned bits = unmasked; bits; bits &= bits - 1) {
            const int lane = __builtin_ctz(bits);
            buffers.cells[count] = cells ? cells[first + lane] : int32_t(first + lane);
            buffers.biases[count] = biases[lane];
            count += buffers.cells[count] >= 0;
        }
    }
    return count;
}

// This and accumulate_values take up to `max_vectors` of a head at a time, which stay in registers.
template <int n_vectors>
void add_scores(const float * query, const char * keys, size_t stride, int64_t n, const Buffers & buffers, int64_t count) {
    const int64_t tail = n - (n_vectors - 1) * lanes;
    Vec parts[n_vectors];
    LV_UNROLL for (int v = 0; v < n_vectors; v++) parts[v] = load(query + v * lanes);
    for (int64_t i = 0; i < count; i++) {
        prefetch_cell<n_vectors>(keys, stride, buffers.cells, i, count);
        const auto * key = reinterpret_cast<const f16 *>(keys + buffers.cells[i] * stride);
        Vec sum = {};
        LV_UNROLL for (int v = 0; v < n_vectors; v++) {
            sum = madd(parts[v], load(key + v * lanes, v + 1 < n_vectors ? lanes : tail), sum);
        }
        buffers.scores[i] += hsum(sum);
    }
}

template <int n_vectors>
void accumulate_values(const char * values, size_t stride, int64_t n, const Buffers & buffers, int64_t count,
                       float scale, float * out) {
    const int64_t tail = n - (n_vectors - 1) * lanes;
    Vec sums[n_vectors] = {};
    for (int64_t i = 0; i < count; i++) {
        prefetch_cell<n_vectors>(values, stride, buffers.cells, i, count);
        const auto * value = reinterpret_cast<const f16 *>(values + buffers.cells[i] * stride);
        LV_UNROLL for (int v = 0; v < n_vectors; v++) {
            sums[v] = madd(broadcast(buffers.scores[i]), load(value + v * lanes, v + 1 < n_vectors ? lanes : tail), sums[v]);
        }
    }
    LV_UNROLL for (int v = 0; v < n_vectors; v++) store(out + v * lanes, sums[v] * scale, n - v * lanes);
}

// Exponentiates the scores in place, and returns the reciprocal of their sum.
float softmax(float * scores, int64_t count) {
    store(scores + count, broadcast(-INFINITY));
    const float row_max = max_score(scores, count);
    Vec sum = {};
    for (int64_t at = 0; at < count; at += lanes) {
        const Vec probs = exp2(load(scores + at) - row_max);
        store(scores + at, probs);
        sum += probs;
    }
    return count ? 1 / hsum(sum) : 0;
}

void attend_head(const Attention & op, int64_t query, int64_t head, int64_t seq, const Buffers & buffers, int64_t count) {
    std::memcpy(buffers.scores, buffers.biases, count * sizeof(float));
    const float * q = row_at<float>(op.q, query, head, seq);
    for (int64_t at = 0; at < op.key_size; at += lanes) store(buffers.query + at, load(q + at, op.key_size - at) * op.scale);
    for (int64_t at = 0; at < op.key_size; at += max_vectors * lanes) {
        const char * keys = op.head_of(op.k, op.kv_head(head), seq) + at * sizeof(f16);
        with_constant<max_vectors>(ceil_div(op.key_size - at, lanes), [&](auto n) {
            add_scores<n.value>(buffers.query + at, keys, op.k->nb[1], op.key_size - at, buffers, count);
        });
    }
    const float scale = softmax(buffers.scores, count);
    for (int64_t at = 0; at < op.value_size; at += max_vectors * lanes) {
        const char * values = op.head_of(op.v, op.kv_head(head), seq) + at * sizeof(f16);
        float * out = op.out_row(query, head, seq) + at;
        with_constant<max_vectors>(ceil_div(op.value_size - at, lanes), [&](auto n) {
            accumulate_values<n.value>(values, op.v->nb[1], op.value_size - at, buffers, count, scale, out);
        });
    }
}

// Neighbouring heads share keys and cache lines, so a query's heads are split only to give every thread work.
int64_t heads_per_item(const Attention & op, int n_threads) {
    return ceil_div(op.n_heads, ceil_div(n_threads, op.n_seqs * op.n_queries));
}

void attend(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    const int64_t step = heads_per_item(op, operation.n_threads), parts = ceil_div(op.n_heads, step);
    const int64_t first = item % parts * step, query = item / parts % op.n_queries, seq = item / parts / op.n_queries;
    Arena local = {scratch.local};
    const Buffers buffers(op, local);
    const int64_t count = gather_unmasked(op, query, seq, buffers);
    for (int64_t head = first; head < min(first + step, op.n_heads); head++) {
        attend_head(op, query, head, seq, buffers, count);
    }
}

Schedule schedule(const Attention & op, int n_threads) {
    Arena local;
    Buffers(op, local);
    return {{{attend, op.n_seqs * op.n_queries * ceil_div(op.n_heads, heads_per_item(op, n_threads))}}, 0, local.size};
}

}  // namespace decode_attention
}  // namespace
}  // namespace lv
