// A mixture of experts: sorts a batch's rows by expert, so that each expert's weights are read once, and sums the results.
#pragma once

#include "matmul.h"

namespace lv {
namespace {
namespace experts {

// Divides a matmul's output into blocks, each with some of the columns of one expert.
class Routing {
  public:
    Routing(const Operation & operation, int64_t column_step, Arena & shared)
        : op(operation.matmul), n_experts(op.weights->ne[2]), n_routes(ggml_nrows(op.out)), n_chosen(shared.allocate<int32_t>(1)),
          chosen(shared.allocate<int32_t>(n_experts)), starts(shared.allocate<int32_t>(n_experts + 1)), routes(shared.allocate<Route>(n_routes)) {
        // Some experts get far more rows than others, so a large batch needs many blocks to keep the threads level.
        const int64_t wanted = (n_routes > n_experts ? 64 : 2) * operation.n_threads, steps = ceil_div(op.out->ne[0], column_step);
        block_columns = ceil_div(steps, ceil_div(wanted, min(n_experts, n_routes))) * column_step;
        blocks_per_expert = ceil_div(op.out->ne[0], block_columns);
    }

    int64_t max_count() const { return min(n_experts, n_routes) * blocks_per_expert; }
    int64_t count() const { return *n_chosen * blocks_per_expert; }

    OutputBlock operator[](int64_t item) const {
        const int64_t expert = chosen[item / blocks_per_expert], column = item % blocks_per_expert * block_columns;
        return {starts[expert], starts[expert + 1], column, min(column + block_columns, op.out->ne[0]), expert, routes};
    }

    // A counting sort. An expert of -1 means none, and its row is zeros.
    void fill() const {
        std::memset(starts, 0, (n_experts + 1) * sizeof(int32_t));
        for_each_route([&](int32_t expert, Route) { if (expert >= 0) starts[expert]++; });
        *n_chosen = 0;
        for (int32_t expert = 0, total = 0; expert <= n_experts; expert++) {
            if (starts[expert]) chosen[(*n_chosen)++] = expert;
            starts[expert] = total += starts[expert];
        }
        for_each_route([&](int32_t expert, Route route) {
            if (expert >= 0) routes[--starts[expert]] = route;
            else std::memset(row_at<float>(op.out, route.output), 0, op.out->nb[1]);
        });
    }

  private:
    // A token has one row of input, or one for each of its experts.
    template <typename Body>
    LV_INLINE void for_each_route(Body body) const {
        const int32_t n_used = int32_t(op.experts->ne[0]), n_inputs = int32_t(op.input->ne[1]);
        for (int32_t token = int32_t(op.experts->ne[1]); token--;) {
            const int32_t * experts = row_at<int32_t>(op.experts, token, 0, 0);
            for (int32_t i = n_used; i--;) body(experts[i], Route{token * n_inputs + i % n_inputs, token * n_used + i});
        }
    }

    const Matmul & op;
    const int64_t n_experts, n_routes;
    int32_t *n_chosen, *chosen, *starts;
    Route * routes;
    int64_t block_columns, blocks_per_expert;
};

constexpr int64_t tokens_per_item = 8;

// The sum may lie where the weights did, so they are copied first.
void copy_weights(const Operation & op, Scratch scratch, int64_t) {
    std::memcpy(scratch.shared, op.node->src[1]->data, ggml_nbytes(op.node->src[1]));
}

void add_up(const Operation & op, Scratch scratch, int64_t item) {
    const ggml_tensor * outputs = op.node->src[0];
    const int64_t width = outputs->ne[0], n_used = outputs->ne[1];
    for (int64_t token = item * tokens_per_item; token < min((item + 1) * tokens_per_item, outputs->ne[2]); token++) {
        const float *rows = row_at<float>(outputs, 0, token, 0), *weights = reinterpret_cast<float *>(scratch.shared) + token * n_used;
        float * out = row_at<float>(op.last, token);
        for (int64_t at = 0; at < width; at += lanes) {
            Vec sum = {};
            for (int64_t i = 0; i < n_used; i++) sum = madd(load(rows + i * width + at, width - at), broadcast(weights[i]), sum);
            store(out + at, sum, width - at);
        }
    }
}

Schedule schedule_sum(const Operation & op) {
    return {{{copy_weights, 1}, {add_up, ceil_div(op.node->ne[2], tokens_per_item)}}, ggml_nbytes(op.node->src[1])};
}

}  // namespace experts
}  // namespace
}  // namespace lv
