// Computes random graphs with the accelerator and with the stock backend, and prints how far they differ.
// Usage: compare LIBRARY_DIR KERNELS OPERATION FIRST_SEED N_SEEDS
// Each line has the seed, the worst row's relative error, and the operations our kernels took and should have.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "accelerator.h"
#include "ggml-cpu.h"

namespace {

// Every tensor gets an allocation of its own exact size, so that the sanitizer sees any overrun.
struct Case {
    std::mt19937 random;
    ggml_context * ctx = ggml_init({1 << 20, nullptr, true});
    std::vector<ggml_backend_buffer_t> buffers;
    int n_expected = 0;

    explicit Case(int seed) : random(seed) {}
    ~Case() {
        for (auto buffer : buffers) {
            std::free(ggml_backend_buffer_get_base(buffer));
            ggml_backend_buffer_free(buffer);
        }
        ggml_free(ctx);
    }

    int between(int low, int high) { return low + random() % (high - low + 1); }
    bool chance(int in) { return random() % in == 0; }

    ggml_tensor * allocate(ggml_tensor * tensor) {
        void * data = nullptr;
        if (posix_memalign(&data, 32, ggml_nbytes(tensor))) std::abort();
        buffers.push_back(ggml_backend_cpu_buffer_from_ptr(data, ggml_nbytes(tensor)));
        if (!tensor->op) ggml_backend_buffer_set_usage(buffers.back(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_backend_tensor_alloc(buffers.back(), tensor, data);
        return tensor;
    }

    // Random values. With `gaps`, the rows may lie apart and the middle dimensions be swapped in memory.
    ggml_tensor * noise(ggml_type type, std::vector<int64_t> ne, bool gaps = false, float spread = 1) {
        ne.resize(4, 1);
        const bool swapped = gaps && ne[2] > 1 && chance(2);
        const int64_t padding = gaps ? between(0, 3) * ggml_blck_size(type) : 0;
        ggml_tensor * whole = allocate(ggml_new_tensor_4d(ctx, type, ne[0] + padding, ne[1 + swapped], ne[2 - swapped], ne[3]));
        std::vector<float> values(ggml_nelements(whole));
        std::uniform_real_distribution<float> uniform(-spread, spread);
        for (float & value : values) value = uniform(random);
        ggml_quantize_chunk(type, values.data(), whole->data, 0, ggml_nrows(whole), whole->ne[0], nullptr);
        if (!gaps) return whole;
        ggml_tensor * view = ggml_view_4d(ctx, whole, ne[0], whole->ne[1], whole->ne[2], ne[3], whole->nb[1], whole->nb[2], whole->nb[3], 0);
        return swapped ? ggml_permute(ctx, view, 0, 2, 1, 3) : view;
    }

    ggml_tensor * counted(ggml_tensor * node) {
        n_expected++;
        return node;
    }
};

ggml_tensor * matmul(Case & c, ggml_type type, int64_t depth, int min_rows) {
    const int64_t columns = c.between(8, 150), planes = c.between(1, 2);
    ggml_tensor * input = c.noise(GGML_TYPE_F32, {depth, c.between(min_rows, c.chance(4) ? 130 : 20), planes}, true);
    ggml_tensor * outs[2];
    // Two on one input, as queries and keys are: the second reuses the first one's copy.
    for (auto & out : outs) {
        out = c.counted(ggml_mul_mat(c.ctx, c.noise(type, {depth, columns}, true, 4 / std::sqrt(depth)), input));
        if (c.chance(2)) out = c.counted(ggml_add(c.ctx, out, c.noise(GGML_TYPE_F32, {columns})));
        switch (c.between(0, 4)) {
            case 0: out = c.counted(ggml_gelu(c.ctx, out)); break;
            case 1: out = c.counted(ggml_gelu_quick(c.ctx, out)); break;
            case 2: out = c.counted(ggml_silu(c.ctx, out)); break;
            case 3: out = c.counted(ggml_add(c.ctx, c.noise(GGML_TYPE_F32, {columns, input->ne[1], planes}), out)); break;
        }
    }
    return ggml_concat(c.ctx, outs[0], outs[1], 0);
}

ggml_tensor * attention(Case & c) {
    const int64_t key_size = c.between(1, c.chance(5) ? 260 : 80), value_size = c.chance(2) ? key_size + 7 : c.between(8, 140);
    const int64_t n_queries = c.between(1, c.chance(2) ? 60 : 4), kv_heads = c.between(1, 2), slices = c.between(1, 2);
    const int64_t n_cells = c.between(1, 200);
    const bool listed = c.chance(3), masked = listed || c.chance(2);
    const int64_t n_keys = listed ? c.between(1, n_cells) : n_cells;
    ggml_tensor * q = c.noise(GGML_TYPE_F32, {key_size, n_queries, kv_heads * c.between(1, 3), slices}, true, 3);
    ggml_tensor * k = c.noise(GGML_TYPE_F16, {key_size, n_cells, kv_heads, listed ? 1 : slices}, true);
    ggml_tensor * v = c.noise(GGML_TYPE_F16, {value_size, n_cells, kv_heads, listed ? 1 : slices}, true);
    ggml_tensor * mask = masked ? c.noise(GGML_TYPE_F16, {n_keys, n_queries, 1, slices}, false, c.between(0, 1)) : nullptr;
    ggml_tensor * cells = listed ? c.allocate(ggml_new_tensor_2d(c.ctx, GGML_TYPE_I32, n_keys, slices)) : nullptr;

    for (int64_t slice = 0; masked && slice < slices; slice++) {
        // Each query sees one stretch of keys, which may be empty. Listed cells end in padding.
        const int first = c.between(0, n_keys - 1), n_listed = listed ? c.between(1, n_keys) : n_keys;
        for (int64_t key = 0; listed && key < n_keys; key++) {
            static_cast<int32_t *>(cells->data)[slice * n_keys + key] = key < n_listed ? c.between(0, n_cells - 1) : -1;
        }
        for (int64_t query = 0; query < n_queries; query++) {
            const int end = std::min(n_listed, c.chance(2) ? c.between(first, n_keys) : int(n_keys));
            auto * row = static_cast<ggml_fp16_t *>(mask->data) + (slice * n_queries + query) * n_keys;
            for (int key = 0; key < n_keys; key++) {
                if (key < first || key >= end) row[key] = ggml_fp32_to_fp16(-INFINITY);
            }
        }
    }
    const float scale = 1 / std::sqrt(key_size);
    return c.counted(listed ? ggml_flash_attn_ext_rows(c.ctx, q, k, v, mask, cells, scale, 0, 0)
                            : ggml_flash_attn_ext(c.ctx, q, k, v, mask, scale, 0, 0));
}

ggml_tensor * any_rows(Case & c) {
    return c.noise(GGML_TYPE_F32, {c.between(2, 900), c.between(1, 30), c.between(1, 3), c.between(1, 2)}, true, 9);
}

ggml_tensor * norm(Case & c) {
    ggml_tensor * first = c.allocate(c.counted((c.chance(2) ? ggml_norm : ggml_rms_norm)(c.ctx, any_rows(c), 1e-5f)));
    ggml_tensor * out = first;
    for (auto follow : {ggml_mul, ggml_add}) {
        if (c.chance(3)) continue;
        out = c.counted(follow(c.ctx, out, c.noise(GGML_TYPE_F32, {out->ne[0]})));
        ggml_backend_tensor_alloc(first->buffer, out, first->data);  // in place, as ggml's allocator has it
    }
    return out;
}

const std::map<std::string, ggml_tensor * (*)(Case &)> operations = {
    {"f16", [](Case & c) { return matmul(c, GGML_TYPE_F16, c.between(1, c.chance(4) ? 3300 : 200), 12); }},
    {"bf16", [](Case & c) { return matmul(c, GGML_TYPE_BF16, c.between(1, c.chance(4) ? 3300 : 200), 12); }},
    {"q8", [](Case & c) { return matmul(c, GGML_TYPE_Q8_0, 32 * c.between(1, 40), 1); }},
    {"attention", attention},
    {"norm", norm},
    {"cast", [](Case & c) { return ggml_cast(c.ctx, c.counted(ggml_cast(c.ctx, any_rows(c), GGML_TYPE_F16)), GGML_TYPE_F32); }},
};

std::vector<float> compute(ggml_backend_t backend, ggml_cgraph * graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor * node = ggml_graph_node(graph, i);
        if (!node->view_src) ggml_backend_tensor_memset(node, 0xFF, 0, ggml_nbytes(node));  // NaN
    }
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) std::abort();
    const ggml_tensor * out = ggml_graph_node(graph, -1);
    return {static_cast<float *>(out->data), static_cast<float *>(out->data) + ggml_nelements(out)};
}

double worst_row_error(const std::vector<float> & ours, const std::vector<float> & stock, size_t width) {
    double worst = 0;
    for (size_t row = 0; row < stock.size(); row += width) {
        double error = 0, size = 1e-20;
        for (size_t i = row; i < row + width; i++) {
            error += std::pow(ours[i] - stock[i], 2);
            size += std::pow(stock[i], 2);
        }
        if (std::isnan(error)) return INFINITY;
        worst = std::max(worst, std::sqrt(error / size));
    }
    return worst;
}

template <typename Function>
Function * stock_function(ggml_backend_t stock, const char * name) {
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(stock));
    return reinterpret_cast<Function *>(ggml_backend_reg_get_proc_address(cpu, name));
}

}  // namespace

int main(int, char ** argv) {
    ggml_backend_load_all_from_path(argv[1]);
    ggml_backend_t stock = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
    stock_function<decltype(ggml_backend_cpu_set_n_threads)>(stock, "ggml_backend_set_n_threads")(stock, 1);

    for (int seed = std::atoi(argv[4]); seed < std::atoi(argv[4]) + std::atoi(argv[5]); seed++) {
        Case c(seed);
        ggml_tensor * out = operations.at(argv[3])(c);
        ggml_cgraph * graph = ggml_new_graph(c.ctx);
        ggml_build_forward_expand(graph, out);
        for (ggml_tensor * t = ggml_get_first_tensor(c.ctx); t; t = ggml_get_next_tensor(c.ctx, t)) {
            if (t->view_src) ggml_backend_view_init(t);
            else if (!t->data) c.allocate(t);
        }

        const int n_threads = c.between(1, 5);
        ggml_backend_dev_t device = lv_accelerator_new(argv[2], nullptr, n_threads, [](void *) { return false; }, nullptr);
        ggml_backend_t ours = ggml_backend_dev_init(device, nullptr);
        const double error = worst_row_error(compute(ours, graph), compute(stock, graph), out->ne[0]);
        std::printf("%d %g %d %d\n", seed, error, int(lv_accelerator_operations(device)), c.n_expected);
        ggml_backend_free(ours);
        lv_accelerator_free(device);
    }
    ggml_backend_free(stock);
}
