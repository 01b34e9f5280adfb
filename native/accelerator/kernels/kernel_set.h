// Builds a set of kernels. Before including this, include a vector layer and define MatmulFormat and AttentionFormat.
#pragma once

#include "float_matmul.h"
#include "q8_matmul.h"
#include "decode_attention.h"
#include "norm_and_cast.h"
#include "tiled_attention.h"

namespace lv {
namespace {

// With fewer queries, packing the keys and values costs more than it saves.
constexpr int64_t min_tiled_queries = 4;

Schedule schedule_attention(const Operation & operation) {
    const Attention op(operation.node);
    if (op.n_queries < min_tiled_queries) return decode_attention::schedule(op, operation.n_threads);
    return tiled_attention::schedule(op);
}

constexpr Kernels make_kernels(const char * name) {
    return {name, float_matmul::schedule, q8_matmul::schedule, schedule_attention,
            rowwise::schedule<rowwise::norm>, rowwise::schedule<rowwise::cast>};
}

}  // namespace
}  // namespace lv
