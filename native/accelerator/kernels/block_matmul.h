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
    // Up to this many rows, weights are multiplied as they are unpacked. With more, they are unpacked into a strip.
    // With 16 registers, unpacking a block of several groups leaves too few for more than one row.
    static constexpr int max_direct_rows = vector_registers > 16 || Type::n_groups == 1 ? 4 : 1;
    // Up to this many rows, a strip is unpacked a part at a time, so that the next weights arrive during the arithmetic.
    static constexpr int max_few_rows = 96, part_groups = 8;

    struct InputGroup {
        Word words[group_words];
        float scale;
        union {
            float negated_sum;                        // what the weights' min is multiplied by
            int32_t corrections[Weights::n_scales];  // these cancel the weights' offset
        };
    };

    using StripGroup = Weights[block_tile_vectors];

    static constexpr bool is_converted = __is_same(Type, Converted);

    static int64_t n_groups(const Matmul & op) { return op.input->ne[0] / group_size; }

    struct Buffers {
        StripGroup * strip;
        float * values;
        Q8_0::Block * converted;

        Buffers(const Matmul & op, Arena & local)
            : strip(local.allocate<StripGroup>(n_groups(op))), values(local.allocate<float>(is_converted * op.input->ne[0])),
              converted(local.allocate<Q8_0::Block>(is_converted * strip_width * n_groups(op))) {}
    };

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

    // `lanes` rows of weights. Past the last row they repeat it, as those lanes are never stored.
    struct WeightRows {
        static constexpr size_t block_bytes = sizeof(typename Type::Block);
        const char *rows[lanes], *upcoming;

        LV_INLINE void start(const ggml_tensor * weights, int64_t expert, int64_t first) {
            for (int i = 0; i < lanes; i++) rows[i] = row_at<char>(weights, min(first + i, weights->ne[1] - 1), expert, 0);
            upcoming = rows[0] + strip_width * weights->nb[1];
        }

        void convert(const Matmul & op, float * values, Q8_0::Block * blocks) {
            for (int i = 0; i < lanes; i++, blocks += n_groups(op)) {
                Converted::convert(op.weights, rows[i], values, blocks);
                rows[i] = reinterpret_cast<const char *>(blocks);
            }
        }

        // Calls `take(index, group)` for `count` groups from `first` on, and prefetches as much of the next strip.
        template <typename Take>
        LV_INLINE void unpack(int64_t first, int64_t count, Take take) {
            for (int64_t at = 0; at < count; at += Type::n_groups) {
                auto prefetch_and_take = [&](int index, const Weights & group) LV_LAMBDA {
                    constexpr size_t group_bytes = lanes * block_bytes / Type::n_groups;
                    LV_UNROLL for (size_t byte = 0; byte < group_bytes; byte += cache_line) __builtin_prefetch(upcoming + byte, 0, 2);
                    upcoming += group_bytes;
                    take(at + index, group);
                };
                const size_t offset = size_t(first + at) / Type::n_groups * block_bytes;
                Type::unpack([&](int lane) LV_LAMBDA { return rows[lane] + offset; }, prefetch_and_take);
            }
        }
    };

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

    template <int n_rows>
    static void multiply_directly(const Matmul & op, const OutputBlock & block, Scratch scratch) {
        const InputGroup * input[n_rows];
        find_input(op, block, scratch, block.row, n_rows, input);
        for (int64_t column = block.column; column < block.end_column; column += lanes) {
            Vec sums[n_rows] = {}, stored[n_rows];
            WeightRows weights;
            weights.start(op.weights, block.expert, column);
            weights.unpack(0, n_groups(op), [&](int64_t g, const Weights & group) LV_LAMBDA { add_group<n_rows, 1>(input, g, &group, sums); });
            LV_UNROLL for (int row = 0; row < n_rows; row++) stored[row] = sums[row];
            block.for_each_run(block.row, n_rows, [&](int64_t at, int64_t row, int64_t n) { store_sums<1>(op, {}, stored + at, row, n, column); });
        }
    }

    // Adds the products of `count` groups, from `first` on, to `out`.
    template <int n_rows>
    static LV_NOINLINE void multiply_tile(const InputGroup * const * input, const StripGroup * strip, int64_t first, int64_t count, Vec * out) {
        Vec sums[n_rows * block_tile_vectors];
        LV_UNROLL for (int i = 0; i < n_rows * block_tile_vectors; i++) sums[i] = first ? out[i] : Vec{};
        for (int64_t g = 0; g < count; g++) add_group<n_rows, block_tile_vectors>(input, first + g, strip[g], sums);
        LV_UNROLL for (int i = 0; i < n_rows * block_tile_vectors; i++) out[i] = sums[i];
    }

    static LV_NOINLINE void unpack_strip(WeightRows & weights, int v, int64_t first, int64_t count, StripGroup * strip) {
        weights.unpack(first, count, [&](int64_t g, const Weights & group) LV_LAMBDA { strip[g][v] = group; });
    }

    static void multiply_strips(const Matmul & op, const OutputBlock & block, Scratch scratch) {
        Arena local = {scratch.local};
        const Buffers buffers(op, local);
        const bool has_few_rows = block.end_row - block.row <= max_few_rows;
        const int64_t depth = n_groups(op), step = has_few_rows ? part_groups : depth;
        Vec all_sums[max_few_rows * block_tile_vectors];
        for (int64_t column = block.column; column < block.end_column; column += strip_width) {
            WeightRows weights[block_tile_vectors];
            for (int v = 0; v < block_tile_vectors; v++) {
                weights[v].start(op.weights, block.expert, column + v * lanes);
                if constexpr (is_converted) weights[v].convert(op, buffers.values, buffers.converted + v * lanes * depth);
            }
            for (int64_t group = 0; group < depth; group += step) {
                const int64_t count = min(step, depth - group);
                for (int v = 0; v < block_tile_vectors; v++) unpack_strip(weights[v], v, group, count, buffers.strip);
                for (int64_t first = block.row; first < block.end_row; first += block_tile_rows) {
                    const int64_t n_rows = min(block_tile_rows, block.end_row - first);
                    Vec * sums = all_sums + (has_few_rows ? first - block.row : 0) * block_tile_vectors;
                    const InputGroup * input[block_tile_rows];
                    find_input(op, block, scratch, first, n_rows, input);
                    if (!group) block.for_each_run(first, n_rows, [&](int64_t, int64_t row, int64_t n) { prefetch_output(op, row, n, column, strip_width); });
                    with_constant<block_tile_rows>(n_rows, [&](auto rows) { multiply_tile<rows.value>(input, buffers.strip, group, count, sums); });
                    if (group + count < depth) continue;
                    block.for_each_run(first, n_rows, [&](int64_t at, int64_t row, int64_t n) {
                        store_sums<block_tile_vectors>(op, {}, sums + at * block_tile_vectors, row, n, column);
                    });
                }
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
        const int64_t n_rows = block.end_row - block.row;
        // Each later strip is prefetched while the one before is unpacked.
        prefetch(row_at<char>(op.weights, block.column, block.expert, 0), strip_width * op.weights->nb[1]);
        if (is_converted || n_rows > max_direct_rows) multiply_strips(op, block, scratch);
        else with_constant<max_direct_rows>(n_rows, [&](auto rows) { multiply_directly<rows.value>(op, block, scratch); });
    }

    static Schedule schedule(const Operation & operation) {
        const Matmul & op = operation.matmul;
        const int64_t n_rows = ggml_nrows(op.input), count = n_groups(op);
        const Stage packing = {pack_input, ceil_div(n_rows, input_rows_per_item)};
        Arena shared, local;
        Buffers(op, local);
        if (!op.experts) return {{packing, {multiply, partition(operation).count()}}, n_rows * count * sizeof(InputGroup), local.size, 0, op.input};

        const Stage sorting = {[](const Operation & op, Scratch scratch, int64_t) { routing(op, scratch).fill(); }, 1};
        const Stage multiplying = {multiply, routing(operation, shared).max_count(),
                                   [](const Operation & op, Scratch scratch) { return routing(op, scratch).count(); }};
        return {{packing, sorting, multiplying}, shared.size, local.size, 0, op.input};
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
        case GGML_TYPE_Q8_0: return BlockMatmul<Q8_0>::schedule(operation);
        default: return BlockMatmul<Converted>::schedule(operation);
    }
}

}  // namespace
}  // namespace lv
