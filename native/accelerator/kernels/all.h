// Include a vector layer and name MatmulWords and AttentionWords, then include this, to get a whole set of kernels.
#pragma once

#include "float_matmul.h"
#include "q8_matmul.h"
#include "row_attention.h"
#include "rows.h"
#include "tiled_attention.h"

namespace lv {
namespace {

// With fewer queries, packing the keys and values costs more than it saves.
constexpr int64_t min_tiled_queries = 4;

Schedule schedule_attention(const Operation & operation) {
    const Attention op(operation.node);
    if (op.n_queries < min_tiled_queries) return row_attention::schedule(op, operation.n_threads);
    return tiled_attention::schedule(op);
}

constexpr Kernels make_kernels(const char * name) {
    return {name, float_matmul::schedule, q8_matmul::schedule, schedule_attention,
            rows::schedule<rows::norm>, rows::schedule<rows::cast>};
}

}  // namespace
}  // namespace lv
