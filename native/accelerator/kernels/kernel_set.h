// Builds a set of kernels. Before including this, include a vector layer and define its number formats.
#pragma once

#include "block_matmul.h"
#include "convolution.h"
#include "decode_attention.h"
#include "delta_net.h"
#include "dense_matmul.h"
#include "rowwise.h"
#include "tiled_attention.h"

namespace lv {
namespace {

// With fewer queries, packing the keys and values costs more than it saves. The threshold for int8 is lower because
// only an encoder runs in int8, and an encoder has no long KV cache to pack.
constexpr int64_t min_tiled_queries = 49, min_int8_queries = 4;
// Q5_K and Q6_K take the most work to unpack. For a single row that pays only with the widest vectors.
constexpr int64_t min_q5_q6_rows = lanes < 16 ? 2 : 1;
// Converting weights to Q8_0 also pays only with the widest vectors, and for many rows.
constexpr int64_t min_converted_rows = lanes < 16 ? INT64_MAX : 320;

template <typename KeyFormat, typename ValueFormat, int64_t min_queries>
Schedule schedule_attention(const Operation & operation) {
    const Attention op(operation.node);
    if (op.n_queries < min_queries) return decode_attention::schedule(op);
    return TiledAttention<KeyFormat, ValueFormat>::schedule(op);
}

// Attention is in `AttentionFormat`. In an int8 encoder its scores are in int8, and its values in `Int8ValueFormat`.
template <typename AttentionFormat, typename Int8ValueFormat>
constexpr Kernels make_kernels(const char * name, Kernel float_matmul) {
    return {name,
            float_matmul,
            DenseMatmul<Int8Format>::schedule,
            schedule_block_matmul,
            experts::schedule_sum,
            schedule_attention<AttentionFormat, AttentionFormat, min_tiled_queries>,
            schedule_attention<Int8Format, Int8ValueFormat, min_int8_queries>,
            convolution::schedule_input,
            convolution::schedule,
            delta_net::schedule,
            rowwise::schedule<rowwise::norm>,
            rowwise::schedule<rowwise::cast>,
            min_q5_q6_rows,
            min_converted_rows};
}

}  // namespace
}  // namespace lv
