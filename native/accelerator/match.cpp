#include "match.h"

#include <algorithm>
#include <initializer_list>

#include "ggml-backend.h"

namespace lv {
namespace {

// With fewer rows, packing the weights costs more than it saves.
constexpr int64_t min_float_rows = 12;

// The stock backend may have repacked a tensor into a layout of its own.
bool plain_rows(const ggml_tensor * tensor, std::initializer_list<ggml_type> types) {
    const ggml_tensor * owner = tensor->view_src ? tensor->view_src : tensor;
    return std::count(types.begin(), types.end(), tensor->type) && tensor->nb[0] == ggml_type_size(tensor->type) &&
           owner->buffer && ggml_backend_buffer_is_host(owner->buffer);
}

bool dense_floats(const ggml_tensor * tensor) {
    return plain_rows(tensor, {GGML_TYPE_F32}) && ggml_is_contiguous(tensor);
}

// Only weights are sure to outlive their node: the allocator may put a fused output over anything else.
bool is_weight(const ggml_tensor * tensor) {
    return tensor->buffer && ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// Walks along nodes that each feed only the next, and so need never be stored.
class Chain {
  public:
    Chain(const ggml_cgraph & graph, int first) : graph(graph), first(first), at(first) {}

    const ggml_tensor * last() const { return graph.nodes[at]; }
    int length() const { return at - first + 1; }

    // Takes an `op` with one row of weights, and gives that row.
    const float * take_row(ggml_op op) {
        const ggml_tensor * row = operand(op);
        return take_if(row && is_weight(row) && row->ne[0] == last()->ne[0] && ggml_nrows(row) == 1, row);
    }

    const float * take_residual() {
        const ggml_tensor * other = operand(GGML_OP_ADD);
        return take_if(other && ggml_are_same_shape(other, last()), other);
    }

    bool take_unary(ggml_unary_op op) {
        const ggml_tensor * node = next(GGML_OP_UNARY);
        return take_if(node && ggml_get_unary_op(node) == op, node);
    }

  private:
    const ggml_tensor * next(ggml_op op) const {
        const ggml_op pair[] = {last()->op, op};
        const bool fusable = at + 1 < graph.n_nodes && ggml_can_fuse(&graph, at, pair, 2);
        return fusable && dense_floats(graph.nodes[at + 1]) ? graph.nodes[at + 1] : nullptr;
    }

    const ggml_tensor * operand(ggml_op op) const {
        const ggml_tensor * node = next(op);
        const ggml_tensor * other = node ? node->src[node->src[0] == last()] : nullptr;
        return other && dense_floats(other) ? other : nullptr;
    }

    const float * take_if(bool wanted, const ggml_tensor * tensor) {
        at += wanted;
        return wanted ? static_cast<const float *>(tensor->data) : nullptr;
    }

    const ggml_cgraph & graph;
    int first, at;
};

void fuse_into(Matmul & matmul, Chain & chain) {
    constexpr float gelu = 1.5957691216f;  // 2 * sqrt(2 / pi)
    matmul.bias = chain.take_row(GGML_OP_ADD);
    if (chain.take_unary(GGML_UNARY_OP_GELU)) {
        matmul.linear = gelu;
        matmul.cubic = gelu * 0.044715f;
    } else if (chain.take_unary(GGML_UNARY_OP_GELU_QUICK)) {
        matmul.linear = 1.702f;
    } else if (chain.take_unary(GGML_UNARY_OP_SILU)) {
        matmul.linear = 1;
    } else {
        matmul.residual = chain.take_residual();
    }
    matmul.out = chain.last();
}

Match match_matmul(const Kernels & kernels, Chain chain) {
    const ggml_tensor *node = chain.last(), *weights = node->src[0], *input = node->src[1];
    if (!ggml_is_matrix(weights) || !weights->ne[0] || !dense_floats(node)) return {};

    Match found;
    if (plain_rows(weights, {GGML_TYPE_F16, GGML_TYPE_BF16}) && plain_rows(input, {GGML_TYPE_F32, weights->type})) {
        if (ggml_nrows(input) >= min_float_rows) found.schedule = kernels.float_matmul;
    } else if (plain_rows(weights, {GGML_TYPE_Q8_0}) && plain_rows(input, {GGML_TYPE_F32})) {
        found.schedule = kernels.q8_matmul;
    }
    if (!found.schedule) return {};
    found.operation.matmul = {weights, input, node};
    if (is_weight(weights)) fuse_into(found.operation.matmul, chain);
    found.n_nodes = chain.length();
    return found;
}

Match match_norm(const Kernels & kernels, Chain chain) {
    const ggml_tensor * node = chain.last();
    if (!plain_rows(node->src[0], {GGML_TYPE_F32}) || !dense_floats(node)) return {};

    Match found = {kernels.norm};
    const Norm alone = {node->src[0], node, ggml_get_op_params_f32(node, 0), node->op == GGML_OP_NORM};
    Norm & norm = found.operation.norm = alone;
    norm.scale = chain.take_row(GGML_OP_MUL);
    norm.shift = chain.take_row(GGML_OP_ADD);
    norm.out = chain.last();
    // Anywhere else, the output could lie across rows of the input that are still to be read.
    if (norm.out->data == node->data) found.n_nodes = chain.length();
    else norm = alone;
    return found;
}

bool is_plain_attention(const ggml_tensor * node) {
    const ggml_tensor *mask = node->src[3], *sinks = node->src[4];
    const float alibi = ggml_get_op_params_f32(node, 1), softcap = ggml_get_op_params_f32(node, 2);
    return plain_rows(node->src[0], {GGML_TYPE_F32}) && plain_rows(node->src[1], {GGML_TYPE_F16}) &&
           plain_rows(node->src[2], {GGML_TYPE_F16}) && dense_floats(node) && !sinks && !alibi && !softcap &&
           (!mask || (plain_rows(mask, {GGML_TYPE_F16}) && mask->ne[2] == 1)) &&
           node->src[1]->ne[2] == node->src[2]->ne[2] && node->src[1]->ne[3] == node->src[2]->ne[3];
}

bool is_cast_to_half(const ggml_tensor * node) {
    return plain_rows(node->src[0], {GGML_TYPE_F32}) && plain_rows(node, {GGML_TYPE_F16}) &&
           ggml_are_same_shape(node, node->src[0]);
}

}  // namespace

Match match(const Kernels & kernels, const ggml_cgraph & graph, int index) {
    const ggml_tensor * node = graph.nodes[index];
    if (!(node->flags & GGML_TENSOR_FLAG_COMPUTE) || ggml_is_empty(node)) return {};
    switch (node->op) {
        case GGML_OP_MUL_MAT: return match_matmul(kernels, {graph, index});
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM: return match_norm(kernels, {graph, index});
        case GGML_OP_FLASH_ATTN_EXT: return {is_plain_attention(node) ? kernels.attention : nullptr};
        case GGML_OP_CPY: return {is_cast_to_half(node) ? kernels.cast : nullptr};
        default: return {};
    }
}

}  // namespace lv
