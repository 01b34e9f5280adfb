// Packs attention's keys and values into panels, a block of keys at a time.
// For int8, the means of the queries, keys and values are subtracted first, and queries and keys are then rotated.
#pragma once

#include "attention_mask.h"
#include "packing.h"
#include "rotation.h"

namespace lv {
namespace {

template <typename KeyFormat, typename ValueFormat>
struct PackedKV {
    static constexpr bool centred = KeyFormat::rotated;
    static constexpr int64_t value_words = block_keys / ValueFormat::per_word, max_samples = 63;
    static constexpr float smallest_f16 = 0x1p-24f;

    // A score is query x key * key_scale + key_shift. The shift is minus infinity for a key that no query sees.
    // The shift is NaN if the key or its value is not finite, so that only the queries that see that key are spoiled.
    // In integer formats, each value vector is divided by its size (its largest magnitude), so that a large vector
    // costs the others no precision. To make up for that, the shift includes log2(size), which multiplies the key's
    // probability by the size. `inverse_sizes` takes that factor out of softmax's total.
    struct Block {
        float *key_scales, *key_shifts, *inverse_sizes, *value_scales;
        Word *keys, *values;
    };

    struct Means {
        float *query, *key, *value;
    };

    struct Buffers {
        float *key, *values;
        Word * rows;

        Buffers(const Attention & op, Arena & local)
            : key(local.allocate<float>(padded_size(op.key_size))),
              values(local.allocate<float>(block_keys * padded_size(op.value_size))),
              rows(local.allocate<Word>(lanes * padded_words<KeyFormat>(op.key_size))) {}
    };

    int64_t n_blocks, key_words, value_width, key_padded, value_padded;
    size_t block_bytes;
    char * blocks;
    float * all_means;

    PackedKV(const Attention & op, Arena & shared)
        : n_blocks(ceil_div(op.n_keys, block_keys)), key_words(round_up(ceil_div(op.key_size, KeyFormat::per_word), KeyFormat::run_words)),
          value_width(round_up(op.value_size, lanes)), key_padded(padded_size(op.key_size)), value_padded(padded_size(op.value_size)) {
        Arena one;
        lay_out(one);
        block_bytes = one.size;
        blocks = shared.allocate<char>(op.n_seqs * op.n_kv_heads * n_blocks * block_bytes);
        all_means = shared.allocate<float>(op.n_seqs * op.n_kv_heads * (2 * key_padded + value_padded));
    }

    Block lay_out(Arena & arena) const {
        return {arena.allocate<float>(block_keys), arena.allocate<float>(block_keys), arena.allocate<float>(block_keys),
                arena.allocate<float>(value_width), arena.allocate<Word>(panel_size<KeyFormat>(key_words, block_keys)),
                arena.allocate<Word>(panel_size<ValueFormat>(value_words, value_width))};
    }

    // `head` is a flat index over sequences and KV heads.
    Block block(int64_t head, int64_t index) const {
        Arena arena = {blocks + (head * n_blocks + index) * block_bytes};
        return lay_out(arena);
    }

    Means means(int64_t head) const {
        float * first = all_means + head * (2 * key_padded + value_padded);
        return {first, first + key_padded, first + 2 * key_padded};
    }

    Panel key_panel(const Block & block, int64_t key) const {
        return {block.keys + panel_size<KeyFormat>(key_words, key), panel_width, key_words};
    }

    Panel value_panel(const Block & block, int64_t column) const { return {block.values + column, value_width, value_words}; }

    // The mean affects only the rounding error, so a sample of the rows is enough.
    template <typename Element>
    static void sample_mean(const char * rows, const ggml_tensor * tensor, float * mean) {
        const int64_t n_samples = min(max_samples, tensor->ne[1]);
        for (int64_t at = 0; at < padded_size(tensor->ne[0]); at += lanes) {
            Vec sum = {};
            for (int64_t i = 0; i < n_samples; i++) {
                const auto * row = reinterpret_cast<const Element *>(rows + i * tensor->ne[1] / n_samples * tensor->nb[1]);
                sum += load(row + at, tensor->ne[0] - at);
            }
            store(mean + at, sum - sum == 0 ? sum / float(n_samples) : Vec{});
        }
    }

    static void measure(const Operation & operation, Scratch scratch, int64_t head) {
        const Attention op(operation.node);
        Arena shared = {scratch.shared};
        const Means means = PackedKV(op, shared).means(head);
        const int64_t seq = head / op.n_kv_heads, kv_head = head % op.n_kv_heads;
        sample_mean<float>(row_at<char>(op.q, 0, kv_head * (op.n_heads / op.n_kv_heads), seq), op.q, means.query);
        sample_mean<f16>(op.head_of(op.k, kv_head, seq), op.k, means.key);
        sample_mean<f16>(op.head_of(op.v, kv_head, seq), op.v, means.value);
    }

    // Reads a row, less its mean. Returns whether it is finite.
    template <typename Element>
    static LV_INLINE bool read_centred(const char * row, int64_t n, const float * mean, float * values) {
        Vec zeros = {};
        for (int64_t at = 0; at < padded_size(n); at += lanes) {
            const Vec x = load_cached(reinterpret_cast<const Element *>(row), at, n - at);
            zeros += x - x;
            store(values + at, centred ? x - load(mean + at) : x);
        }
        return !not_equal_bits(zeros, Vec{});
    }

    // Rotates a key in place. Returns its score against the mean query, which centring takes out of every query.
    LV_INLINE float rotate_key(const Attention & op, const Means & means, float * key) const {
        Vec product = {};
        for (int64_t at = 0; at < op.key_size; at += lanes) product = madd(load(key + at), load(means.query + at), product);
        rotate_row([&](int64_t at) { return load(key + at); }, op.key_size, key);
        return hsum(product) * op.scale;
    }

    void pack_values(const Block & block, const float * values) const {
        const Panel panel = value_panel(block, 0);
        for (int64_t column = 0; column < value_width; column += lanes) {
            auto value = [&](int64_t key) { return load(values + key * value_padded + column) * block.inverse_sizes[key]; };
            Vec largest = {};
            for (int64_t key = 0; ValueFormat::scaled && key < block_keys; key += 4) {
                largest = max(largest, max(max(abs(value(key)), abs(value(key + 1))), max(abs(value(key + 2)), abs(value(key + 3)))));
            }
            const Vec scale = ValueFormat::scaled ? largest / ValueFormat::max_value + min_scale : broadcast(1), inverse = 1.0f / scale;
            store(block.value_scales + column, scale);
            for (int64_t word = 0; word < value_words; word++) {
                Vec parts[ValueFormat::per_word];
                LV_UNROLL for (int i = 0; i < ValueFormat::per_word; i++) parts[i] = value(word * ValueFormat::per_word + i) * inverse;
                panel.at<Ints>(word, column / lanes) = ValueFormat::interleave(parts);
            }
        }
        ValueFormat::finish_panel(panel);
    }

    static void pack(const Operation & operation, Scratch scratch, int64_t item) {
        const Attention op(operation.node);
        Arena shared = {scratch.shared}, local = {scratch.local}, mask_arena = {scratch.mask};
        const PackedKV packed(op, shared);
        const MaskMap mask(op.mask, mask_arena);
        const Buffers buffers(op, local);
        // Neighbouring items are neighbouring heads, whose rows lie side by side.
        const int64_t kv_head = item % op.n_kv_heads, index = item / op.n_kv_heads % packed.n_blocks;
        const int64_t seq = item / op.n_kv_heads / packed.n_blocks, head = seq * op.n_kv_heads + kv_head;

        bool is_used = false;
        for (int64_t q_block = 0; q_block * block_queries < op.n_queries; q_block++) is_used |= mask.state(seq, q_block, index) != all_masked;
        if (!is_used) return;

        const Block block = packed.block(head, index);
        const Means means = packed.means(head);
        const char *keys = op.head_of(op.k, kv_head, seq), *values = op.head_of(op.v, kv_head, seq);
        auto read = [&](auto... arguments) LV_LAMBDA {
            return op.is_quantized() ? read_centred<Q8_0::Block>(arguments...) : read_centred<f16>(arguments...);
        };
        auto pack_key = [&](int64_t key, Word * words) {
            const int64_t cell = mask.is_seen(seq, index, key) ? op.cell(seq, index * block_keys + key) : -1;
            float * value = buffers.values + key * packed.value_padded;
            if (cell >= 0 && read(keys + cell * op.k->nb[1], op.key_size, means.key, buffers.key) &&
                read(values + cell * op.v->nb[1], op.value_size, means.value, value)) {
                const float size = ValueFormat::scaled ? abs_max(value, packed.value_width) + smallest_f16 : 1;
                block.inverse_sizes[key] = 1 / size;
                block.key_shifts[key] = __builtin_log2f(size) + (centred ? packed.rotate_key(op, means, buffers.key) : 0);
                block.key_scales[key] = pack_row<KeyFormat, Operand::panel>(buffers.key, op.key_size, words);
            } else {
                block.key_shifts[key] = cell < 0 ? -INFINITY : NAN;
                block.key_scales[key] = block.inverse_sizes[key] = 0;
                std::memset(words, 0, packed.key_words * sizeof(Word));
                std::memset(value, 0, packed.value_width * sizeof(float));
            }
        };
        for (int64_t first = 0; first < block_keys; first += panel_width) {
            pack_panel<KeyFormat>(packed.key_panel(block, first), buffers.rows, padded_words<KeyFormat>(op.key_size),
                                  [&](int64_t column, Word * words) { pack_key(first + column, words); });
        }
        packed.pack_values(block, buffers.values);
    }
};

}  // namespace
}  // namespace lv
