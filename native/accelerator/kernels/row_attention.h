// Attention for a few queries, as in generation: straight from the cache, in F32, over the visible cells alone.
#pragma once

#include "attention.h"

namespace lv {
namespace {
namespace row_attention {

constexpr int most_vectors = 8;

// A head's cells lie too far apart for the processor to fetch them ahead by itself.
template <int n_vectors>
LV_INLINE void prefetch_cell(const char * first, size_t stride, const int32_t * cells, int64_t i, int64_t count) {
    const char * cell = first + cells[least(i + 24, count - 1)] * stride;
    LV_UNROLL for (size_t at = 0; at < n_vectors * lanes * sizeof(Half); at += cache_line) __builtin_prefetch(cell + at);
}

struct Rows {
    int32_t * cells;
    float *biases, *scores, *query;

    Rows(const Attention & op, Carver & own)
        : cells(own.take<int32_t>(op.n_keys)), biases(own.take<float>(op.n_keys)),
          scores(own.take<float>(op.n_keys + lanes)), query(own.take<float>(op.key_size + lanes)) {}
};

// Lists the visible cells, with what the mask adds to each, and gives their number.
int64_t list_visible(const Attention & op, int64_t query, int64_t slice, const Rows & rows) {
    const Half * mask = op.mask ? op.mask_row(query, slice) : nullptr;
    const int32_t * cells = op.cells ? row_at<int32_t>(op.cells, slice, 0, 0) : nullptr;
    int64_t count = 0;
    for (int64_t first = 0; first < op.n_keys; first += lanes) {
        const Vec bias = mask ? load(mask + first, op.n_keys - first) * log2_e : Vec{};
        float biases[lanes];
        store(biases, bias);
        for (unsigned bits = differs(bias, all(-INFINITY)) & lane_bits(op.n_keys - first); bits; bits &= bits - 1) {
            const int lane = __builtin_ctz(bits);
            rows.cells[count] = cells ? cells[first + lane] : int32_t(first + lane);
            rows.biases[count] = biases[lane];
            count += rows.cells[count] >= 0;
        }
    }
    return count;
}

// Both take up to `most_vectors` of the head at a time, so that it stays in registers.
template <int n_vectors>
void add_scores(const float * query, const char * keys, size_t stride, int64_t n, const Rows & rows, int64_t count) {
    const int64_t tail = n - (n_vectors - 1) * lanes;
    Vec parts[n_vectors];
    LV_UNROLL for (int v = 0; v < n_vectors; v++) parts[v] = load(query + v * lanes);
    for (int64_t i = 0; i < count; i++) {
        prefetch_cell<n_vectors>(keys, stride, rows.cells, i, count);
        const auto * key = reinterpret_cast<const Half *>(keys + rows.cells[i] * stride);
        Vec sum = {};
        LV_UNROLL for (int v = 0; v < n_vectors; v++) {
            sum = multiply_add(parts[v], load(key + v * lanes, v + 1 < n_vectors ? lanes : tail), sum);
        }
        rows.scores[i] += sum_of(sum);
    }
}

template <int n_vectors>
void mix_values(const char * values, size_t stride, int64_t n, const Rows & rows, int64_t count, float scale, float * out) {
    const int64_t tail = n - (n_vectors - 1) * lanes;
    Vec sums[n_vectors] = {};
    for (int64_t i = 0; i < count; i++) {
        prefetch_cell<n_vectors>(values, stride, rows.cells, i, count);
        const auto * value = reinterpret_cast<const Half *>(values + rows.cells[i] * stride);
        LV_UNROLL for (int v = 0; v < n_vectors; v++) {
            sums[v] = multiply_add(all(rows.scores[i]), load(value + v * lanes, v + 1 < n_vectors ? lanes : tail), sums[v]);
        }
    }
    LV_UNROLL for (int v = 0; v < n_vectors; v++) store(out + v * lanes, sums[v] * scale, n - v * lanes);
}

// Turns scores into weights, and gives what makes them sum to 1.
float soften(float * scores, int64_t count) {
    store(scores + count, all(-INFINITY));
    const float largest = largest_score(scores, count);
    Vec sum = {};
    for (int64_t at = 0; at < count; at += lanes) {
        const Vec weights = two_to(load(scores + at) - largest);
        store(scores + at, weights);
        sum += weights;
    }
    return count ? 1 / sum_of(sum) : 0;
}

void attend_head(const Attention & op, int64_t query, int64_t head, int64_t slice, const Rows & rows, int64_t count) {
    std::memcpy(rows.scores, rows.biases, count * sizeof(float));
    const float * q = row_at<float>(op.q, query, head, slice);
    for (int64_t at = 0; at < op.key_size; at += lanes) store(rows.query + at, load(q + at, op.key_size - at) * op.scale);
    for (int64_t at = 0; at < op.key_size; at += most_vectors * lanes) {
        const char * keys = op.head_of(op.k, op.kv_head(head), slice) + at * sizeof(Half);
        with_constant<most_vectors>(divide_up(op.key_size - at, lanes), [&](auto n) {
            add_scores<n.value>(rows.query + at, keys, op.k->nb[1], op.key_size - at, rows, count);
        });
    }
    const float scale = soften(rows.scores, count);
    for (int64_t at = 0; at < op.value_size; at += most_vectors * lanes) {
        const char * values = op.head_of(op.v, op.kv_head(head), slice) + at * sizeof(Half);
        float * out = op.out_row(query, head, slice) + at;
        with_constant<most_vectors>(divide_up(op.value_size - at, lanes), [&](auto n) {
            mix_values<n.value>(values, op.v->nb[1], op.value_size - at, rows, count, scale, out);
        });
    }
}

// Neighbouring heads share keys and cache lines, so a query is divided only as far as the threads need.
int64_t heads_per_item(const Attention & op, int n_threads) {
    return divide_up(op.n_heads, divide_up(n_threads, op.n_slices * op.n_queries));
}

void attend(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    const int64_t step = heads_per_item(op, operation.n_threads), parts = divide_up(op.n_heads, step);
    const int64_t first = item % parts * step, query = item / parts % op.n_queries, slice = item / parts / op.n_queries;
    Carver own = {scratch.own};
    const Rows rows(op, own);
    const int64_t count = list_visible(op, query, slice, rows);
    for (int64_t head = first; head < least(first + step, op.n_heads); head++) attend_head(op, query, head, slice, rows, count);
}

Schedule schedule(const Attention & op, int n_threads) {
    Carver own;
    Rows(op, own);
    return {{{attend, op.n_slices * op.n_queries * divide_up(op.n_heads, heads_per_item(op, n_threads))}}, 0, own.size};
}

}  // namespace row_attention
}  // namespace
}  // namespace lv
