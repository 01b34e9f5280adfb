// The gated delta net, in F32. For each token, a head's state S decays, learns the token's key and value, and is queried:
//
//   S = decay * S;   update = beta * (value - key S);   S += key^T update;   out = query S / sqrt(size)
//
// Tokens are taken a chunk at a time. A chunk's keys and queries are multiplied by the state before the chunk, the
// earlier updates of the chunk are added to those products, and the state is then written once.
#pragma once

#include "f32_tile.h"

namespace lv {
namespace {
namespace delta_net {

constexpr int chunk_tokens = tile_rows;
// A pass this short may be checking a draft of MAX_DRAFT_TOKENS. It goes token by token, and so rounds as a pass of one token does.
constexpr int64_t max_stepped_tokens = 16;

// One head of one sequence. The matrices have a row for each token.
struct Head {
    int64_t size, n_tokens;
    Matrix queries, keys, values, log_decays, betas, out;
    Matrix old_state, new_state;  // ggml stores the state transposed

    static Matrix tokens_of(const ggml_tensor * tensor, int64_t head, int64_t seq) {
        return {row_at<float>(tensor, head % tensor->ne[1], 0, seq), int64_t(tensor->nb[2] / sizeof(float))};
    }

    Head(const ggml_tensor * node, int64_t item) : size(node->src[2]->ne[0]), n_tokens(node->src[2]->ne[2]) {
        const int64_t n_heads = node->src[2]->ne[1], head = item % n_heads, seq = item / n_heads;
        queries = tokens_of(node->src[0], head, seq), keys = tokens_of(node->src[1], head, seq), values = tokens_of(node->src[2], head, seq);
        log_decays = tokens_of(node->src[3], head, seq), betas = tokens_of(node->src[4], head, seq);
        // The node holds every token's output, and then the new states.
        out = matrix_at(node, 0).from(seq * n_tokens, head * size);
        old_state = {row_at<float>(node->src[5], 0, head, seq), size};
        new_state = {row_at<float>(node, n_tokens * node->src[2]->ne[3], 0, 0) + item * size * size, size};
    }
};

LV_INLINE float dot(const float * a, const float * b, int64_t n) {
    Vec sum = {};
    for (int64_t at = 0; at < n; at += lanes) sum = madd(load(a + at), load(b + at), sum);
    return hsum(sum);
}

template <int n>
struct Chunk {
    const Head & head;
    const int64_t first;
    const Matrix keys, queries;
    // How much of the old state is left at each token, and how much of each update is left at the end.
    float state_left[n], update_left[n];
    // [t][s] is what token t's key or query gets from the update of token s.
    float key_weights[n][n], query_weights[n][n];

    Chunk(const Head & head, int64_t first) : head(head), first(first), keys(head.keys.from(first, 0)), queries(head.queries.from(first, 0)) {
        for (int t = 0; t < n; t++) {
            // A head's rows lie too far apart for the hardware prefetcher.
            const Matrix upcoming[] = {head.queries, head.keys, head.values, head.out};
            for (const Matrix & rows : upcoming) prefetch(rows[first + n + t], head.size);
            const float decay = __builtin_expf(*head.log_decays[first + t]);
            state_left[t] = t ? state_left[t - 1] * decay : decay;
            for (int s = 0; s <= t; s++) {
                update_left[s] = s < t ? update_left[s] * decay : 1;
                key_weights[t][s] = s < t ? update_left[s] * dot(keys[t], keys[s], head.size) : 0;
                query_weights[t][s] = update_left[s] * dot(queries[t], keys[s], head.size);
            }
        }
    }

    // Takes `panel_width` columns of the state through the chunk. No column depends on another.
    void advance(float * panel, int64_t column) const {
        const float scale = 1 / __builtin_sqrtf(head.size);
        Vec updates[n][tile_vectors], from_state[n][tile_vectors];
        multiply_f32<n>(keys, panel, head.size, {reinterpret_cast<float *>(updates), panel_width});
        multiply_f32<n>(queries, panel, head.size, {reinterpret_cast<float *>(from_state), panel_width});
        for (int t = 0; t < n; t++) {
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) {
                const int64_t at = column + v * lanes;
                Vec recalled = updates[t][v] * state_left[t], out = from_state[t][v] * state_left[t];
                for (int s = 0; s < t; s++) recalled = madd(updates[s][v], broadcast(key_weights[t][s]), recalled);
                updates[t][v] = (load(head.values[first + t] + at, head.size - at) - recalled) * *head.betas[first + t];
                for (int s = 0; s <= t; s++) out = madd(updates[s][v], broadcast(query_weights[t][s]), out);
                store(head.out[first + t] + at, out * scale, head.size - at);
            }
        }
        add_updates(updates, panel);
    }

    LV_NOINLINE void add_updates(const Vec (&updates)[n][tile_vectors], float * panel) const {
        Vec left[n][tile_vectors];
        LV_UNROLL for (int s = 0; s < n; s++) {
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) left[s][v] = updates[s][v] * update_left[s];
        }
        const Vec decay = broadcast(state_left[n - 1]);
        const Matrix rows = keys;
        for (int64_t at = 0, size = head.size; at < size; at++, panel += panel_width) {
            Vec row[tile_vectors];
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) row[v] = load(panel + v * lanes) * decay;
            LV_UNROLL for (int s = 0; s < n; s++) {
                LV_UNROLL for (int v = 0; v < tile_vectors; v++) row[v] = madd(broadcast(rows[s][at]), left[s][v], row[v]);
            }
            LV_UNROLL for (int v = 0; v < tile_vectors; v++) store(panel + v * lanes, row[v]);
        }
    }
};

// The state is kept as one panel after another, so that a lane is a column.
template <typename Body>
LV_INLINE void for_each_panel(const Head & head, Scratch scratch, Body body) {
    for (int64_t column = 0; column < head.size; column += panel_width) {
        body(reinterpret_cast<float *>(scratch.local) + column * head.size, column, min(panel_width, head.size - column));
    }
}

template <int n>
void advance(const Head & head, Scratch scratch, int64_t first) {
    const Chunk<n> chunk(head, first);
    for_each_panel(head, scratch, [&](float * panel, int64_t column, int64_t) { chunk.advance(panel, column); });
}

void compute_head(const Operation & op, Scratch scratch, int64_t item) {
    const Head head(op.node, item);
    for_each_panel(head, scratch, [&](float * panel, int64_t column, int64_t width) {
        if (width < panel_width) std::memset(panel, 0, head.size * panel_width * sizeof(float));
        transpose(head.old_state.from(column, 0), width, head.size, {panel, panel_width});
    });
    int64_t token = 0;
    for (; head.n_tokens > max_stepped_tokens && token + chunk_tokens <= head.n_tokens; token += chunk_tokens) advance<chunk_tokens>(head, scratch, token);
    for (; token < head.n_tokens; token++) advance<1>(head, scratch, token);
    for_each_panel(head, scratch, [&](float * panel, int64_t column, int64_t width) {
        transpose({panel, panel_width}, head.size, width, head.new_state.from(column, 0));
    });
}

Schedule schedule(const Operation & op) {
    const ggml_tensor * values = op.node->src[2];
    return {{{compute_head, values->ne[1] * values->ne[3]}}, 0, values->ne[0] * round_up(values->ne[0], panel_width) * sizeof(float)};
}

}  // namespace delta_net
}  // namespace
}  // namespace lv
