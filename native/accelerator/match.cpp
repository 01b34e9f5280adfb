#include "match.h"

#include <algorithm>
#include <initializer_list>

#include "ggml-backend.h"

namespace lv {
namespace {

// With fewer rows, packing the weights costs more than it saves.
constexpr int64_t min_float_matmul_rows = 12, min_int8_rows = 128;

constexpr float gelu_slope = 1.5957691216f;  // 2 * sqrt(2 / pi)
constexpr Activation gelu = {gelu_slope, gelu_slope * 0.044715f}, quick_gelu = {1.702f};
// This is fitted to the GELU that is defined by erf, and stays within 4e-5 of it.
constexpr Activation exact_gelu = {1.5950687f, 0.07396966f, -0.00069751f};

Activation activation_of(const ggml_tensor * node) {
    if (node->op == GGML_OP_GLU) {
        const ggml_glu_op op = ggml_get_glu_op(node);
        return op == GGML_GLU_OP_GEGLU ? gelu : op == GGML_GLU_OP_GEGLU_QUICK ? quick_gelu : op == GGML_GLU_OP_SWIGLU ? silu : Activation{};
    }
    switch (ggml_get_unary_op(node)) {
        case GGML_UNARY_OP_GELU: return gelu;
        case GGML_UNARY_OP_GELU_ERF: return exact_gelu;
        case GGML_UNARY_OP_GELU_QUICK: return quick_gelu;
        case GGML_UNARY_OP_SILU: return silu;
        default: return {};
    }
}

bool overlap(const ggml_tensor * a, const ggml_tensor * b) {
    const auto *first = static_cast<const char *>(a->data), *second = static_cast<const char *>(b->data);
    return first < second + ggml_nbytes(b) && second < first + ggml_nbytes(a);
}

// Also requires a host buffer, which excludes weights that the stock backend has repacked.
bool has_contiguous_rows(const ggml_tensor * tensor, std::initializer_list<ggml_type> types) {
    const ggml_tensor * owner = tensor->view_src ? tensor->view_src : tensor;
    return std::count(types.begin(), types.end(), tensor->type) && tensor->nb[0] == ggml_type_size(tensor->type) &&
           owner->buffer && ggml_backend_buffer_is_host(owner->buffer);
}

bool is_contiguous_f32(const ggml_tensor * tensor) {
    return has_contiguous_rows(tensor, {GGML_TYPE_F32}) && ggml_is_contiguous(tensor);
}

// Only weights are safe to read in a fused operation: the allocator may reuse any other tensor's memory for the output.
bool is_weight(const ggml_tensor * tensor) {
    return tensor->buffer && ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// A run of nodes to fuse. Each feeds only the next, so only the last one's output is stored.
class Fusion {
  public:
    Fusion(const ggml_cgraph & graph, int first) : graph(graph), first(first), at(first) {}

    const ggml_tensor * last() const { return graph.nodes[at]; }
    int length() const { return at - first + 1; }

    // Fuses the next node if it is an `op` with one row of weights, and returns that row.
    const float * fuse_row(ggml_op op) {
        const ggml_tensor * row = operand(op);
        return fuse_if(row && is_weight(row) && row->ne[0] == last()->ne[0] && ggml_nrows(row) == 1, row);
    }

    const float * fuse_residual() {
        const ggml_tensor * other = operand(GGML_OP_ADD);
        return fuse_if(other && ggml_are_same_shape(other, last()), other);
    }

    const Range * fuse_clamp() {
        const ggml_tensor * node = next(GGML_OP_CLAMP);
        return fuse_if(node, node) ? reinterpret_cast<const Range *>(node->op_params) : nullptr;
    }

    bool fuse_activation() {
        const ggml_tensor * node = next(GGML_OP_UNARY);
        return fuse_if(node && activation_of(node).linear, node);
    }

    bool fuse_silu() {
        const ggml_tensor * node = next(GGML_OP_UNARY);
        return fuse_if(node && ggml_get_unary_op(node) == GGML_UNARY_OP_SILU, node);
    }

    // Fuses a multiplication by a number, and returns that number, or 1.
    float fuse_factor() {
        const ggml_tensor * node = next(GGML_OP_SCALE);
        return fuse_if(node && ggml_get_op_params_f32(node, 1) == 0, node) ? ggml_get_op_params_f32(node, 0) : 1;
    }

    // Fuses a gated linear unit, and returns its gate. Partial sums go to the output, so the gate must lie elsewhere.
    const float * fuse_gate() {
        const ggml_tensor *node = next(GGML_OP_GLU), *gate = operand(GGML_OP_GLU);
        return fuse_if(gate && gate == node->src[0] && gate != last() && activation_of(node).linear && !overlap(gate, node), gate);
    }

  private:
    const ggml_tensor * next(ggml_op op) const {
        const ggml_op pair[] = {last()->op, op};
        const bool fusable = at + 1 < graph.n_nodes && ggml_can_fuse(&graph, at, pair, 2);
        return fusable && is_contiguous_f32(graph.nodes[at + 1]) ? graph.nodes[at + 1] : nullptr;
    }

    const ggml_tensor * operand(ggml_op op) const {
        const ggml_tensor * node = next(op);
        const ggml_tensor * other = node ? node->src[node->src[0] == last()] : nullptr;
        return other && is_contiguous_f32(other) ? other : nullptr;
    }

    const float * fuse_if(bool wanted, const ggml_tensor * tensor) {
        at += wanted;
        return wanted ? static_cast<const float *>(tensor->data) : nullptr;
    }

    const ggml_cgraph & graph;
    int first, at;
};

void fuse_epilogue(Matmul & matmul, Fusion & fusion) {
    matmul.bias = fusion.fuse_row(GGML_OP_ADD);
    matmul.range = fusion.fuse_clamp();
    matmul.gate = fusion.fuse_gate();
    if (matmul.gate || fusion.fuse_activation()) matmul.activation = activation_of(fusion.last());
    else if (!matmul.range) matmul.residual = fusion.fuse_residual();  // the sums start from the residual
    matmul.out = fusion.last();
}

int64_t min_block_rows(const Kernels & kernels, ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q4_0: case GGML_TYPE_Q5_0: case GGML_TYPE_Q8_0: case GGML_TYPE_Q4_K:
        case GGML_TYPE_IQ4_NL: case GGML_TYPE_IQ4_XS: case GGML_TYPE_MXFP4: return 1;
        case GGML_TYPE_Q5_K: case GGML_TYPE_Q6_K: return kernels.min_q5_q6_rows;
        case GGML_TYPE_IQ1_S: case GGML_TYPE_IQ1_M: case GGML_TYPE_IQ2_XXS: case GGML_TYPE_IQ2_XS: case GGML_TYPE_IQ2_S:
        case GGML_TYPE_IQ3_XXS: case GGML_TYPE_IQ3_S: return kernels.min_converted_rows;
        default: return INT64_MAX;
    }
}

// `n_rows` is how many rows of the input share a matrix of weights.
Kernel block_kernel(const Kernels & kernels, const ggml_tensor * weights, const ggml_tensor * input, int64_t n_rows) {
    const bool is_readable = has_contiguous_rows(weights, {weights->type}) && has_contiguous_rows(input, {GGML_TYPE_F32});
    return is_readable && n_rows >= min_block_rows(kernels, weights->type) ? kernels.block_matmul : nullptr;
}

Kernel matmul_kernel(const Kernels & kernels, bool int8, const ggml_tensor * weights, const ggml_tensor * input) {
    const bool f32_input = has_contiguous_rows(input, {GGML_TYPE_F32});
    if (int8 && f32_input && ggml_nrows(input) >= min_int8_rows && is_weight(weights) &&
        has_contiguous_rows(weights, {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0})) return kernels.int8_matmul;
    if (has_contiguous_rows(weights, {GGML_TYPE_F16, GGML_TYPE_BF16}) && ggml_nrows(input) >= min_float_matmul_rows &&
        has_contiguous_rows(input, {GGML_TYPE_F32, weights->type})) return kernels.float_matmul;
    return block_kernel(kernels, weights, input, ggml_nrows(input));
}

Match match_matmul(const Kernels & kernels, bool int8, Fusion fusion) {
    const ggml_tensor *node = fusion.last(), *weights = node->src[0], *input = node->src[1];
    if (!ggml_is_matrix(weights) || !weights->ne[0] || !is_contiguous_f32(node)) return {};

    Match found = {matmul_kernel(kernels, int8, weights, input)};
    if (!found.schedule) return {};
    found.operation.matmul = {weights, input, node};
    if (is_weight(weights)) fuse_epilogue(found.operation.matmul, fusion);
    found.n_nodes = fusion.length();
    return found;
}

Match match_experts(const Kernels & kernels, Fusion fusion) {
    const ggml_tensor *node = fusion.last(), *weights = node->src[0], *input = node->src[1], *experts = node->src[2];
    if (!weights->ne[0] || !is_weight(weights) || !is_contiguous_f32(node) || !has_contiguous_rows(experts, {GGML_TYPE_I32})) return {};

    const int64_t n_tokens = experts->ne[1], rows_per_expert = ggml_nelements(experts) / weights->ne[2];
    // Some types go to the stock kernels if they have a single row. A batch of several tokens counts as at least two.
    Match found = {block_kernel(kernels, weights, input, std::max(rows_per_expert, std::min<int64_t>(n_tokens, 2)))};
    if (!found.schedule) return {};
    Matmul & matmul = found.operation.matmul = {weights, input, node, experts};
    // The experts' numbers are read while the output is written, so they must lie elsewhere.
    if (const float * gate = fusion.fuse_gate(); gate && !overlap(fusion.last(), experts)) {
        matmul.gate = gate;
        matmul.out = fusion.last();
        matmul.activation = activation_of(matmul.out);
        found.n_nodes = fusion.length();
    }
    return found;
}

// A mixture ends by multiplying each expert's output by its weight. Then come a view of each, and a chain of sums.
Match match_expert_sum(const Kernels & kernels, const ggml_cgraph & graph, int first) {
    const ggml_tensor *product = graph.nodes[first], *outputs = product->src[0], *weights = product->src[1];
    const int64_t n_used = product->ne[1];
    if (outputs->op != GGML_OP_MUL_MAT_ID || n_used < 2 || first + 2 * n_used > graph.n_nodes) return {};
    if (!is_contiguous_f32(outputs) || !is_contiguous_f32(weights) || weights->ne[0] != 1 || ggml_nrows(weights) != ggml_nrows(outputs)) return {};
    if (!ggml_node_has_n_uses(&graph, first, int(n_used))) return {};

    const ggml_tensor * sum = nullptr;
    for (int i = 0; i < n_used; i++) {
        const int view_at = first + 1 + i, add_at = first + int(n_used) + i;
        const ggml_tensor *view = graph.nodes[view_at], *add = graph.nodes[add_at];
        const bool is_one_expert = view->op == GGML_OP_VIEW && view->view_src == product && view->view_offs == i * product->nb[1] &&
                                   view->ne[0] == product->ne[0] && ggml_nrows(view) == product->ne[2] && view->nb[1] == product->nb[2];
        if (!is_one_expert || ggml_node_get_use_count(&graph, view_at) != 1) return {};
        if (i && (add->op != GGML_OP_ADD || add->src[0] != sum || add->src[1] != view)) return {};
        if (i && i + 1 < n_used && !ggml_node_has_n_uses(&graph, add_at, 1)) return {};
        sum = i ? add : view;
    }
    if (!is_contiguous_f32(sum) || overlap(sum, outputs)) return {};
    return {kernels.expert_sum, {}, 2 * int(n_used)};
}

// A short convolution's input is its state followed by the new tokens, which are transposed on the way.
bool is_convolution_input(const ggml_tensor * node) {
    const ggml_tensor * tokens = node->src[1];
    return ggml_get_op_params_i32(node, 0) == 0 && node->ne[3] == 1 && is_contiguous_f32(node) &&
           has_contiguous_rows(node->src[0], {GGML_TYPE_F32}) && tokens->op == GGML_OP_TRANSPOSE &&
           has_contiguous_rows(tokens->src[0], {GGML_TYPE_F32});
}

Match match_convolution(const Kernels & kernels, Fusion fusion) {
    const ggml_tensor * node = fusion.last();
    if (!is_contiguous_f32(node->src[0]) || !is_contiguous_f32(node->src[1]) || !is_contiguous_f32(node)) return {};
    // As for a norm, the output must stay at the node's own address.
    return {kernels.convolution, {}, fusion.fuse_silu() && fusion.last()->data == node->data ? 2 : 1};
}

// The kernel takes one gate for each head, and keeps only the last state.
bool is_supported_delta_net(const ggml_tensor * node) {
    const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *gates = node->src[3];
    const auto is_readable = [](const ggml_tensor * source) { return has_contiguous_rows(source, {GGML_TYPE_F32}); };
    return std::all_of(node->src, node->src + 6, is_readable) && is_contiguous_f32(node) && ggml_get_op_params_i32(node, 0) == 1 &&
           gates->ne[0] == 1 && v->ne[0] % delta_net_step == 0 && ggml_are_same_shape(q, k) && q->ne[0] == v->ne[0] && q->ne[3] == v->ne[3];
}

Match match_norm(const Kernels & kernels, Fusion fusion) {
    const ggml_tensor * node = fusion.last();
    if (!has_contiguous_rows(node->src[0], {GGML_TYPE_F32}) || !is_contiguous_f32(node)) return {};

    Match found = {kernels.norm};
    const Norm unfused = {node->src[0], node, ggml_get_op_params_f32(node, 0), node->op == GGML_OP_NORM};
    Norm & norm = found.operation.norm = unfused;
    norm.factor = fusion.fuse_factor();
    norm.scale = fusion.fuse_row(GGML_OP_MUL);
    norm.shift = fusion.fuse_row(GGML_OP_ADD);
    norm.out = fusion.last();
    // Fuse only if the output stays at the norm's own address. Elsewhere it could overwrite input rows not yet read.
    if (norm.out->data == node->data) found.n_nodes = fusion.length();
    else norm = unfused;
    return found;
}

bool is_supported_attention(const ggml_tensor * node, bool int8) {
    const ggml_tensor *mask = node->src[3], *sinks = node->src[4];
    const float alibi = ggml_get_op_params_f32(node, 1), softcap = ggml_get_op_params_f32(node, 2);
    // Only a KV cache is quantised, and only an encoder runs in int8.
    const ggml_type type = node->src[1]->type == GGML_TYPE_Q8_0 && !int8 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
    return has_contiguous_rows(node->src[0], {GGML_TYPE_F32}) && has_contiguous_rows(node->src[1], {type}) &&
           has_contiguous_rows(node->src[2], {type}) && is_contiguous_f32(node) && !sinks && !alibi && !softcap &&
           (!mask || (has_contiguous_rows(mask, {GGML_TYPE_F16}) && mask->ne[2] == 1)) &&
           node->src[1]->ne[2] == node->src[2]->ne[2] && node->src[1]->ne[3] == node->src[2]->ne[3];
}

bool is_cast_to_f16(const ggml_tensor * node) {
    return has_contiguous_rows(node->src[0], {GGML_TYPE_F32}) && has_contiguous_rows(node, {GGML_TYPE_F16}) &&
           ggml_are_same_shape(node, node->src[0]);
}

}  // namespace

Match match(const Kernels & kernels, bool int8, const ggml_cgraph & graph, int index) {
    const ggml_tensor * node = graph.nodes[index];
    if (!(node->flags & GGML_TENSOR_FLAG_COMPUTE) || ggml_is_empty(node)) return {};
    switch (node->op) {
        case GGML_OP_MUL_MAT: return match_matmul(kernels, int8, {graph, index});
        case GGML_OP_MUL_MAT_ID: return match_experts(kernels, {graph, index});
        case GGML_OP_MUL: return match_expert_sum(kernels, graph, index);
        case GGML_OP_CONCAT: return {is_convolution_input(node) ? kernels.convolution_input : nullptr};
        case GGML_OP_SSM_CONV: return match_convolution(kernels, {graph, index});
        case GGML_OP_GATED_DELTA_NET: return {is_supported_delta_net(node) ? kernels.delta_net : nullptr};
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM: return match_norm(kernels, {graph, index});
        case GGML_OP_FLASH_ATTN_EXT: return {!is_supported_attention(node, int8) ? nullptr : int8 ? kernels.int8_attention : kernels.attention};
        case GGML_OP_CPY: return {is_cast_to_f16(node) ? kernels.cast : nullptr};
        default: return {};
    }
}

}  // namespace lv
