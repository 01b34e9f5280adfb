// Llama 3.2 Vision's encoder, which always takes a whole picture's worth of tiles, however many of them are empty.
//
// Its rows come in three runs: those of the picture's tiles, those of the empty tiles, and the zeros that pad each tile.
// A row of the first run attends to every row, and any other row attends only to the first run. So two calls of attention
// do the work of the model's mask.

#include "exception_guard.h"
#include "layers.h"

namespace {

struct Encoder : lv::Layers {
    const lv_mllama_picture & picture;

    ggml_tensor * build(ggml_tensor * patches, ggml_tensor * positions, ggml_tensor * tile_vectors) const {
        ggml_tensor * x = norm("pre_ln", ggml_add(context, linear("patch_embd", patches), positions));
        x = ggml_pad(context, x, 0, picture.n_padding_rows, 0, 0);

        // The projection takes the inputs of some layers, and the last output. It is summed in parts, to save memory.
        ggml_tensor * sum = nullptr;
        for (int32_t index = 0; index < tower.settings.n_layers; index++) {
            const std::string name = "blk." + std::to_string(index);
            if (tower.has(name + ".projection.weight")) sum = add_projection(name + ".projection", x, sum);
            x = layer(name, x, x->ne[1]);
        }
        x = ggml_add(context, norm("post_ln", x), tile_vectors);
        const auto global = [](int32_t index) { return "global.blk." + std::to_string(index); };
        for (int32_t index = 0; tower.has(global(index) + ".attn_gate"); index++) {
            const bool is_last = !tower.has(global(index + 1) + ".attn_gate");
            x = layer(global(index), x, is_last ? picture.n_picture_rows : x->ne[1]);
        }
        return add_projection("projection", x, sum);
    }

  private:
    // Only the first `n_rows` of the result are computed.
    ggml_tensor * layer(const std::string & name, ggml_tensor * x, int64_t n_rows) const {
        ggml_tensor * mixed = attend(name, norm(name + ".attn_norm", x), n_rows);
        x = ggml_add(context, rows(x, 0, n_rows), gated(name + ".attn_gate", mixed));
        return ggml_add(context, gated(name + ".ffn_gate", mlp(name, x, ggml_gelu_erf)), x);
    }

    ggml_tensor * attend(const std::string & name, ggml_tensor * x, int64_t n_queries) const {
        const int64_t n_real = picture.n_picture_rows;
        ggml_tensor *q = linear(name + ".attn_q", rows(x, 0, n_queries)), *k = linear(name + ".attn_k", x), *v = linear(name + ".attn_v", x);
        ggml_tensor * mixed = mix(rows(q, 0, n_real), with_copies(k), with_copies(v));
        if (n_queries > n_real) {
            mixed = ggml_concat(context, mixed, mix(rows(q, n_real, n_queries), rows(k, 0, n_real), rows(v, 0, n_real)), 1);
        }
        return linear(name + ".attn_out", mixed);
    }

    // Empty tiles that are alike are computed once, but the picture must attend to every one of them.
    ggml_tensor * with_copies(ggml_tensor * x) const {
        if (picture.n_empty_copies < 2) return x;
        ggml_tensor * empty = rows(x, picture.n_picture_rows, picture.n_picture_rows + picture.n_empty_rows);
        return ggml_concat(context, x, ggml_repeat_4d(context, empty, x->ne[0], empty->ne[1] * (picture.n_empty_copies - 1), 1, 1), 1);
    }

    ggml_tensor * add_projection(const std::string & name, ggml_tensor * x, ggml_tensor * sum) const {
        ggml_tensor * part = linear(name, rows(x, 0, picture.n_picture_rows));
        return sum ? ggml_add(context, sum, part) : part;
    }

    // Only the global layers have gates, which are stored with their tanh applied.
    ggml_tensor * gated(const std::string & gate, ggml_tensor * x) const { return tower.has(gate) ? ggml_mul(context, x, tower.weight(gate)) : x; }

    ggml_tensor * rows(ggml_tensor * x, int64_t start, int64_t end) const {
        return end - start == x->ne[1] ? x : ggml_view_2d(context, x, x->ne[0], end - start, x->nb[1], start * x->nb[1]);
    }
};

}  // namespace

bool lv_tower_run_mllama(lv_tower * tower, lv_mllama_picture picture, float * embeddings, size_t n_floats) {
    return lv::guarded(false, [&] {
        const ggml_tensor * patch_weights = tower->weight("patch_embd.weight");
        const int64_t width = patch_weights->ne[1], n_rows = picture.n_picture_rows + picture.n_empty_rows;
        const auto build = [&](ggml_context * context, const std::vector<ggml_tensor *> & inputs) {
            return Encoder{{*tower, context, 1}, picture}.build(inputs[0], inputs[1], inputs[2]);
        };
        tower->run(build, {{picture.patches, patch_weights->ne[0], n_rows}, {picture.positions, width, n_rows},
                           {picture.tile_vectors, width, n_rows + picture.n_padding_rows}}, embeddings, n_floats);
        return true;
    });
}
