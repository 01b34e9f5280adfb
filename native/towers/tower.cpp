#include "tower.h"

#include <new>
#include <stdexcept>

#include "cpu_backend.h"
#include "exception_guard.h"

namespace {

constexpr size_t max_nodes_per_weight = 8;

template <typename Pointer>
Pointer require(Pointer pointer, const char * otherwise) {
    if (!pointer) throw std::runtime_error(otherwise);
    return pointer;
}

ggml_context_ptr new_context(size_t n_bytes) { return ggml_context_ptr(ggml_init({n_bytes, nullptr, true})); }

ggml_backend_ptr started(ggml_backend_t backend) { return ggml_backend_ptr(require(backend, "the device did not start")); }

}  // namespace

lv_tower::lv_tower(const lv_weight * listed, int32_t n_weights, lv_tower_placement placement, lv_tower_settings settings)
    : settings(settings), max_nodes(max_nodes_per_weight * n_weights), weights(new_context(n_weights * ggml_tensor_overhead())) {
    if (placement.device) backends.push_back(started(ggml_backend_dev_init(placement.device, nullptr)));
    // The accelerator is a whole CPU backend, so it needs no other behind it.
    if (!placement.device || ggml_backend_dev_type(placement.device) != GGML_BACKEND_DEVICE_TYPE_CPU) {
        backends.push_back(started(lv::new_cpu_backend(placement.pool, placement.n_threads, placement.should_abort, placement.abort_data)));
    }

    for (const lv_weight * one = listed; one < listed + n_weights; one++) {
        ggml_set_name(ggml_new_tensor_2d(weights.get(), one->type, one->row_length, one->n_rows), one->name);
    }
    weight_memory.reset(ggml_backend_alloc_ctx_tensors(weights.get(), backends[0].get()));
    if (!weight_memory) throw std::bad_alloc();
    ggml_backend_buffer_set_usage(weight_memory.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    std::vector<ggml_backend_t> pointers;
    for (const ggml_backend_ptr & backend : backends) pointers.push_back(backend.get());
    scheduler.reset(ggml_backend_sched_new(pointers.data(), nullptr, int(pointers.size()), max_nodes, false, true));
}

bool lv_tower::has(const std::string & name) const { return ggml_get_tensor(weights.get(), name.c_str()); }

ggml_tensor * lv_tower::weight(const std::string & name) const {
    return require(ggml_get_tensor(weights.get(), name.c_str()), ("the tower has no " + name).c_str());
}

bool lv_tower::supports(const ggml_tensor * node) const { return ggml_backend_supports_op(backends[0].get(), node); }

void lv_tower::run(const Build & build, const std::vector<Input> & inputs, float * results, size_t n_floats) {
    const ggml_context_ptr context = new_context(max_nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(max_nodes, false));
    std::vector<ggml_tensor *> tensors;
    for (const Input & input : inputs) {
        ggml_set_input(tensors.emplace_back(ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, input.row_length, input.n_rows)));
    }
    ggml_tensor * output = build(context.get(), tensors);
    ggml_set_output(output);
    if (ggml_nbytes(output) != n_floats * sizeof(float)) throw std::invalid_argument("the output has another size");
    ggml_cgraph * graph = ggml_new_graph_custom(context.get(), max_nodes, false);
    ggml_build_forward_expand(graph, output);

    ggml_backend_sched_reset(scheduler.get());
    if (!ggml_backend_sched_alloc_graph(scheduler.get(), graph)) throw std::bad_alloc();
    for (size_t i = 0; i < inputs.size(); i++) ggml_backend_tensor_set(tensors[i], inputs[i].values, 0, ggml_nbytes(tensors[i]));
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler.get(), graph);
    if (status == GGML_STATUS_ALLOC_FAILED) throw std::bad_alloc();
    if (status != GGML_STATUS_SUCCESS) throw std::runtime_error(ggml_status_to_string(status));
    ggml_backend_tensor_get(output, results, 0, ggml_nbytes(output));
}

lv_tower * lv_tower_new(const lv_weight * weights, int32_t n_weights, lv_tower_placement placement, lv_tower_settings settings) {
    return lv::guarded<lv_tower *>(nullptr, [&] { return new lv_tower(weights, n_weights, placement, settings); });
}

bool lv_tower_set_weight(lv_tower * tower, const char * name, const void * data, size_t size) {
    return lv::guarded(false, [&] {
        ggml_tensor * weight = tower->weight(name);
        if (size != ggml_nbytes(weight)) throw std::invalid_argument(std::string(name) + " has another size");
        ggml_backend_tensor_set(weight, data, 0, size);
        return true;
    });
}

void lv_tower_free(lv_tower * tower) { delete tower; }
