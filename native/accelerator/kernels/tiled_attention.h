// Attention for many queries, as two matmuls on the register tile. A block of queries keeps its full rows of
// scores in cache, so no online softmax is needed. Blocks of keys that are fully masked are skipped.
#pragma once

#include "attention.h"

namespace lv {
namespace {
namespace tiled_attention {

using Format = AttentionFormat;

constexpr int64_t block_keys = 64, block_words = block_keys / Format::per_word;
constexpr int64_t block_queries = 4 * tile_rows;

// What the mask does to one block of keys, for one block of queries.
enum MaskState : uint8_t { all_masked, partly_masked, unmasked };

struct PackedKV {
    int64_t n_kv_blocks, n_q_blocks, key_words, value_width;
    Word *keys, *values;
    MaskState * mask_states;

    PackedKV(const Attention & op, Arena & shared)
        : n_kv_blocks(ceil_div(op.n_keys, block_keys)), n_q_blocks(ceil_div(op.n_queries, block_queries)),
          key_words(words_for<Format>(op.key_size)), value_width(round_up(op.value_size, panel_width)),
          keys(shared.allocate<Word>(op.n_seqs * op.n_kv_heads * n_kv_blocks * block_keys * key_words)),
          values(shared.allocate<Word>(op.n_seqs * op.n_kv_heads * n_kv_blocks * block_words * value_width)),
          mask_states(shared.allocate<MaskState>(op.n_seqs * n_q_blocks * n_kv_blocks)) {}

    // `head` is a flat index over sequences and KV heads.
    Word * key_panel(int64_t head, int64_t kv_block, int64_t key) const {
        return keys + ((head * n_kv_blocks + kv_block) * block_keys + key) * key_words;
    }
    Word * value_panel(int64_t head, int64_t kv_block, int64_t column) const {
        return values + ((head * value_width + column) * n_kv_blocks + kv_block * panel_width) * block_words;
    }
    MaskState & mask_state(int64_t seq, int64_t q_block, int64_t kv_block) const {
        return mask_states[(seq * n_q_blocks + q_block) * n_kv_blocks + kv_block];
    }
};

struct Buffers {
    int64_t score_stride, prob_stride;
    Word *queries, *probs;
    float * scores;
    int32_t * kv_blocks;

    Buffers(const PackedKV & packed, Arena & local)
        : score_stride(packed.n_kv_blocks * block_keys + 16), prob_stride(packed.n_kv_blocks * block_words + 16),
          queries(local.allocate<Word>(block_queries * packed.key_words)),
          probs(local.allocate<Word>(tile_rows * prob_stride)),
          scores(local.allocate<float>(block_queries * score_stride)),
          kv_blocks(local.allocate<int32_t>(packed.n_kv_blocks)) {}
};

MaskState classify_mask(const Attention & op, int64_t seq, int64_t q_block, int64_t kv_block) {
    const int64_t first = kv_block * block_keys, n_keys = min(block_keys, op.n_keys - first);
    unsigned visible = !op.mask, biased = n_keys < block_keys;
    for (int64_t query = q_block * block_queries; op.mask && query < min((q_block + 1) * block_queries, op.n_queries); query++) {
        const f16 * mask = op.mask_row(query, seq) + first;
        for (int64_t at = 0; at < n_keys; at += lanes) {
            const Vec bias = load(mask + at, n_keys - at);
            visible |= not_equal_bits(bias, broadcast(-INFINITY)) & tail_bits(n_keys - at);
            biased |= not_equal_bits(bias, Vec{});
        }
    }
    return !visible ? all_masked : biased ? partly_masked : unmasked;
}

void pack_head(const Attention & op, const PackedKV & packed, int64_t seq, int64_t kv_head, int64_t kv_block) {
    const int64_t head = seq * op.n_kv_heads + kv_head;
    const char *keys = op.head_of(op.k, kv_head, seq), *values = op.head_of(op.v, kv_head, seq);
    auto row = [&](const char * first, const ggml_tensor * cache, int64_t key) {
        const int64_t cell = op.cell(seq, kv_block * block_keys + key);
        return cell < 0 ? nullptr : reinterpret_cast<const f16 *>(first + cell * cache->nb[1]);
    };
    for (int64_t key = 0; key < block_keys; key += lanes) {
        const f16 * rows[lanes];
        for (int i = 0; i < lanes; i++) rows[i] = row(keys, op.k, key + i);
        pack_columns<Format>(rows, op.key_size, packed.key_panel(head, kv_block, key - key % panel_width) + key % panel_width);
    }
    for (int64_t word = 0; word < block_words; word++) {
        const f16 * rows[Format::per_word];
        for (int i = 0; i < Format::per_word; i++) rows[i] = row(values, op.v, word * Format::per_word + i);
        for (int64_t column = 0; column < op.value_size; column += lanes) {
            Vec parts[Format::per_word];
            LV_UNROLL for (int i = 0; i < Format::per_word; i++) {
                parts[i] = rows[i] ? load(rows[i] + column, op.value_size - column) : Vec{};
                // A masked cell may hold another sequence's infinity, and zero times that is NaN.
                parts[i] = parts[i] - parts[i] == 0 ? parts[i] : Vec{};
            }
            Word * panel = packed.value_panel(head, kv_block, column - column % panel_width);
            *reinterpret_cast<Ints *>(panel + word * panel_width + column % panel_width) = Format::interleave(parts);
        }
    }
}

void pack_kv_block(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    Arena shared = {scratch.shared};
    const PackedKV packed(op, shared);
    const int64_t seq = item / packed.n_kv_blocks, kv_block = item % packed.n_kv_blocks;
    bool seen = false;
    for (int64_t q_block = 0; q_block < packed.n_q_blocks; q_block++) {
        seen |= (packed.mask_state(seq, q_block, kv_block) = classify_mask(op, seq, q_block, kv_block)) != all_masked;
    }
    for (int64_t kv_head = 0; seen && kv_head < op.n_kv_heads; kv_head++) pack_head(op, packed, seq, kv_head, kv_block);
}

__attribute__((noinline)) void score_tile(const Word * queries, const Word * panel, int64_t n_words, int64_t query_stride,
                                          float * scores, int64_t score_stride) {
    Tile<Format, tile_vectors> tile;
    tile.accumulate(queries, query_stride, panel, n_words);
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) store(scores + row * score_stride + v * lanes, tile.sums[row][v]);
    }
}

void apply_mask(const Attention & op, int64_t query, int64_t seq, int64_t kv_block, float * scores) {
    const int64_t first = kv_block * block_keys, n_keys = min(block_keys, op.n_keys - first);
    for (int64_t at = 0; op.mask && at < n_keys; at += lanes) {
        const Vec bias = load(op.mask_row(query, seq) + first + at, n_keys - at);
        store(scores + at, bias == -INFINITY ? bias : madd(bias, broadcast(log2_e), load(scores + at)));
    }
    for (int64_t at = n_keys; at < block_keys; at++) scores[at] = -INFINITY;
}

// Exponentiates a row of scores into `probs`, and returns the reciprocal of their sum.
float softmax(const float * scores, int64_t n, Word * probs) {
    const float row_max = max_score(scores, n);
    if (row_max == -INFINITY) {
        std::memset(probs, 0, words_for<Format>(n) * sizeof(Word));
        return 0;
    }
    Vec sum = {};
    for (int64_t at = 0; at < n; at += lanes * Format::per_word) {
        Vec parts[Format::per_word];
        LV_UNROLL for (int i = 0; i < Format::per_word; i++) sum += parts[i] = exp2(load(scores + at + i * lanes) - row_max);
        *reinterpret_cast<Ints *>(probs + at / Format::per_word) = Format::pack(parts);
    }
    return 1 / hsum(sum);
}

template <int n_vectors>
__attribute__((noinline)) void value_tile(const Buffers & buffers, int64_t n_kv_blocks, const Word * panel, Vec * sums) {
    Tile<Format, n_vectors> tile;
    for (int64_t i = 0; i < n_kv_blocks; i++) {
        tile.accumulate(buffers.probs + i * block_words, buffers.prob_stride,
                        panel + buffers.kv_blocks[i] * block_words * panel_width, block_words);
    }
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row * tile_vectors + v] = tile.sums[row][v];
    }
}

void attend(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    Arena shared = {scratch.shared}, local = {scratch.local};
    const PackedKV packed(op, shared);
    const Buffers buffers(packed, local);
    const int64_t q_block = item % packed.n_q_blocks, head = item / packed.n_q_blocks % op.n_heads;
    const int64_t seq = item / packed.n_q_blocks / op.n_heads, kv_head = seq * op.n_kv_heads + op.kv_head(head);
    const int64_t first = q_block * block_queries, n_rows = min(block_queries, op.n_queries - first);

    // Rows past the end repeat the last one, and are never stored.
    for (int64_t row = 0; row < round_up(n_rows, tile_rows); row++) {
        const float * query = row_at<float>(op.q, first + min(row, n_rows - 1), head, seq);
        pack_words<Format>(query, op.key_size, buffers.queries + row * packed.key_words, op.scale);
    }

    int64_t n_kv_blocks = 0;
    for (int64_t kv_block = 0; kv_block < packed.n_kv_blocks; kv_block++) {
        const MaskState state = packed.mask_state(seq, q_block, kv_block);
        if (state == all_masked) continue;
        float * scores = buffers.scores + n_kv_blocks * block_keys;
        buffers.kv_blocks[n_kv_blocks++] = int32_t(kv_block);
        for (int64_t key = 0; key < block_keys; key += panel_width) {
            for (int64_t row = 0; row < n_rows; row += tile_rows) {
                score_tile(buffers.queries + row * packed.key_words, packed.key_panel(kv_head, kv_block, key),
                           ceil_div(op.key_size, Format::per_word), packed.key_words,
                           scores + row * buffers.score_stride + key, buffers.score_stride);
            }
        }
        for (int64_t row = 0; state == partly_masked && row < n_rows; row++) {
            apply_mask(op, first + row, seq, kv_block, scores + row * buffers.score_stride);
        }
    }

    for (int64_t row = 0; row < n_rows; row += tile_rows) {
        float scales[tile_rows];
        for (int64_t r = 0; r < tile_rows; r++) {
            const float * scores = buffers.scores + min(row + r, n_rows - 1) * buffers.score_stride;
            scales[r] = softmax(scores, n_kv_blocks * block_keys, buffers.probs + r * buffers.prob_stride);
        }
        for (int64_t column = 0; column < op.value_size; column += panel_width) {
            const int64_t n_columns = min(panel_width, op.value_size - column);
            Vec sums[tile_rows * tile_vectors];
            with_constant<tile_vectors>(ceil_div(n_columns, lanes), [&](auto n) {
                value_tile<n.value>(buffers, n_kv_blocks, packed.value_panel(kv_head, 0, column), sums);
            });
            for (int64_t r = 0; r < min(tile_rows, n_rows - row); r++) {
                float * out = op.out_row(first + row + r, head, seq) + column;
                for (int64_t at = 0; at < n_columns; at += lanes) {
                    store(out + at, sums[r * tile_vectors + at / lanes] * scales[r], n_columns - at);
                }
            }
        }
    }
}

Schedule schedule(const Attention & op) {
    Arena shared, local;
    const PackedKV packed(op, shared);
    Buffers(packed, local);
    return {{{pack_kv_block, op.n_seqs * packed.n_kv_blocks}, {attend, op.n_seqs * op.n_heads * packed.n_q_blocks}},
            shared.size, local.size};
}

}  // namespace tiled_attention
}  // namespace
}  // namespace lv
