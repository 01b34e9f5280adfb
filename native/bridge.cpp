#include "bridge.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <vector>

#include "exception_guard.h"
#include "llama-ext.h"

using lv::guarded;

namespace {

using EncoderBatch = std::unique_ptr<mtmd_batch, decltype(&mtmd_batch_free)>;

template <typename Function>
Function * backend_function(ggml_backend_reg_t backend, const char * name) {
    return reinterpret_cast<Function *>(ggml_backend_reg_get_proc_address(backend, name));
}

ggml_backend_reg_t cpu_backend() {
    return ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
}

void add_segment(llama_batch_ext * batch, const lv_segment & segment, size_t width) {
    for (int32_t token = 0; token < segment.n_tokens; token++) {
        const llama_pos position = segment.position + token;
        const int32_t index = segment.tokens
            ? llama_batch_ext_add_token(batch, segment.sequence, segment.tokens[token])
            : llama_batch_ext_add_embd(batch, segment.sequence, {segment.embeddings + token * width, 1, width});
        if (index < 0) throw std::invalid_argument("the batch refused a token");
        llama_batch_ext_set_pos(batch, index, segment.tokens ? &position : segment.positions + 4 * token);
        llama_batch_ext_set_output_logits(batch, index, token >= segment.n_tokens - segment.n_logits);
    }
}

}  // namespace

const char * lv_llama_cpp_commit(void) { return LV_CORE_COMMIT; }

ggml_backend_reg_t lv_load_backend(const char * path) {
    return guarded<ggml_backend_reg_t>(nullptr, [&] { return ggml_backend_load(path); });
}

void lv_skip_exit_handlers(void) {
#ifdef __GLIBC__
    // The handler that is added last runs first.
    on_exit([](int status, void *) { std::fflush(nullptr), std::_Exit(status); }, nullptr);
#endif
}

void lv_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total) {
    guarded(false, [&] {
        ggml_backend_dev_memory(device, free, total);
        return true;
    });
}

ggml_backend_feature * lv_backend_features(ggml_backend_reg_t backend) {
    auto list = backend_function<ggml_backend_feature *(ggml_backend_reg_t)>(backend, "ggml_backend_get_features");
    return list ? list(backend) : nullptr;
}

ggml_threadpool * lv_threadpool_new(int n_threads) {
    ggml_threadpool_params params = ggml_threadpool_params_default(n_threads);
    // Spin only long enough to bridge two decode steps. By default idle threads would spin while a tile is encoded.
    params.poll = 1;
    return backend_function<decltype(ggml_threadpool_new)>(cpu_backend(), "ggml_threadpool_new")(&params);
}

void lv_threadpool_free(ggml_threadpool * pool) {
    backend_function<decltype(ggml_threadpool_free)>(cpu_backend(), "ggml_threadpool_free")(pool);
}

bool lv_should_abort(void * abort_flag) { return static_cast<volatile lv_abort_flag *>(abort_flag)->requested; }

bool lv_encoder_eval_callback(ggml_tensor * node, bool asking, void * abort_flag) {
    if (asking) return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_FLASH_ATTN_EXT;
    return !lv_should_abort(abort_flag);
}

bool lv_ignore_progress(float, void *) { return true; }

llama_model * lv_load_model(const char * path, llama_model_params params) {
    return guarded<llama_model *>(nullptr, [&] { return llama_model_load_from_file(path, params); });
}

llama_model * lv_load_vocab(FILE * file) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    std::rewind(file);
    return guarded<llama_model *>(nullptr, [&] { return llama_model_load_from_file_ptr(file, params); });
}

llama_model * lv_load_model_outline(const char * path, llama_model_params params, const char * architecture,
                                    int32_t n_tokens) {
    // The vocabulary is replaced by a blank one, as building it takes longer than the rest of this load.
    // The third override has an empty key, which ends the list.
    llama_model_kv_override overrides[3] = {
        {LLAMA_KV_OVERRIDE_TYPE_STR, "tokenizer.ggml.model", {}},
        {LLAMA_KV_OVERRIDE_TYPE_INT, "", {n_tokens}},
    };
    std::snprintf(overrides[0].val_str, sizeof overrides[0].val_str, "none");
    std::snprintf(overrides[1].key, sizeof overrides[1].key, "%s.vocab_size", architecture);
    params.kv_overrides = overrides;
    params.no_alloc = true;
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    return lv_load_model(path, params);
}

llama_context * lv_context_new(llama_model * model, llama_context_params params) {
    return guarded<llama_context *>(nullptr, [&] { return llama_init_from_model(model, params); });
}

llama_adapter_lora * lv_load_adapter(llama_model * model, const char * path) {
    return guarded<llama_adapter_lora *>(nullptr, [&] { return llama_adapter_lora_init(model, path); });
}

bool lv_set_adapters(llama_context * context, llama_adapter_lora ** adapters, float * scales, size_t count) {
    return guarded(false, [&] { return llama_set_adapters_lora(context, adapters, count, scales) == 0; });
}

llama_batch_ext * lv_batch_new(llama_context * context) {
    return guarded<llama_batch_ext *>(nullptr, [&] { return llama_batch_ext_init(context); });
}

bool lv_measure_memory(const llama_context * context, ggml_backend_dev_t device, lv_memory_use * on_device,
                       lv_memory_use * on_host) {
    return guarded(false, [&] {
        for (const auto & [type, bytes] : llama_get_memory_breakdown(context)) {
            lv_memory_use * use = device && type == ggml_backend_dev_buffer_type(device) ? on_device : on_host;
            use->weights += bytes.model;
            use->context += bytes.context;
            use->compute += bytes.compute;
        }
        return true;
    });
}

size_t lv_save_state(llama_context * context, uint8_t * state, size_t size) {
    return guarded<size_t>(0, [&] {
        return state ? llama_state_get_data(context, state, size) : llama_state_get_size(context);
    });
}

size_t lv_restore_state(llama_context * context, const uint8_t * state, size_t size) {
    return guarded<size_t>(0, [&] { return llama_state_set_data(context, state, size); });
}

bool lv_quantize(const char * source, const char * target, llama_ftype type, int n_threads) {
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = type;
    params.nthread = n_threads;
    params.allow_requantize = true;
    return guarded(false, [&] { return llama_model_quantize(source, target, &params) == 0; });
}

int32_t lv_tokenize(const llama_vocab * vocab, const char * text, int32_t size, bool special,
                    int32_t * tokens, int32_t capacity) {
    return guarded(-1, [&] { return std::abs(llama_tokenize(vocab, text, size, tokens, capacity, false, special)); });
}

int32_t lv_token_piece(const llama_vocab * vocab, int32_t token, char * piece, int32_t capacity) {
    return guarded(-1, [&] { return std::abs(llama_token_to_piece(vocab, token, piece, capacity, 0, true)); });
}

int32_t lv_decode(llama_context * context, llama_batch_ext * batch, const lv_segment * segments, int32_t n_segments,
                  bool causal) {
    return guarded(-3, [&] {
        const llama_model * model = llama_get_model(context);
        const size_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));

        llama_batch_ext_clear(batch);
        for (int32_t i = 0; i < n_segments; i++) add_segment(batch, segments[i], llama_model_n_embd_inp(model));
        llama_set_causal_attn(context, causal);
        if (const int32_t code = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return code;

        for (int32_t i = 0, end = 0; i < n_segments; i++) {
            end += segments[i].n_tokens;
            for (int32_t token = 0; token < segments[i].n_logits; token++) {
                const float * logits = llama_get_logits_ith(context, end - segments[i].n_logits + token);
                if (!logits) throw std::runtime_error("the model gave no logits");
                std::copy_n(logits, n_vocab, segments[i].logits + token * n_vocab);
            }
        }
        return 0;
    });
}

mtmd_input_chunks * lv_tokenize_image(const mtmd_context * encoder, const unsigned char * frames, int32_t n_frames,
                                      uint32_t width, uint32_t height, bool video) {
    return guarded<mtmd_input_chunks *>(nullptr, [&] {
        std::vector<mtmd::bitmap_ptr> bitmaps(n_frames);
        std::vector<mtmd_input_part> parts(n_frames);
        std::vector<const mtmd_input_part *> pointers(n_frames);
        for (int32_t i = 0; i < n_frames; i++) {
            bitmaps[i].reset(mtmd_bitmap_init(width, height, frames ? frames + size_t(3) * width * height * i : nullptr));
            mtmd_bitmap_set_mergeable(bitmaps[i].get(), video);
            mtmd_bitmap_set_is_video(bitmaps[i].get(), video);
            parts[i] = {nullptr, bitmaps[i].get()};
            pointers[i] = &parts[i];
        }
        mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
        const bool failed = mtmd_tokenize_from_parts(encoder, chunks.get(), pointers.data(), n_frames, false);
        return failed ? nullptr : chunks.release();
    });
}

void lv_chunk_positions(const mtmd_input_chunk * chunk, int32_t start, int32_t * positions) {
    const mtmd_image_tokens * image = mtmd_input_chunk_get_tokens_image(chunk);
    const size_t n_tokens = mtmd_input_chunk_get_n_tokens(chunk);
    for (size_t token = 0; token < n_tokens; token++) {
        const mtmd_decoder_pos at = mtmd_image_tokens_get_decoder_pos(image, start, token);
        for (const uint32_t position : {at.t, at.y, at.x, at.z}) *positions++ = int32_t(position);
    }
}

bool lv_can_batch(mtmd_context * encoder, const mtmd_input_chunk * chunk) {
    return guarded(false, [&] {
        EncoderBatch batch(mtmd_batch_init(encoder), mtmd_batch_free);
        return !mtmd_batch_add_chunk(batch.get(), chunk) && !mtmd_batch_add_chunk(batch.get(), chunk);
    });
}

int32_t lv_encode(mtmd_context * encoder, const mtmd_input_chunk ** chunks, int32_t n_chunks, float ** embeddings,
                  size_t n_floats) {
    return guarded(0, [&] {
        EncoderBatch batch(mtmd_batch_init(encoder), mtmd_batch_free);
        int32_t n_taken = 0;
        while (n_taken < n_chunks && !mtmd_batch_add_chunk(batch.get(), chunks[n_taken])) n_taken++;
        if (mtmd_batch_encode(batch.get())) return 0;
        for (int32_t i = 0; i < n_taken; i++) {
            const float * output = mtmd_batch_get_output_embd(batch.get(), chunks[i]);
            if (!output) return 0;
            std::copy_n(output, n_floats, embeddings[i]);
        }
        return n_taken;
    });
}

llama_sampler * lv_grammar_new(const llama_vocab * vocab, const char * grammar) {
    return guarded<llama_sampler *>(nullptr, [&] { return llama_sampler_init_grammar(vocab, grammar, "root"); });
}

bool lv_sampler_mask(llama_sampler * sampler, float * logits, int32_t n_logits, int32_t first) {
    return guarded(false, [&] {
        thread_local std::vector<llama_token_data> candidates;
        candidates.resize(n_logits);
        for (int32_t i = 0; i < n_logits; i++) candidates[i] = {first + i, logits[i], 0};
        llama_token_data_array array = {candidates.data(), candidates.size(), -1, false};
        llama_sampler_apply(sampler, &array);
        for (size_t i = 0; i < array.size; i++) logits[array.data[i].id - first] = array.data[i].logit;
        return true;
    });
}

bool lv_sampler_accept(llama_sampler * sampler, int32_t token) {
    return guarded(false, [&] {
        llama_sampler_accept(sampler, token);
        return true;
    });
}
