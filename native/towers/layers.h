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
        return ggml_add(context, multiply(tower.weight(name + ".weight"), x), tower.weight(name + ".bias"));
    }

    ggml_tensor * norm(const std::string & name, ggml_tensor * x) const {
        x = ggml_mul(context, ggml_norm(context, x, tower.settings.epsilon), tower.weight(name + ".weight"));
        return ggml_add(context, x, tower.weight(name + ".bias"));
    }

    // Each input's rows of `queries` attend to that input's rows of `x`.
    ggml_tensor * attention(const std::string & block, ggml_tensor * queries, ggml_tensor * x) const {
        ggml_tensor *q = heads(linear(block + ".attn_q", queries)), *k = heads(linear(block + ".attn_k", x)),
                    *v = heads(linear(block + ".attn_v", x));
        const float scale = 1 / std::sqrt(float(q->ne[0]));
        ggml_tensor * mixed = ggml_flash_attn_ext(context, q, ggml_cast(context, k, GGML_TYPE_F16),
                                                  ggml_cast(context, v, GGML_TYPE_F16), nullptr, scale, 0, 0);
        ggml_prec_set_acc(mixed, GGML_PREC_F32);
        if (!tower.settings.flash_attention || !tower.supports(mixed)) {
            ggml_tensor * shares = ggml_soft_max_ext(context, multiply(k, q), nullptr, scale, 0);
            mixed = multiply(ggml_cont(context, ggml_transpose(context, v)), shares);
            mixed = ggml_cont(context, ggml_permute(context, mixed, 0, 2, 1, 3));
        }
        return linear(block + ".attn_out", ggml_reshape_2d(context, mixed, x->ne[0], queries->ne[1]));
    }

    // The second half of a block: a norm and a feed-forward network, around which `x` is added back.
    ggml_tensor * feed_forward(const std::string & block, ggml_tensor * x) const {
        ggml_tensor * hidden = ggml_gelu(context, linear(block + ".ffn_up", norm(block + ".ffn_norm", x)));
        return ggml_add(context, linear(block + ".ffn_down", hidden), x);
    }

    ggml_tensor * block(const std::string & name, ggml_tensor * x) const {
        ggml_tensor * normed = norm(name + ".attn_norm", x);
        return feed_forward(name, ggml_add(context, attention(name, normed, normed), x));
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
