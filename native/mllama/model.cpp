// Llama 3.2 Vision's language model: a Llama in which some layers attend to a picture, and not to the text.
// This is compiled into libllama, where vendor/llama.cpp/patches/mllama-architecture.patch registers it.

#include "attention_input.h"
#include "llama-model-loader.h"
#include "llama-model.h"

namespace mllama {
namespace {

struct Gates {
    ggml_tensor *attention = nullptr, *feed_forward = nullptr;
};

struct Model : llama_model_base {
    using llama_model_base::llama_model_base;

    void load_arch_hparams(llama_model_loader & loader) override {
        loader.get_key(LLM_KV_ATTENTION_LAYERNORM_RMS_EPS, hparams.f_norm_rms_eps);
        const auto is_cross = [&](uint32_t layer) { return loader.get_tensor_meta(tn(LLM_TENSOR_MLLAMA_Q, "weight", layer).str().c_str()); };
        for (uint32_t layer = 0; layer < hparams.n_layer(); layer++) {
            if (!is_cross(layer)) continue;
            if (layer + 1 == hparams.n_layer() || is_cross(layer + 1)) throw std::runtime_error("a cross-attention layer must have a self-attention layer after it");
            // A cross layer keeps only pictures, and the next layer keeps only words, so the two share their storage.
            hparams.kv_source_impl[layer] = layer + 1;
        }
    }

    void load_arch_tensors(llama_model_loader & loader) override {
        LLAMA_LOAD_LOCALS;
        forget_vision_tensors(loader);
        // The table of embeddings has spare rows, and the output lacks a row for <|image|>.
        const int64_t n_embeddings = n_rows(loader, LLM_TENSOR_TOKEN_EMBD), n_logits = n_rows(loader, LLM_TENSOR_OUTPUT);
        tok_embd = create_tensor(tn(LLM_TENSOR_TOKEN_EMBD, "weight"), {n_embd, std::max(n_embeddings, n_vocab)}, 0);
        output_norm = create_tensor(tn(LLM_TENSOR_OUTPUT_NORM, "weight"), {n_embd}, 0);
        output = create_tensor(tn(LLM_TENSOR_OUTPUT, "weight"), {n_embd, std::clamp(n_logits, n_vocab - 1, n_vocab)}, 0);

        gates.resize(n_layer);
        for (int index = 0; index < n_layer; index++) {
            llama_layer & layer = layers[index];
            const auto weight = [&](llm_tensor name, const std::initializer_list<int64_t> & shape, int flags = 0) {
                return create_tensor(tn(name, "weight", index), shape, flags);
            };
            const bool is_cross = !hparams.has_kv(index);
            layer.attn_norm = weight(LLM_TENSOR_ATTN_NORM, {n_embd});
            layer.wq = weight(is_cross ? LLM_TENSOR_MLLAMA_Q : LLM_TENSOR_ATTN_Q, {n_embd, n_head * n_embd_head_k});
            layer.wk = weight(is_cross ? LLM_TENSOR_MLLAMA_K : LLM_TENSOR_ATTN_K, {n_embd, n_embd_k_gqa});
            layer.wv = weight(is_cross ? LLM_TENSOR_MLLAMA_V : LLM_TENSOR_ATTN_V, {n_embd, n_embd_v_gqa});
            layer.wo = weight(is_cross ? LLM_TENSOR_MLLAMA_OUT : LLM_TENSOR_ATTN_OUT, {n_head * n_embd_head_v, n_embd});
            layer.ffn_norm = weight(LLM_TENSOR_FFN_NORM, {n_embd});
            layer.ffn_gate = weight(LLM_TENSOR_FFN_GATE, {n_embd, n_ff});
            layer.ffn_up = weight(LLM_TENSOR_FFN_UP, {n_embd, n_ff});
            layer.ffn_down = weight(LLM_TENSOR_FFN_DOWN, {n_ff, n_embd});
            layer.rope_freqs = weight(LLM_TENSOR_ROPE_FREQS, {n_rot / 2}, TENSOR_NOT_REQUIRED | (index ? TENSOR_DUPLICATED : 0));
            if (!is_cross) continue;
            layer.attn_q_norm = weight(LLM_TENSOR_MLLAMA_Q_NORM, {n_embd_head_k});
            layer.attn_k_norm = weight(LLM_TENSOR_MLLAMA_K_NORM, {n_embd_head_k});
            gates[index].attention = create_tensor(tn(LLM_TENSOR_MLLAMA_ATTN_GATE, index), {1}, 0);
            gates[index].feed_forward = create_tensor(tn(LLM_TENSOR_MLLAMA_FFN_GATE, index), {1}, 0);
        }
    }

    std::unique_ptr<llm_graph_context> build_arch_graph(const llm_graph_params & params) const override;

    std::vector<Gates> gates;  // by layer

  private:
    int64_t n_rows(const llama_model_loader & loader, llm_tensor name) const {
        return loader.require_tensor_meta(tn(name, "weight").str())->ne[1];
    }

    // Ollama's single file holds the vision encoder too, which native/towers runs.
    static void forget_vision_tensors(llama_model_loader & loader) {
        for (auto weight = loader.weights_map.begin(); weight != loader.weights_map.end();) {
            const bool is_vision = weight->first.rfind("v.", 0) == 0 || weight->first.rfind("mm.", 0) == 0;
            weight = is_vision ? loader.weights_map.erase(weight) : std::next(weight);
            loader.n_tensors -= is_vision;
        }
    }
};

struct Graph : llm_graph_context {
    explicit Graph(const llm_graph_params & params) : llm_graph_context(params) {
        ggml_tensor * rows = build_inp_embd(model.tok_embd);
        if (ubatch.token) read_words(rows);
        else store_picture(rows);
    }

  private:
    // A picture's rows pass through no layer. Each cross layer only stores its keys and values for them.
    void store_picture(ggml_tensor * rows) {
        const llm_graph_input_attn_kv * input = build_attn_inp_kv();
        for (int index = 0; index < n_layer; index++) {
            if (hparams.has_kv(index)) continue;
            const llama_layer & layer = model.layers[index];
            ggml_tensor * keys = norm_heads(heads(layer.wk, rows), layer.attn_k_norm, index);
            ggml_build_forward_expand(gf, input->mctx->cpy_k(ctx0, keys, input->get_k_idxs(), hparams.kv_source(index)));
            ggml_build_forward_expand(gf, input->mctx->cpy_v(ctx0, heads(layer.wv, rows), input->get_v_idxs(), hparams.kv_source(index)));
        }
        // These rows predict nothing, but a caller may ask for every row's logits.
        if (n_outputs) res->t_logits = filled(model.vocab.n_tokens(), n_outputs, 0);
    }

    void read_words(ggml_tensor * x) {
        auto * input = static_cast<AttentionInput *>(res->add_input(std::make_unique<AttentionInput>(*this)));
        for (int index = 0; index < n_layer; index++) {
            if (hparams.has_kv(index)) x = self_attention_layer(input, x, index);
            else if (input->sees_picture) x = cross_attention_layer(input, x, index);
        }
        res->t_embd = norm(x, model.output_norm, -1);
        res->t_logits = build_lora_mm(model.output, res->t_embd);
        if (const int64_t n_missing = model.vocab.n_tokens() - res->t_logits->ne[0]) {
            res->t_logits = ggml_concat(ctx0, res->t_logits, filled(n_missing, n_outputs, -INFINITY), 0);
        }
    }

    ggml_tensor * self_attention_layer(AttentionInput * input, ggml_tensor * x, int index) {
        const llama_layer & layer = model.layers[index];
        ggml_tensor * normed = norm(x, layer.attn_norm, index);
        ggml_tensor * queries = build_rope(heads(layer.wq, normed), input->positions, index);
        ggml_tensor * keys = build_rope(heads(layer.wk, normed), input->positions, index);
        ggml_tensor * mixed = build_attn(input, layer.wo, nullptr, nullptr, queries, keys, heads(layer.wv, normed), nullptr, nullptr, nullptr, scale(), index);
        x = ggml_add(ctx0, mixed, x);
        if (index == n_layer - 1) x = ggml_get_rows(ctx0, x, build_inp_out_ids());
        return ggml_add(ctx0, feed_forward(x, index), x);
    }

    // As in Meta's code, this layer leaves a word unchanged if no picture comes before it.
    ggml_tensor * cross_attention_layer(const AttentionInput * input, ggml_tensor * x, int index) {
        const llama_layer & layer = model.layers[index];
        const Gates & gates = static_cast<const Model &>(model).gates[index];
        const auto gated = [&](ggml_tensor * branch, ggml_tensor * gate) {
            return ggml_mul(ctx0, branch, ggml_mul(ctx0, input->sees_picture, ggml_tanh(ctx0, gate)));
        };
        ggml_tensor * queries = norm_heads(heads(layer.wq, norm(x, layer.attn_norm, index)), layer.attn_q_norm, index);
        ggml_tensor *keys = input->mctx->get_k(ctx0, hparams.kv_source(index)), *values = input->mctx->get_v(ctx0, hparams.kv_source(index));
        ggml_tensor * mixed = build_attn_mha(queries, keys, values, nullptr, input->cross_mask.raw, input->cross_mask.rows, nullptr, nullptr, 0, scale(), index);
        x = ggml_add(ctx0, gated(build_lora_mm(layer.wo, mixed), gates.attention), x);
        return ggml_add(ctx0, gated(feed_forward(x, index), gates.feed_forward), x);
    }

    ggml_tensor * feed_forward(ggml_tensor * x, int index) const {
        const llama_layer & layer = model.layers[index];
        return build_ffn(norm(x, layer.ffn_norm, index), layer.ffn_up, nullptr, nullptr, layer.ffn_gate, nullptr, nullptr,
                         layer.ffn_down, nullptr, nullptr, nullptr, LLM_FFN_SILU, LLM_FFN_PAR, index);
    }

    ggml_tensor * heads(ggml_tensor * projection, ggml_tensor * x) const {
        return ggml_reshape_3d(ctx0, build_lora_mm(projection, x), n_embd_head_k, projection->ne[1] / n_embd_head_k, n_tokens);
    }

    ggml_tensor * norm(ggml_tensor * x, ggml_tensor * weight, int index) const { return build_norm(x, weight, nullptr, LLM_NORM_RMS, index); }

    // Converters interleave the two halves of each head of queries and keys, for RoPE. They do so in the cross layers
    // too, but they leave those layers' norms in the checkpoint's order. So the norms are interleaved here.
    ggml_tensor * norm_heads(ggml_tensor * x, ggml_tensor * weight, int index) const {
        ggml_tensor * halves = ggml_reshape_2d(ctx0, weight, n_embd_head_k / 2, 2);
        return norm(x, ggml_cont_1d(ctx0, ggml_transpose(ctx0, halves), n_embd_head_k), index);
    }

    ggml_tensor * filled(int64_t row_length, int64_t n_rows, float value) const {
        return ggml_fill(ctx0, ggml_new_tensor_2d(ctx0, GGML_TYPE_F32, row_length, n_rows), value);
    }

    float scale() const { return 1 / std::sqrt(float(n_embd_head_k)); }
};

std::unique_ptr<llm_graph_context> Model::build_arch_graph(const llm_graph_params & params) const { return std::make_unique<Graph>(params); }

}  // namespace
}  // namespace mllama

llama_model * new_mllama_model(const llama_model_params & params) { return new mllama::Model(params); }
