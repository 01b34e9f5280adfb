// Attention for many queries, as two matmuls on the register tile with an online softmax between them.
// Each block of keys is exponentiated against its own maximum, so that its probabilities use the format's whole range.
#pragma once

#include "attention_packing.h"

namespace lv {
namespace {

template <typename KeyFormat, typename ValueFormat>
struct TiledAttention {
    using Packed = PackedKV<KeyFormat, ValueFormat>;
    using Block = typename Packed::Block;
    using Scores = float[tile_rows][block_keys];
    using RowValues = float[round_up(tile_rows, lanes)];

    // One register tile's queries, and their running softmax totals, maxima and sums of values.
    struct Queries {
        Vec totals[tile_rows];
        RowValues maxima, scales;
        Word * words;
        float * sums;
    };

    // One block's probabilities. The sums so far are multiplied by `kept`, and the block's own by `added`.
    struct Probabilities {
        alignas(cache_line) Word words[tile_rows][Packed::value_words];
        RowValues kept, added;
    };

    struct Buffers {
        float *query, *sums;
        Word * words;

        Buffers(const Attention & op, Arena & local)
            : query(local.allocate<float>(padded_size(op.key_size))),
              sums(local.allocate<float>(block_queries * round_up(op.value_size, lanes))),
              words(local.allocate<Word>(block_queries * padded_words<KeyFormat>(op.key_size))) {}
    };

    static float pack_query(const Attention & op, const float * query, const float * mean, float * values, Word * words) {
        widen_row(query, op.key_size, values);
        if (Packed::centred) rotate_row([&](int64_t at) { return load(values + at) - load(mean + at); }, op.key_size, values);
        return pack_row<KeyFormat, Operand::rows>(values, op.key_size, words) * op.scale;
    }

    static LV_NOINLINE void score(const Packed & packed, const Block & block, const Queries & queries, Scores & scores) {
        for (int64_t first = 0; first < block_keys; first += panel_width) {
            TileSums<typename KeyFormat::Sum, tile_vectors> sums = {};
            KeyFormat::multiply({queries.words, packed.key_padded / KeyFormat::per_word}, packed.key_panel(block, first), sums);
            LV_UNROLL for (int row = 0; row < tile_rows; row++) {
                LV_UNROLL for (int v = 0; v < tile_vectors; v++) {
                    const int64_t key = first + v * lanes;
                    const Vec product = to_f32(sums[row][v]) * load(block.key_scales + key);
                    store(scores[row] + key, madd(product, broadcast(queries.scales[row]), load(block.key_shifts + key)));
                }
            }
        }
    }

    static void apply_mask(const f16 * mask, int64_t n_keys, float * scores) {
        for (int64_t at = 0; at < min(n_keys, block_keys); at += lanes) {
            const Vec bias = load(mask + at, n_keys - at);
            store(scores + at, bias == -INFINITY ? bias : madd(bias, broadcast(log2_e), load(scores + at)));
        }
    }

    static LV_NOINLINE void exponentiate(const Scores & scores, const float * inverse_sizes, Queries & queries, Probabilities & out) {
        RowValues maxima = {};
        LV_UNROLL for (int row = 0; row < tile_rows; row++) maxima[row] = max_score(scores[row], block_keys);
        LV_UNROLL for (int at = 0; at < tile_rows; at += lanes) {
            const Vec before = load(queries.maxima + at), here = load(maxima + at), now = max(before, here);
            store(out.kept + at, exp2(before - now));
            store(out.added + at, exp2(here - now));
            store(queries.maxima + at, now);
        }
        for (int row = 0; row < tile_rows; row++) {
            Vec total = {};
            LV_UNROLL for (int word = 0; word < Packed::value_words; word += lanes) {
                Vec parts[ValueFormat::per_word];
                LV_UNROLL for (int i = 0; i < ValueFormat::per_word; i++) {
                    const int key = word * ValueFormat::per_word + i * lanes;
                    parts[i] = exp2(load(scores[row] + key) - maxima[row], ValueFormat::max_probability);
                    total = madd(parts[i], load(inverse_sizes + key), total);
                }
                *reinterpret_cast<Ints *>(out.words[row] + word) = ValueFormat::template pack<Operand::rows>(parts);
            }
            queries.totals[row] = madd(total, broadcast(out.added[row]), queries.totals[row] * out.kept[row]);
        }
    }

    template <int n_vectors>
    static LV_NOINLINE void add_values(const Probabilities & probabilities, Panel panel, const float * scales, float * out) {
        TileSums<typename ValueFormat::Sum, n_vectors> sums = {};
        ValueFormat::multiply({probabilities.words[0], Packed::value_words}, {panel.words, panel.stride, Packed::value_words}, sums);
        LV_UNROLL for (int row = 0; row < tile_rows; row++) {
            LV_UNROLL for (int v = 0; v < n_vectors; v++) {
                float * sum = out + row * panel.stride + v * lanes;
                const Vec product = to_f32(sums[row][v]) * load(scales + v * lanes);
                store(sum, madd(product, broadcast(probabilities.added[row]), load(sum) * probabilities.kept[row]));
            }
        }
    }

    // Adds a block's weighted values to `sums`. To avoid a tile of one vector, five vectors go as three and two.
    static void add_block(const Packed & packed, const Block & block, const Probabilities & probabilities, float * sums) {
        for (int64_t column = 0; column < packed.value_width;) {
            const int left = int(packed.value_width - column) / lanes;
            const int n_vectors = left == tile_vectors + 1 ? (left + 1) / 2 : min(left, tile_vectors);
            with_constant<tile_vectors>(n_vectors, [&](auto n) {
                add_values<n.value>(probabilities, packed.value_panel(block, column), block.value_scales + column, sums + column);
            });
            column += n_vectors * lanes;
        }
    }

    static void store_row(const float * sums, float total, const float * mean, int64_t n, float * out) {
        // A query's best key adds far more than this threshold to its total, and masked keys add far less.
        const bool saw_nothing = total < 1e-10f;
        for (int64_t at = 0; at < n; at += lanes) {
            const Vec value = madd(load(sums + at), broadcast(1 / total), Packed::centred ? load(mean + at) : Vec{});
            store(out + at, saw_nothing ? Vec{} : value, n - at);
        }
    }

    static void attend(const Operation & operation, Scratch scratch, int64_t item) {
        const Attention op(operation.node);
        Arena shared = {scratch.shared}, local = {scratch.local}, mask_arena = {scratch.mask};
        const Packed packed(op, shared);
        const MaskMap mask(op.mask, mask_arena);
        const Buffers buffers(op, local);
        const int64_t n_q_blocks = ceil_div(op.n_queries, block_queries), q_block = item % n_q_blocks;
        const int64_t head = item / n_q_blocks % op.n_heads, seq = item / n_q_blocks / op.n_heads;
        const int64_t kv_head = seq * op.n_kv_heads + op.kv_head(head);
        const int64_t first = q_block * block_queries, n_rows = min(block_queries, op.n_queries - first);
        const int64_t query_words = padded_words<KeyFormat>(op.key_size);
        const auto means = packed.means(kv_head);
        // Rows past the end repeat the last one, and are never stored.
        auto query_at = [&](int64_t row) { return first + min(row, n_rows - 1); };

        Queries tiles[block_queries / tile_rows];
        for (int64_t row = 0; row < n_rows; row += tile_rows) {
            Queries & tile = tiles[row / tile_rows] = {{}, {}, {}, buffers.words + row * query_words, buffers.sums + row * packed.value_width};
            std::memset(tile.sums, 0, tile_rows * packed.value_width * sizeof(float));
            for (int r = 0; r < tile_rows; r++) {
                // A head's rows lie too far apart for the hardware prefetcher.
                prefetch(row_at<float>(op.q, query_at(row + r + tile_rows), head, seq), op.key_size);
                prefetch(op.out_row(query_at(row + r), head, seq), op.value_size);
                const float * query = row_at<float>(op.q, query_at(row + r), head, seq);
                tile.scales[r] = pack_query(op, query, means.query, buffers.query, tile.words + r * query_words);
                tile.maxima[r] = lowest_score;
            }
        }

        for (int64_t index = 0; index < packed.n_blocks; index++) {
            const MaskState state = mask.state(seq, q_block, index);
            if (state == all_masked) continue;
            const Block block = packed.block(kv_head, index);
            for (int64_t row = 0; row < n_rows; row += tile_rows) {
                Queries & tile = tiles[row / tile_rows];
                alignas(cache_line) Scores scores;
                Probabilities probabilities;
                score(packed, block, tile, scores);
                for (int r = 0; state == partly_masked && r < tile_rows; r++) {
                    apply_mask(op.mask_row(query_at(row + r), seq) + index * block_keys, op.n_keys - index * block_keys, scores[r]);
                }
                exponentiate(scores, block.inverse_sizes, tile, probabilities);
                add_block(packed, block, probabilities, tile.sums);
            }
        }

        for (int64_t row = 0; row < n_rows; row++) {
            const float total = hsum(tiles[row / tile_rows].totals[row % tile_rows]);
            store_row(buffers.sums + row * packed.value_width, total, means.value, op.value_size, op.out_row(first + row, head, seq));
        }
    }

    static Schedule schedule(const Attention & op) {
        Arena shared, packing, attending, mask_arena;
        const Packed packed(op, shared);
        const MaskMap mask(op.mask, mask_arena);
        typename Packed::Buffers(op, packing);
        Buffers(op, attending);
        const int64_t n_kv_heads = op.n_seqs * op.n_kv_heads;
        return {{{MaskMap::fill, mask.n_items()},
                 {Packed::measure, Packed::centred ? n_kv_heads : 0},
                 {Packed::pack, n_kv_heads * packed.n_blocks},
                 {attend, op.n_seqs * op.n_heads * ceil_div(op.n_queries, block_queries)}},
                shared.size, size_t(max(packing.size, attending.size)), mask_arena.size, op.mask};
    }
};

}  // namespace
}  // namespace lv
