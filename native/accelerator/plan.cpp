#include "plan.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "match.h"

namespace lv {
namespace {

const ggml_tensor * owner(const ggml_tensor * tensor) { return tensor->view_src ? tensor->view_src : tensor; }

// The tensor that an operation's first stages have left prepared in scratch, so that a later operation can skip
// those stages. The Q, K and V projections share an input in this way, and layers share a mask.
struct Prepared {
    const ggml_tensor * source = nullptr;
    decltype(Stage::run) by = nullptr;

    bool serves(const Schedule & schedule) const { return source && source == schedule.prepared && by == schedule.stages[0].run; }

    // A node that works in place may change the source.
    void forget_if_changed_by(const ggml_tensor * node) {
        if (source && node->view_src == owner(source)) source = nullptr;
    }
};

}  // namespace

ggml_cgraph Plan::rewrite(const ggml_cgraph & graph) {
    nodes.clear();
    n_steps = shared_lines = mask_lines = thread_lines = 0;
    Prepared in_shared, in_mask;

    for (int index = 0; index < graph.n_nodes;) {
        Match found = match(kernels, int8, graph, index);
        ggml_tensor * node = graph.nodes[index];
        index += found.n_nodes;
        if (ggml_op_is_empty(node->op)) continue;
        if (found.schedule) {
            Operation & operation = found.operation;
            operation.node = node;
            operation.last = graph.nodes[index - 1];
            operation.n_threads = n_threads;
            const Schedule schedule = found.schedule(operation);
            Prepared & prepared = schedule.mask_bytes ? in_mask : in_shared;
            const size_t n_skipped = prepared.serves(schedule) ? schedule.n_preparing_stages : 0;
            for (size_t i = n_skipped; i < std::size(schedule.stages); i++) add(operation, schedule.stages[i]);
            if (schedule.shared_bytes) in_shared = {};
            if (schedule.prepared || schedule.mask_bytes) prepared = {schedule.prepared, schedule.stages[0].run};

            shared_lines = std::max(shared_lines, schedule.shared_bytes / sizeof(CacheLine) + 1);
            mask_lines = std::max(mask_lines, schedule.mask_bytes / sizeof(CacheLine) + 1);
            thread_lines = std::max(thread_lines, schedule.thread_bytes / sizeof(CacheLine) + 1);
            n_computed += found.n_nodes;
        } else {
            nodes.push_back(node);
        }
        in_shared.forget_if_changed_by(graph.nodes[index - 1]);
        in_mask.forget_if_changed_by(graph.nodes[index - 1]);
    }

    if (const size_t needed = shared_lines + mask_lines + n_threads * thread_lines; needed > scratch_lines) {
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
    // llama.cpp can give the stock backend more threads than this plan has scratch memory for.
    if (thread >= plan.n_threads) return;
    CacheLine *shared = plan.scratch.get(), *mask = shared + plan.shared_lines;
    const Scratch scratch = {shared->bytes, mask->bytes, mask[plan.mask_lines + thread * plan.thread_lines].bytes};
    // ggml checks for an abort only between nodes. Attention over a large image takes long, so it checks between items.
    const bool long_running = step.operation.node->op == GGML_OP_FLASH_ATTN_EXT;
    const int64_t n_items = step.stage.count_items ? step.stage.count_items(step.operation, scratch) : step.stage.n_items;
    for (int64_t item; (item = step.next_item.fetch_add(1, std::memory_order_relaxed)) < n_items;) {
        if (long_running && plan.abort.requested()) return;
        step.stage.run(step.operation, scratch, item);
    }
}

}  // namespace lv
