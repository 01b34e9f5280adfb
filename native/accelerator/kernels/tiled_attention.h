// Attention for many queries, as two matmuls on the register tile. A band of queries keeps its whole rows of
// scores in cache, so the softmax is one plain pass. Pages of keys that the mask hides are skipped.
#pragma once

#include "attention.h"

namespace lv {
namespace {
namespace tiled_attention {

using Words = AttentionWords;

constexpr int64_t page_keys = 64, page_words = page_keys / Words::depth;
constexpr int64_t band_rows = 4 * tile_rows;

// How much of a page a band can see.
enum Sight : uint8_t { hidden, masked, clear };

struct Packed {
    int64_t n_pages, n_bands, key_words, value_width;
    Word *keys, *values;
    Sight * sights;

    Packed(const Attention & op, Carver & shared)
        : n_pages(divide_up(op.n_keys, page_keys)), n_bands(divide_up(op.n_queries, band_rows)),
          key_words(words_for<Words>(op.key_size)), value_width(round_up(op.value_size, panel_width)),
          keys(shared.take<Word>(op.n_slices * op.n_kv_heads * n_pages * page_keys * key_words)),
          values(shared.take<Word>(op.n_slices * op.n_kv_heads * n_pages * page_words * value_width)),
          sights(shared.take<Sight>(op.n_slices * n_bands * n_pages)) {}

    // `head` counts key heads through the slices.
    Word * key_panel(int64_t head, int64_t page, int64_t key) const {
        return keys + ((head * n_pages + page) * page_keys + key) * key_words;
    }
    Word * value_panel(int64_t head, int64_t page, int64_t column) const {
        return values + ((head * value_width + column) * n_pages + page * panel_width) * page_words;
    }
    Sight & sight(int64_t slice, int64_t band, int64_t page) const {
        return sights[(slice * n_bands + band) * n_pages + page];
    }
};

struct Band {
    int64_t score_stride, weight_stride;
    Word *queries, *weights;
    float * scores;
    int32_t * pages;

    Band(const Packed & packed, Carver & own)
        : score_stride(packed.n_pages * page_keys + 16), weight_stride(packed.n_pages * page_words + 16),
          queries(own.take<Word>(band_rows * packed.key_words)), weights(own.take<Word>(tile_rows * weight_stride)),
          scores(own.take<float>(band_rows * score_stride)), pages(own.take<int32_t>(packed.n_pages)) {}
};

Sight survey(const Attention & op, int64_t slice, int64_t band, int64_t page) {
    const int64_t first = page * page_keys, n_keys = least(page_keys, op.n_keys - first);
    unsigned visible = !op.mask, biased = n_keys < page_keys;
    for (int64_t query = band * band_rows; op.mask && query < least((band + 1) * band_rows, op.n_queries); query++) {
        const Half * mask = op.mask_row(query, slice) + first;
        for (int64_t at = 0; at < n_keys; at += lanes) {
            const Vec bias = load(mask + at, n_keys - at);
            visible |= differs(bias, all(-INFINITY)) & lane_bits(n_keys - at);
            biased |= differs(bias, Vec{});
        }
    }
    return !visible ? hidden : biased ? masked : clear;
}

void pack_head(const Attention & op, const Packed & packed, int64_t slice, int64_t kv_head, int64_t page) {
    const int64_t head = slice * op.n_kv_heads + kv_head;
    const char *keys = op.head_of(op.k, kv_head, slice), *values = op.head_of(op.v, kv_head, slice);
    auto row = [&](const char * first, const ggml_tensor * cache, int64_t key) {
        const int64_t cell = op.cell(slice, page * page_keys + key);
        return cell < 0 ? nullptr : reinterpret_cast<const Half *>(first + cell * cache->nb[1]);
    };
    for (int64_t key = 0; key < page_keys; key += lanes) {
        const Half * rows[lanes];
        for (int i = 0; i < lanes; i++) rows[i] = row(keys, op.k, key + i);
        pack_columns<Words>(rows, op.key_size, packed.key_panel(head, page, key - key % panel_width) + key % panel_width);
    }
    for (int64_t word = 0; word < page_words; word++) {
        const Half * rows[Words::depth];
        for (int i = 0; i < Words::depth; i++) rows[i] = row(values, op.v, word * Words::depth + i);
        for (int64_t column = 0; column < op.value_size; column += lanes) {
            Vec parts[Words::depth];
            LV_UNROLL for (int i = 0; i < Words::depth; i++) {
                parts[i] = rows[i] ? load(rows[i] + column, op.value_size - column) : Vec{};
                // A hidden cell may hold another sequence's overflow, which a weight of zero would not hide.
                parts[i] = parts[i] - parts[i] == 0 ? parts[i] : Vec{};
            }
            Word * panel = packed.value_panel(head, page, column - column % panel_width);
            *reinterpret_cast<Ints *>(panel + word * panel_width + column % panel_width) = Words::across(parts);
        }
    }
}

void pack_page(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    Carver shared = {scratch.shared};
    const Packed packed(op, shared);
    const int64_t slice = item / packed.n_pages, page = item % packed.n_pages;
    bool seen = false;
    for (int64_t band = 0; band < packed.n_bands; band++) {
        seen |= (packed.sight(slice, band, page) = survey(op, slice, band, page)) != hidden;
    }
    for (int64_t kv_head = 0; seen && kv_head < op.n_kv_heads; kv_head++) pack_head(op, packed, slice, kv_head, page);
}

__attribute__((noinline)) void score_tile(const Word * queries, const Word * panel, int64_t n_words, int64_t query_stride,
                                          float * scores, int64_t score_stride) {
    Tile<Words, tile_vectors> tile;
    tile.accumulate(queries, query_stride, panel, n_words);
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < tile_vectors; v++) store(scores + row * score_stride + v * lanes, tile.sums[row][v]);
    }
}

void apply_mask(const Attention & op, int64_t query, int64_t slice, int64_t page, float * scores) {
    const int64_t first = page * page_keys, n_keys = least(page_keys, op.n_keys - first);
    for (int64_t at = 0; op.mask && at < n_keys; at += lanes) {
        const Vec bias = load(op.mask_row(query, slice) + first + at, n_keys - at);
        store(scores + at, bias == -INFINITY ? bias : multiply_add(bias, all(log2_e), load(scores + at)));
    }
    for (int64_t at = n_keys; at < page_keys; at++) scores[at] = -INFINITY;
}

// Turns a row of scores into weights, and gives what makes them sum to 1.
float soften(const float * scores, int64_t n, Word * weights) {
    const float largest = largest_score(scores, n);
    if (largest == -INFINITY) {
        std::memset(weights, 0, words_for<Words>(n) * sizeof(Word));
        return 0;
    }
    Vec sum = {};
    for (int64_t at = 0; at < n; at += lanes * Words::depth) {
        Vec parts[Words::depth];
        LV_UNROLL for (int i = 0; i < Words::depth; i++) sum += parts[i] = two_to(load(scores + at + i * lanes) - largest);
        *reinterpret_cast<Ints *>(weights + at / Words::depth) = Words::along(parts);
    }
    return 1 / sum_of(sum);
}

template <int n_vectors>
__attribute__((noinline)) void mix_tile(const Band & band, int64_t n_pages, const Word * panel, Vec * sums) {
    Tile<Words, n_vectors> tile;
    for (int64_t i = 0; i < n_pages; i++) {
        tile.accumulate(band.weights + i * page_words, band.weight_stride, panel + band.pages[i] * page_words * panel_width, page_words);
    }
    LV_UNROLL for (int row = 0; row < tile_rows; row++) {
        LV_UNROLL for (int v = 0; v < n_vectors; v++) sums[row * tile_vectors + v] = tile.sums[row][v];
    }
}

void attend(const Operation & operation, Scratch scratch, int64_t item) {
    const Attention op(operation.node);
    Carver shared = {scratch.shared}, own = {scratch.own};
    const Packed packed(op, shared);
    const Band band(packed, own);
    const int64_t band_index = item % packed.n_bands, head = item / packed.n_bands % op.n_heads;
    const int64_t slice = item / packed.n_bands / op.n_heads, kv_head = slice * op.n_kv_heads + op.kv_head(head);
    const int64_t first = band_index * band_rows, n_rows = least(band_rows, op.n_queries - first);

    // Rows past the end repeat the last one, and are never stored.
    for (int64_t row = 0; row < round_up(n_rows, tile_rows); row++) {
        const float * query = row_at<float>(op.q, first + least(row, n_rows - 1), head, slice);
        to_words<Words>(query, op.key_size, band.queries + row * packed.key_words, op.scale);
    }

    int64_t n_pages = 0;
    for (int64_t page = 0; page < packed.n_pages; page++) {
        const Sight sight = packed.sight(slice, band_index, page);
        if (sight == hidden) continue;
        float * scores = band.scores + n_pages * page_keys;
        band.pages[n_pages++] = int32_t(page);
        for (int64_t key = 0; key < page_keys; key += panel_width) {
            for (int64_t row = 0; row < n_rows; row += tile_rows) {
                score_tile(band.queries + row * packed.key_words, packed.key_panel(kv_head, page, key),
                           divide_up(op.key_size, Words::depth), packed.key_words, scores + row * band.score_stride + key,
                           band.score_stride);
            }
        }
        for (int64_t row = 0; sight == masked && row < n_rows; row++) {
            apply_mask(op, first + row, slice, page, scores + row * band.score_stride);
        }
    }

    for (int64_t row = 0; row < n_rows; row += tile_rows) {
        float scales[tile_rows];
        for (int64_t r = 0; r < tile_rows; r++) {
            const float * scores = band.scores + least(row + r, n_rows - 1) * band.score_stride;
            scales[r] = soften(scores, n_pages * page_keys, band.weights + r * band.weight_stride);
        }
        for (int64_t column = 0; column < op.value_size; column += panel_width) {
            const int64_t n_columns = least(panel_width, op.value_size - column);
            Vec sums[tile_rows * tile_vectors];
            with_constant<tile_vectors>(divide_up(n_columns, lanes), [&](auto n) {
                mix_tile<n.value>(band, n_pages, packed.value_panel(kv_head, 0, column), sums);
            });
            for (int64_t r = 0; r < least(tile_rows, n_rows - row); r++) {
                float * out = op.out_row(first + row + r, head, slice) + column;
                for (int64_t at = 0; at < n_columns; at += lanes) {
                    store(out + at, sums[r * tile_vectors + at / lanes] * scales[r], n_columns - at);
                }
            }
        }
    }
}

Schedule schedule(const Attention & op) {
    Carver shared, own;
    const Packed packed(op, shared);
    Band(packed, own);
    return {{{pack_page, op.n_slices * packed.n_pages}, {attend, op.n_slices * op.n_heads * packed.n_bands}},
            shared.size, own.size};
}

}  // namespace tiled_attention
}  // namespace
}  // namespace lv
