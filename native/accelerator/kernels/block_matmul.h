// Matmul with quantised weights, exactly as they are stored. The input is rounded to int8, 32 values to a scale.
// Weights are transposed as they are loaded, so each lane accumulates one output and no horizontal sum is needed.
#pragma once

#include "block_types.h"
#include "experts.h"

namespace lv {
namespace {

template <typename Type>
struct BlockMatmul {
    using Weights = typename Type::Unpacked;
    static constexpr int part_words = group_words / Weights::n_scales;
    static constexpr int strip_width = block_tile_vectors * lanes;
    // Up to this many rows, weights are multiplied as they are unpacked. With more, a strip is unpacked first.
    static constexpr int max_direct_rows = 16;

    struct InputGroup {
        Word words[group_words];
        float scale;
        union {
            float negated_sum;                        // what the weights' min is multiplied by
            int32_t corrections[Weights::n_scales];  // these cancel the weights' offset
        };
    };

    using StripGroup = Weights[block_tile_vectors];

    static int64_t n_groups(const Matmul & op) { return op.input->ne[0] / group_size; }

    // With few rows the kernel is memory-bound, and wider output blocks prefetch better.
    static Partition partition(const Operation & op) {
        return {op, block_tile_rows, strip_width, ggml_nrows(op.matmul.input) < 32 ? 1 : 24};
    }

    static LV_INLINE void quantize(const float * values, InputGroup & out) {
        // A value that is not finite makes the scale NaN, which reaches the output and is noticed there.
        out.scale = abs_max(values, group_size) / 127 + min_scale;
        const float inverse = 1 / out.scale;
        LV_UNROLL for (int part = 0; part < Weights::n_scales; part++) {
            Vec sum = {};
            LV_UNROLL for (int at = part * 4 * part_words; at < (part + 1) * 4 * part_words; at += lanes) {
                const Vec quants = round(load(values + at) * inverse);
                store(reinterpret_cast<int8_t *>(out.words) + at, to_i32(quants));
                sum += quants;
            }
            if constexpr (Weights::has_min) out.negated_sum = -out.scale * hsum(sum);
            else if constexpr (Weights::offset != 0) out.corrections[part] = to_i32(broadcast(-Weights::offset * hsum(sum)))[0];
        }
    }

    static void pack_input(const Operation & operation, Scratch scratch, int64_t item) {
        const Matmul & op = operation.matmul;
        const int64_t count = n_groups(op), end = min((item + 1) * input_rows_per_item, ggml_nrows(op.input));
        for (int64_t row = item * input_rows_per_item; row < end; row++) {
            const float * values = row_at<float>(op.input, row);
            auto * groups = reinterpret_cast<InputGroup *>(scratch.shared) + row * count;
            for (int64_t g = 0; g < count; g++) quantize(values + g * group_size, groups[g]);
        }
    }

    // Calls `take(index, group)` for every group of `lanes` rows of weights.
    template <typename Take>
    static LV_INLINE void unpack_rows(const ggml_tensor * weights, int64_t expert, int64_t first, Take take) {
        constexpr size_t block_bytes = sizeof(typename Type::Block);
        // Past the last row, repeat it: those lanes are never stored.
        const char * rows[lanes];
        for (int i = 0; i < lanes; i++) rows[i] = row_at<char>(weights, min(first + i, weights->ne[1] - 1), expert, 0);
        const char * upcoming = rows[0] + strip_width * weights->nb[1];
        for (int64_t block = 0, end = weights->ne[0] / group_size / Type::n_groups; block < end; block++) {
            auto prefetch_and_take = [&](int index, const Weights & group) LV_LAMBDA {
                constexpr size_t group_bytes = lanes * block_bytes / Type::n_groups;
                LV_UNROLL for (size_t at = 0; at < group_bytes; at += cache_line) __builtin_prefetch(upcoming + at, 0, 2);
                upcoming += group_bytes;
                take(block * Type::n_groups + index, group);
            };
            Type::unpack([&](int lane) LV_LAMBDA { return rows[lane] + block * block_bytes; }, prefetch_and_take);
        }
    }

    template <int n_rows, int n_vectors>
    static LV_INLINE void add_group(const InputGroup * const * input, int64_t g, const Weights * weights, Vec * sums) {
        LV_UNROLL for (int part = 0; part < Weights::n_scales; part++) {
            ByteSum<Weights::max_quant> dots[n_rows][n_vectors];
            LV_UNROLL for (int row = 0; row < n_rows; row++) {
                const Word start = Weights::offset ? input[row][g].corrections[part] : 0;
                LV_UNROLL for (int v = 0; v < n_vectors; v++) dots[row][v].total = broadcast_word(start);
            }
            LV_UNROLL for (int w = 0; w < part_words; w++) {
                LV_UNROLL for (int row = 0; row < n_rows; row++) {
                    const Word * words = input[row][g].words + part * part_words;
                    LV_UNROLL for (int v = 0; v < n_vectors; v++) dots[row][v].add(w, weights[v].quants[part * part_words + w], words);
                }
            }
            LV_UNROLL for (int row = 0; row < n_rows; row++) {
                LV_UNROLL for (int v = 0; v < n_vectors; v++) {
                    Vec & sum = sums[row * n_vectors + v];
                    if constexpr (Weights::has_min) sum = madd(weights[v].factors[1], broadcast(input[row][g].negated_sum), sum);
                    sum = madd(to_f32(dots[row][v].total), weights[v].factors[part] * input[row][g].scale, sum);
                }
            }
        }
    }

    static LV_INLINE void find_input(const Matmul & op, const OutputBlock & block, Scratch scratch, int64_t first, int64_t n_rows,
                                     const InputGroup ** input) {
        for (int64_t i = 0; i < n_rows; i++) input[i] = reinterpret_cast<InputGroup *>(scratch.shared) + block.input_row(first + i) * n_groups(op);
    }

    static void multiply_directly(const Matmul & op, const OutputBlock & block, Scratch scratch) {
        const int64_t n_rows = block.end_row - block.row;
        const InputGroup * input[max_direct_rows];
        find_input(op, block, scratch, block.row, n_rows, input);
        // Each later strip is prefetched while the one before is unpacked.
        prefetch(row_at<char>(op.weights, block.column, block.expert, 0), strip_width * op.weights->nb[1]);
        for (int64_t column = block.column; column < block.end_column; column += lanes) {
            Vec sums[max_direct_rows];
            LV_UNROLL for (Vec & sum : sums) sum = Vec{};
            unpack_rows(op.weights, block.expert, column, [&](int64_t g, const Weights & group) LV_LAMBDA {
                // Each step of a row's sum waits for the one before, so several rows are computed side by side.
                int64_t row = 0;
                _Pragma("GCC unroll 1") for (; row + 4 <= n_rows; row += 4) add_group<4, 1>(input + row, g, &group, sums + row);
                if (n_rows & 2) add_group<2, 1>(input + row, g, &group, sums + row), row += 2;
                if (n_rows & 1) add_group<1, 1>(input + row, g, &group, sums + row);
            });
            block.for_each_run(block.row, n_rows, [&](int64_t at, int64_t row, int64_t n) { store_sums<1>(op, {}, sums + at, row, n, column); });
        }
    }

    template <int n_rows>
    static LV_NOINLINE void multiply_tile(const InputGroup * const * input, const StripGroup * strip, int64_t count, Vec * out) {
        Vec sums[n_rows * block_tile_vectors] = {};
        for (int64_t g = 0; g < count; g++) add_group<n_rows, block_tile_vectors>(input, g, strip[g], sums);
        LV_UNROLL for (int i = 0; i < n_rows * block_tile_vectors; i++) out[i] = sums[i];
    }

    static void multiply_strips(const Matmul & op, const OutputBlock & block, Scratch scratch) {
        auto * strip = reinterpret_cast<StripGroup *>(scratch.local);
        for (int64_t column = block.column; column < block.end_column; column += strip_width) {
            _Pragma("GCC unroll 1") for (int v = 0; v < block_tile_vectors; v++) {
                unpack_rows(op.weights, block.expert, column + v * lanes, [&](int64_t g, const Weights & group) LV_LAMBDA { strip[g][v] = group; });
            }
            for (int64_t first = block.row; first < block.end_row; first += block_tile_rows) {
                const int64_t n_rows = min(block_tile_rows, block.end_row - first);
                const InputGroup * input[block_tile_rows];
                Vec sums[block_tile_rows * block_tile_vectors];
                find_input(op, block, scratch, first, n_rows, input);
                block.for_each_run(first, n_rows, [&](int64_t, int64_t row, int64_t n) { prefetch_output(op, row, n, column, strip_width); });
                with_constant<block_tile_rows>(n_rows, [&](auto rows) { multiply_tile<rows.value>(input, strip, n_groups(op), sums); });
                block.for_each_run(first, n_rows, [&](int64_t at, int64_t row, int64_t n) {
                    store_sums<block_tile_vectors>(op, {}, sums + at * block_tile_vectors, row, n, column);
                });
            }
        }
    }

    // The routes of a mixture lie after the packed input, which a later matmul may use again.
    static experts::Routing routing(const Operation & operation, Arena & shared) {
        shared.allocate<InputGroup>(ggml_nrows(operation.matmul.input) * n_groups(operation.matmul));
        return {operation, strip_width, shared};
    }

    static experts::Routing routing(const Operation & operation, Scratch scratch) {
        Arena shared = {scratch.shared};
        return routing(operation, shared);
    }

    static void multiply(const Operation & operation, Scratch scratch, int64_t item) {
        const Matmul & op = operation.matmul;
        const OutputBlock block = op.experts ? routing(operation, scratch)[item] : partition(operation)[item];
        if (block.end_row - block.row <= max_direct_rows) multiply_directly(op, block, scratch);
        else multiply_strips(op, block, scratch);
    }

    static Schedule schedule(const Operation & operation) {
        const Matmul & op = operation.matmul;
        const int64_t n_rows = ggml_nrows(op.input), count = n_groups(op);
        const Stage packing = {pack_input, ceil_div(n_rows, input_rows_per_item)};
        const size_t strip_bytes = count * sizeof(StripGroup);
        if (!op.experts) return {{packing, {multiply, partition(operation).count()}}, n_rows * count * sizeof(InputGroup), strip_bytes, 0, op.input};

        Arena shared;
        const Stage sorting = {[](const Operation & op, Scratch scratch, int64_t) { routing(op, scratch).fill(); }, 1};
        const Stage multiplying = {multiply, routing(operation, shared).max_count(),
                                   [](const Operation & op, Scratch scratch) { return routing(op, scratch).count(); }};
        return {{packing, sorting, multiplying}, shared.size, strip_bytes, 0, op.input};
    }
};

Schedule schedule_block_matmul(const Operation & operation) {
    switch (operation.matmul.weights->type) {
        case GGML_TYPE_Q4_0: return BlockMatmul<Q_0<4>>::schedule(operation);
        case GGML_TYPE_Q5_0: return BlockMatmul<Q_0<5>>::schedule(operation);
        case GGML_TYPE_Q4_K: return BlockMatmul<Q_K<4>>::schedule(operation);
        case GGML_TYPE_Q5_K: return BlockMatmul<Q_K<5>>::schedule(operation);
        case GGML_TYPE_Q6_K: return BlockMatmul<Q6_K>::schedule(operation);
        case GGML_TYPE_IQ4_NL: return BlockMatmul<IQ4_NL>::schedule(operation);
        case GGML_TYPE_IQ4_XS: return BlockMatmul<IQ4_XS>::schedule(operation);
        case GGML_TYPE_MXFP4: return BlockMatmul<MXFP4>::schedule(operation);
        default: return BlockMatmul<Q8_0>::schedule(operation);
    }
}

}  // namespace
}  // namespace lv
