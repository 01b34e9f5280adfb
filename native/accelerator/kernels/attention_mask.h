// Summarises an attention mask by blocks, so that masked blocks cost nothing. Layers with one mask share one summary.
#pragma once

#include "attention.h"

namespace lv {
namespace {

constexpr int64_t block_keys = 128, block_queries = 48;

enum MaskState : uint8_t { all_masked, partly_masked, unmasked };

struct MaskMap {
    const ggml_tensor * mask;
    int64_t n_kv_blocks = 0, n_q_blocks = 0;
    MaskState * states = nullptr;
    float * max_biases = nullptr;  // for each key, over all queries

    MaskMap(const ggml_tensor * mask, Arena & arena) : mask(mask) {
        if (!mask) return;
        n_kv_blocks = ceil_div(mask->ne[0], block_keys), n_q_blocks = ceil_div(mask->ne[1], block_queries);
        states = arena.allocate<MaskState>(n_items() * n_q_blocks);
        max_biases = arena.allocate<float>(n_items() * block_keys);
    }

    int64_t n_items() const { return mask ? mask->ne[3] * n_kv_blocks : 0; }
    int64_t item_of(int64_t seq, int64_t kv_block) const { return seq % mask->ne[3] * n_kv_blocks + kv_block; }

    MaskState state(int64_t seq, int64_t q_block, int64_t kv_block) const {
        return mask ? states[item_of(seq, kv_block) * n_q_blocks + q_block] : unmasked;
    }

    // Whether any query sees this key of the block.
    bool is_seen(int64_t seq, int64_t kv_block, int64_t key) const {
        return !mask || max_biases[item_of(seq, kv_block) * block_keys + key] != -INFINITY;
    }

    static void fill(const Operation & operation, Scratch scratch, int64_t item) {
        Arena arena = {scratch.mask};
        const MaskMap map(Attention(operation.node).mask, arena);
        const int64_t seq = item / map.n_kv_blocks, first = item % map.n_kv_blocks * block_keys;
        const int64_t n_keys = min(block_keys, map.mask->ne[0] - first);
        float * max_biases = map.max_biases + item * block_keys;
        for (int64_t at = 0; at < block_keys; at += lanes) store(max_biases + at, broadcast(-INFINITY));

        for (int64_t q_block = 0; q_block < map.n_q_blocks; q_block++) {
            unsigned visible = 0, biased = 0;
            for (int64_t query = q_block * block_queries; query < min((q_block + 1) * block_queries, map.mask->ne[1]); query++) {
                const f16 * row = row_at<f16>(map.mask, query, 0, seq) + first;
                for (int64_t at = 0; at < n_keys; at += lanes) {
                    const Vec bias = load(row + at, n_keys - at);
                    visible |= not_equal_bits(bias, broadcast(-INFINITY)) & tail_bits(n_keys - at);
                    biased |= not_equal_bits(bias, Vec{});
                    store(max_biases + at, max(load(max_biases + at), bias));
                }
            }
            map.states[item * map.n_q_blocks + q_block] = !visible ? all_masked : biased ? partly_masked : unmasked;
        }
    }
};

}  // namespace
}  // namespace lv
