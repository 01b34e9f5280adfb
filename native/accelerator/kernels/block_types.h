// ggml's quantised types. Each unpacks the same block of `lanes` rows at once, transposed, so that a lane is a row.
// `unpack(blocks, take)` calls `take(index, group)` for each group of 32 weights in the block. It goes in order, so
// that a sum rounds alike whether the groups are multiplied at once or stored first.
#pragma once

#include "vector_math.h"

namespace lv {
namespace {

constexpr int group_size = 32, group_words = group_size / sizeof(Word);

// A weight is scale * (quant - offset) - min. Quants are bytes from 0 to `max_quant`.
// Q8_0's quants are instead signed, with magnitudes up to `max_quant`, until `signed_weight_offset` is added.
template <int max_quant_, int offset_, int n_scales_ = 1, bool has_min_ = false>
struct Group {
    static constexpr int max_quant = max_quant_, offset = offset_, n_scales = n_scales_;
    static constexpr bool has_min = has_min_;

    Ints quants[group_words];
    Vec factors[n_scales + has_min];  // the scales, and then the min
};

constexpr Word each_byte(uint8_t byte) { return Word(byte * 0x01010101u); }

LV_INLINE Ints move_bits(Ints v, int from, int to) { return from > to ? v >> (from - to) : v << (to - from); }

// Reads `n_words` words at byte `offset` of each row's block, and transposes them so that a lane is a row.
template <int n_words, typename Blocks>
struct WordsAt {
    Ints words[n_words];

    LV_INLINE WordsAt(Blocks blocks, size_t offset) {
        load_transposed([&](int lane) LV_LAMBDA { return blocks(lane) + offset; }, words);
    }
    LV_INLINE Ints operator[](int index) const { return words[index]; }
};

template <int n_words, typename Blocks>
LV_INLINE WordsAt<n_words, Blocks> words_at(Blocks blocks, size_t offset) { return {blocks, offset}; }

struct Q8_0 {
    struct Block {
        f16 scale;
        int8_t quants[32];
    };
    using Unpacked = Group<128, signed_weight_offset>;
    static constexpr int n_groups = 1;

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        const auto quants = words_at<8>(blocks, offsetof(Block, quants));
        Unpacked group;
        LV_UNROLL for (int w = 0; w < 8; w++) group.quants[w] = quants[w] ^ each_byte(signed_weight_offset);
        group.factors[0] = low_f16(words_at<4>(blocks, 0)[0]);
        take(0, group);
    }
};

// Stands for the IQ types of under four bits, which index large tables. Their rows are converted to Q8_0 just before use.
struct Converted : Q8_0 {
    static void convert(const ggml_tensor * weights, const char * row, float * values, Block * blocks) {
        ggml_get_type_traits(weights->type)->to_float(row, values, weights->ne[0]);
        for (const float * end = values + weights->ne[0]; values < end; values += group_size, blocks++) {
            const float scale = abs_max(values, group_size) / 127, inverse = 1 / (scale + min_scale);
            store(&blocks->scale, broadcast(scale), 1);
            LV_UNROLL for (int at = 0; at < group_size; at += lanes) store(blocks->quants + at, to_i32(load(values + at) * inverse));
        }
    }
};

// Q4_0 and Q5_0. The low nibbles are the first 16 weights.
template <int bits>
struct Q_0 {
    struct Block {
        f16 scale;
        uint8_t fifth_bits_and_nibbles[4 * bits];
    };
    using Unpacked = Group<(1 << bits) - 1, 1 << (bits - 1)>;
    static constexpr int n_groups = 1;

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        const auto head = words_at<4>(blocks, 0), nibbles = words_at<4>(blocks, sizeof(Block) - 16);
        Unpacked group;
        LV_UNROLL for (int w = 0; w < 8; w++) {
            group.quants[w] = nibbles[w % 4] >> (w / 4 * 4) & each_byte(15);
            if constexpr (bits == 5) {
                // The product moves bit i to bit 4 of byte i.
                const Ints four_bits = head[(w + 4) / 8] >> ((w + 4) % 8 * 4) & 15;
                group.quants[w] |= four_bits * 0x02040810 & each_byte(16);
            }
        }
        group.factors[0] = low_f16(head[0]);
        take(0, group);
    }
};

// The types whose nibbles are indices into a table of 16 values. The low nibbles are the first 16 weights.
template <typename Unpacked>
LV_INLINE void look_up_nibbles(const Ints (&nibbles)[4], const int8_t (&values)[16], Unpacked & group) {
    int8_t table[16];
    LV_UNROLL for (int i = 0; i < 16; i++) table[i] = int8_t(values[i] + Unpacked::offset);
    LV_UNROLL for (int w = 0; w < 8; w++) group.quants[w] = look_up_bytes(table, nibbles[w % 4] >> (w / 4 * 4) & each_byte(15));
}

constexpr int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct IQ4_NL {
    struct Block {
        f16 scale;
        uint8_t nibbles[16];
    };
    using Unpacked = Q8_0::Unpacked;
    static constexpr int n_groups = 1;

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        Unpacked group;
        look_up_nibbles(words_at<4>(blocks, offsetof(Block, nibbles)).words, iq4_values, group);
        group.factors[0] = low_f16(words_at<4>(blocks, 0)[0]);
        take(0, group);
    }
};

struct IQ4_XS {
    struct Block {
        f16 scale;
        uint16_t group_scales_top_bits;
        uint8_t group_scales_nibbles[4], nibbles[128];
    };
    using Unpacked = Q8_0::Unpacked;
    static constexpr int n_groups = 8;

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        const auto head = words_at<4>(blocks, 0);
        const Vec scale = low_f16(head[0]);
        _Pragma("GCC unroll 1") for (int index = 0; index < n_groups; index++) {
            Unpacked group;
            look_up_nibbles(words_at<4>(blocks, offsetof(Block, nibbles) + 16 * index).words, iq4_values, group);
            group.factors[0] = scale * to_f32(((head[1] >> (4 * index) & 15) | (head[0] >> (12 + 2 * index) & 48)) - 32);
            take(index, group);
        }
    }
};

// Four-bit floats, which are whole numbers when doubled. The scale is a power of two.
struct MXFP4 {
    struct Block {
        uint8_t exponent, nibbles[16];
    };
    using Unpacked = Group<31, 12>;
    static constexpr int n_groups = 1;
    static constexpr int8_t doubled_values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        Unpacked group;
        look_up_nibbles(words_at<4>(blocks, offsetof(Block, nibbles)).words, doubled_values, group);
        group.factors[0] = Vec((words_at<4>(blocks, 0)[0] & 255) << 23) * 0.5f;
        take(0, group);
    }
};

// Q4_K and Q5_K. Each run of 32 bytes holds two groups, in its low and high nibbles.
template <int bits>
struct Q_K {
    struct Block {
        f16 scale, min;
        uint8_t group_scales_and_mins[12];
        uint8_t fifth_bits_and_nibbles[32 * bits];
    };
    using Unpacked = Group<(1 << bits) - 1, 0, 1, true>;
    static constexpr int n_groups = 8;

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        const auto head = words_at<4>(blocks, 0);
        const auto fifth_bits = words_at<8>(blocks, offsetof(Block, fifth_bits_and_nibbles));
        const Vec scale = low_f16(head[0]), min = low_f16(head[0] >> 16);
        // Scales and mins have six bits. The last four groups keep their top two bits in the bytes of the first four.
        const Ints scales[] = {head[1] & each_byte(63), (head[3] & each_byte(15)) | (head[1] >> 2 & each_byte(48))};
        const Ints mins[] = {head[2] & each_byte(63), (head[3] >> 4 & each_byte(15)) | (head[2] >> 2 & each_byte(48))};
        LV_UNROLL for (int pair = 0; pair < 4; pair++) {
            const auto nibbles = words_at<8>(blocks, sizeof(Block) - 128 + 32 * pair);
            LV_UNROLL for (int index = 2 * pair; index < 2 * pair + 2; index++) {
                Unpacked group;
                LV_UNROLL for (int w = 0; w < 8; w++) {
                    group.quants[w] = nibbles[w] >> (index % 2 * 4) & each_byte(15);
                    if constexpr (bits == 5) group.quants[w] |= move_bits(fifth_bits[w], index, 4) & each_byte(16);
                }
                group.factors[0] = scale * to_f32(scales[index / 4] >> (index % 4 * 8) & 63);
                group.factors[1] = min * to_f32(mins[index / 4] >> (index % 4 * 8) & 63);
                take(index, group);
            }
        }
    }
};

// Each half of a block has four groups, in 64 bytes of nibbles and 32 bytes of top bits. A scale serves 16 weights.
struct Q6_K {
    struct Block {
        uint8_t nibbles[128], top_bits[64];
        int8_t scales[16];
        f16 scale;
    };
    using Unpacked = Group<63, 32, 2>;
    static constexpr int n_groups = 8;

    template <typename Blocks, typename Take>
    static LV_INLINE void unpack(Blocks blocks, Take take) {
        const auto scales = words_at<4>(blocks, offsetof(Block, scales));
        const Vec scale = low_f16(words_at<4>(blocks, sizeof(Block) - 16)[3] >> 16);
        LV_UNROLL for (int half = 0; half < 2; half++) {
            const auto top_bits = words_at<8>(blocks, offsetof(Block, top_bits) + 32 * half);
            const WordsAt<8, Blocks> runs[] = {{blocks, 64u * half}, {blocks, 64u * half + 32}};
            LV_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
                const int index = 4 * half + quarter;
                Unpacked group;
                LV_UNROLL for (int w = 0; w < 8; w++) {
                    group.quants[w] = (runs[quarter % 2][w] >> (quarter / 2 * 4) & each_byte(15)) |
                                      (move_bits(top_bits[w], 2 * quarter, 4) & each_byte(48));
                }
                LV_UNROLL for (int i = 0; i < 2; i++) {
                    group.factors[i] = scale * to_f32(scales[index / 2] << (24 - index % 2 * 16 - i * 8) >> 24);
                }
                take(index, group);
            }
        }
    }
};

}  // namespace
}  // namespace lv
