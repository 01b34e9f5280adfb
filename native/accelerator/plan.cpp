#include "plan.h"

#include <algorithm>
#include <cstring>

#include "match.h"

namespace lv {

ggml_cgraph Plan::rewrite(const ggml_cgraph & graph) {
    nodes.clear();
    n_steps = shared_lines = thread_lines = 0;
    // The matmul input that shared scratch holds. The Q, K and V projections share one, so it is packed once.
    const ggml_tensor * packed_input = nullptr;
    decltype(Stage::run) packed_by = nullptr;

    for (int index = 0; index < graph.n_nodes;) {
        Match found = match(kernels, graph, index);
        ggml_tensor * node = graph.nodes[index];
        index += found.n_nodes;
        if (!found.schedule) {
            if (!ggml_op_is_empty(node->op)) nodes.push_back(node);
            // A node that works in place may change that input.
            if (!ggml_op_is_empty(node->op) && node->view_src) packed_input = nullptr;
            continue;
        }
        Operation & operation = found.operation;
        operation.node = node;
        operation.n_threads = n_threads;
        const Schedule schedule = found.schedule(operation);
        const auto & [first, second] = schedule.stages;
        if (!packed_input || packed_input != operation.matmul.input || packed_by != first.run) add(operation, first);
        add(operation, second);
        packed_input = operation.matmul.input;
        packed_by = first.run;

        shared_lines = std::max(shared_lines, schedule.shared_bytes / sizeof(CacheLine) + 1);
        thread_lines = std::max(thread_lines, schedule.thread_bytes / sizeof(CacheLine) + 1);
        n_computed += found.n_nodes;
    }

    if (const size_t needed = shared_lines + n_threads * thread_lines; needed > scratch_lines) {
        scratch.reset();
        scratch_lines = 0;
        scratch.reset(new CacheLine[needed]);
        scratch_lines = needed;
    }
    ggml_cgraph rewritten = graph;
    rewritten.nodes = nodes.data();
    rewritten.n_nodes = int(nodes.size());
    return rewritten;
}

void Plan::add(const Operation & operation, const Stage & stage) {
    if (!stage.n_items) return;
    if (n_steps == steps.size()) steps.emplace_back();
    Step & step = steps[n_steps++];
    step.plan = this;
    step.operation = operation;
    step.stage = stage;
    step.next_item.store(0, std::memory_order_relaxed);

    step.node.op = GGML_OP_CUSTOM;
    step.node.flags = GGML_TENSOR_FLAG_COMPUTE;
    std::fill_n(step.node.ne, GGML_MAX_DIMS, 1);
    const ggml_custom_op_params call = {run, GGML_N_TASKS_MAX, &step};
    std::memcpy(step.node.op_params, &call, sizeof call);
    nodes.push_back(&step.node);
}

void Plan::run(ggml_tensor *, int thread, int, void * data) {
    Step & step = *static_cast<Step *>(data);
    const Plan & plan = *step.plan;
    const Scratch scratch = {plan.scratch[0].bytes, plan.scratch[plan.shared_lines + thread * plan.thread_lines].bytes};
    // ggml only stops between nodes, and attention over a large image is a long one.
    const bool long_running = step.operation.node->op == GGML_OP_FLASH_ATTN_EXT;
    for (int64_t item; (item = step.next_item.fetch_add(1, std::memory_order_relaxed)) < step.stage.n_items;) {
        if (long_running && plan.abort.requested()) return;
        step.stage.run(step.operation, scratch, item);
    }
}

}  // namespace lv
