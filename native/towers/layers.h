// The layers of a transformer encoder, as ggml nodes. Each finds its weights by a name such as "blk.3.ffn_up".
// Activations are matrices with a row for each position of each input, so that a whole batch shares every matmul.
#pragma once

#include <cmath>
#include <string>

#include "tower.h"

namespace lv {

struct Layers {
    const lv_tower & tower;
    ggml_context * context;
    int64_t n_inputs;

    ggml_tensor * linear(const std::string & name, ggml_tensor * x) const {
        x = multiply(tower.weight(name + ".weight"), x);
        return tower.has(name + ".bias") ? ggml_add(context, x, tower.weight(name + ".bias")) : x;
    }

    ggml_tensor * norm(const std::string & name, ggml_tensor * x) const {
        x = ggml_mul(context, ggml_norm(context, x, tower.settings.epsilon), tower.weight(name + ".weight"));
        return ggml_add(context, x, tower.weight(name + ".bias"));
    }

    // Attention without its projections. Each input's rows of `queries` attend to that input's rows of `keys`.
    ggml_tensor * mix(ggml_tensor * queries, ggml_tensor * keys, ggml_tensor * values) const {
        ggml_tensor *q = heads(queries), *k = heads(keys), *v = heads(values);
        const float scale = 1 / std::sqrt(float(q->ne[0]));
        ggml_tensor * mixed = ggml_flash_attn_ext(context, q, ggml_cast(context, k, GGML_TYPE_F16),
                                                  ggml_cast(context, v, GGML_TYPE_F16), nullptr, scale, 0, 0);
        ggml_prec_set_acc(mixed, GGML_PREC_F32);
        if (!tower.settings.flash_attention || !tower.supports(mixed)) {
            ggml_tensor * shares = ggml_soft_max_ext(context, multiply(k, q), nullptr, scale, 0);
            mixed = multiply(ggml_cont(context, ggml_transpose(context, v)), shares);
            mixed = ggml_cont(context, ggml_permute(context, mixed, 0, 2, 1, 3));
        }
        return ggml_reshape_2d(context, mixed, queries->ne[0], queries->ne[1]);
    }

    // A block's second norm, and its feed-forward network.
    ggml_tensor * mlp(const std::string & block, ggml_tensor * x, decltype(ggml_gelu) activation) const {
        return linear(block + ".ffn_down", activation(context, linear(block + ".ffn_up", norm(block + ".ffn_norm", x))));
    }

  private:
    // A GPU would otherwise sum in 16 bits, which a few large channels can overflow.
    ggml_tensor * multiply(ggml_tensor * a, ggml_tensor * b) const {
        ggml_tensor * product = ggml_mul_mat(context, a, b);
        ggml_prec_set_acc(product, GGML_PREC_F32);
        return product;
    }

    // A view whose dimensions are a head's values, the positions, the heads and the inputs.
    ggml_tensor * heads(ggml_tensor * x) const {
        const int64_t n_heads = tower.settings.n_heads;
        return ggml_permute(context, ggml_reshape_4d(context, x, x->ne[0] / n_heads, n_heads, x->ne[1] / n_inputs, n_inputs), 0, 2, 1, 3);
    }
};

}  // namespace lv
