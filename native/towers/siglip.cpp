// SigLIP's image tower and text tower. They are one graph, which differs only in how it begins and how it pools.

#include "exception_guard.h"
#include "layers.h"

namespace {

ggml_tensor * attention(const lv::Layers & layers, const std::string & block, ggml_tensor * queries, ggml_tensor * x) {
    ggml_tensor *q = layers.linear(block + ".attn_q", queries), *k = layers.linear(block + ".attn_k", x), *v = layers.linear(block + ".attn_v", x);
    return layers.linear(block + ".attn_out", layers.mix(q, k, v));
}

ggml_tensor * feed_forward(const lv::Layers & layers, const std::string & block, ggml_tensor * x) {
    return ggml_add(layers.context, layers.mlp(block, x, ggml_gelu), x);
}

ggml_tensor * block(const lv::Layers & layers, const std::string & name, ggml_tensor * x) {
    ggml_tensor * normed = layers.norm(name + ".attn_norm", x);
    return feed_forward(layers, name, ggml_add(layers.context, attention(layers, name, normed, normed), x));
}

// The image tower pools by attention, with a learned query.
ggml_tensor * pool_by_attention(const lv::Layers & layers, ggml_tensor * x) {
    ggml_tensor * probes = ggml_repeat_4d(layers.context, layers.tower.weight("pool.probe"), x->ne[0], layers.n_inputs, 1, 1);
    return feed_forward(layers, "pool", attention(layers, "pool", probes, x));
}

// The text tower takes each input's last position, even though that is usually padding.
ggml_tensor * pool_last_position(const lv::Layers & layers, ggml_tensor * x) {
    const size_t input_bytes = ggml_nbytes(x) / layers.n_inputs;
    ggml_tensor * last = ggml_view_2d(layers.context, x, x->ne[0], layers.n_inputs, input_bytes, input_bytes - x->nb[1]);
    return layers.linear("output", ggml_cont(layers.context, last));
}

ggml_tensor * build(const lv::Layers & layers, ggml_tensor * x) {
    const bool takes_patches = layers.tower.has("patch_embd.weight");
    if (takes_patches) x = layers.linear("patch_embd", x);
    x = ggml_add(layers.context, x, layers.tower.weight("position_embd.weight"));
    for (int32_t index = 0; index < layers.tower.settings.n_layers; index++) x = block(layers, "blk." + std::to_string(index), x);
    x = layers.norm("output_norm", x);
    return takes_patches ? pool_by_attention(layers, x) : pool_last_position(layers, x);
}

}  // namespace

bool lv_tower_run_siglip(lv_tower * tower, const float * inputs, int32_t n_inputs, int32_t n_positions, int32_t row_length,
                         float * embeddings, size_t n_floats) {
    return lv::guarded(false, [&] {
        const auto build_graph = [&](ggml_context * context, const std::vector<ggml_tensor *> & given) { return build({*tower, context, n_inputs}, given[0]); };
        tower->run(build_graph, {{inputs, row_length, int64_t(n_inputs) * n_positions}}, embeddings, n_floats);
        return true;
    });
}
