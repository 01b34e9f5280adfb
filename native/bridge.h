// Wrappers for llama.cpp's functions that can throw, and the loops that would be too slow in Python.
// A call that fails returns NULL, false or a negative number, and lv_take_error() says why.
// cffi reads this file too, so it keeps to plain C.
#pragma once

#include "llama.h"
#include "mtmd.h"

#ifdef __cplusplus
extern "C" {
#endif

const char * lv_llama_cpp_commit(void);

// Logs are queued, and Python collects them: a callback into Python would be unsafe at exit.
void lv_capture_logs(void);
// The oldest queued line, or NULL. The string lasts until this thread next takes a line or an error.
const char * lv_take_log(enum ggml_log_level * level);
// The errors logged or thrown on this thread since the last call, one to a line.
const char * lv_take_error(void);
// Whether this thread's errors tell of a failed allocation. Call it before lv_take_error(), which clears them.
bool lv_is_out_of_memory(void);

ggml_backend_reg_t lv_load_backend(const char * path);
// Makes `exit` skip the handlers and destructors that C libraries have registered so far. It works only with glibc.
void lv_skip_exit_handlers(void);
// Leaves `free` and `total` as they are if the device fails.
void lv_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total);
// Returns an array that ends with a NULL name, or NULL if the backend lists no features.
struct ggml_backend_feature * lv_backend_features(ggml_backend_reg_t backend);

struct ggml_threadpool * lv_threadpool_new(int n_threads);
void lv_threadpool_free(struct ggml_threadpool * pool);

// Set `requested` from any thread to abort a computation.
typedef struct { int requested; } lv_abort_flag;
bool lv_should_abort(void * abort_flag);
// mtmd has no abort callback, so this serves as its cb_eval. On an abort it stops the graph, whose result is garbage.
bool lv_encoder_eval_callback(struct ggml_tensor * node, bool asking, void * abort_flag);
// Without a progress callback llama.cpp prints dots.
bool lv_ignore_progress(float progress, void * unused);

struct llama_model * lv_load_model(const char * path, struct llama_model_params params);
// Reads only the vocabulary, from the start of an open file. For a split model, the file is the first shard.
struct llama_model * lv_load_vocab(FILE * file);
// Reads only the file's header, and allocates nothing for the tensors or for a context. The tokens have no text.
struct llama_model * lv_load_model_outline(const char * path, struct llama_model_params params,
                                           const char * architecture, int32_t n_tokens);
// From now on, weights that can no longer be read from the model's file become zeros, and do not end the process.
bool lv_guard_mappings(const struct llama_model * model);
bool lv_has_lost_mapping(const struct llama_model * model);
void lv_free_model(struct llama_model * model);
struct llama_context * lv_context_new(struct llama_model * model, struct llama_context_params params);
// Whether attention reads only a sequence's own cells of the KV cache. Otherwise it scans every cell that is in use.
bool llama_lists_cells(const struct llama_context * context);
struct llama_adapter_lora * lv_load_adapter(struct llama_model * model, const char * path);
bool lv_set_adapters(struct llama_context * context, struct llama_adapter_lora ** adapters, float * scales, size_t count);
struct llama_batch_ext * lv_batch_new(struct llama_context * context);
// The bytes of a context and its model, in the memory of `device` and elsewhere. `device` may be NULL.
typedef struct { size_t weights; size_t context; size_t compute; } lv_memory_use;
bool lv_measure_memory(const struct llama_context * context, ggml_backend_dev_t device,
                       lv_memory_use * on_device, lv_memory_use * on_host);
// These two move the state of a context's sequences to another context. They return its size in bytes, or 0 on failure.
// With a NULL `state`, lv_save_state only returns the size.
size_t lv_save_state(struct llama_context * context, uint8_t * state, size_t size);
size_t lv_restore_state(struct llama_context * context, const uint8_t * state, size_t size);
bool lv_quantize(const char * source, const char * target, enum llama_ftype type, int n_threads);

// These two return the number of tokens or bytes in the whole result, which may exceed `capacity`.
int32_t lv_tokenize(const struct llama_vocab * vocab, const char * text, int32_t size, bool special,
                    int32_t * tokens, int32_t capacity);
int32_t lv_token_piece(const struct llama_vocab * vocab, int32_t token, char * piece, int32_t capacity);

// Consecutive tokens of one sequence: token ids from `position` on, or embeddings with four positions each.
typedef struct {
    int32_t sequence;
    int32_t n_tokens;
    int32_t position;
    const int32_t * tokens;
    const float * embeddings;
    const int32_t * positions;
    int32_t n_logits;  // the logits of the last `n_logits` tokens are copied to `logits`
    float * logits;
} lv_segment;

// Returns llama_process's code: 0 done, 1 KV cache full, 2 aborted, -1 invalid batch, below -1 another failure.
int32_t lv_decode(struct llama_context * context, struct llama_batch_ext * batch,
                  const lv_segment * segments, int32_t n_segments, bool causal);

// Tiles one picture, or consecutive frames of a video. NULL `frames` gives the layout without any pixels.
mtmd_input_chunks * lv_tokenize_image(const mtmd_context * encoder, const unsigned char * frames, int32_t n_frames,
                                      uint32_t width, uint32_t height, bool video);
// Writes four positions for each token, in the order t, y, x, z, for a chunk that starts at `start`.
void lv_chunk_positions(const mtmd_input_chunk * chunk, int32_t start, int32_t * positions);
// Whether one pass of the encoder could take two such chunks.
bool lv_can_batch(mtmd_context * encoder, const mtmd_input_chunk * chunk);
// Encodes as many of the first chunks as fit in one pass, and returns how many, or 0 on failure.
// Chunk i's `n_floats` values are written to `embeddings[i]`.
int32_t lv_encode(mtmd_context * encoder, const mtmd_input_chunk ** chunks, int32_t n_chunks,
                  float ** embeddings, size_t n_floats);

// Writes up to `capacity` of the likeliest tokens, in order of id, and returns how many. A token whose logit is -inf
// is left out. `capacity` must not be 0.
size_t lv_top_tokens(const float * logits, size_t count, int32_t * tokens, size_t capacity);
// Writes exp((logit - best) / temperature) for each logit. No logit may be above `best`.
void lv_softmax_weights(const float * logits, size_t count, float best, float temperature, float * weights);

// Writes each row's dot product with `vector`.
void lv_dot_rows(const int16_t * rows, size_t n_rows, size_t width, const int16_t * vector, int32_t * products);

struct llama_sampler * lv_grammar_new(const struct llama_vocab * vocab, const char * grammar);
// Lets the sampler rewrite the logits of the tokens from `first` on.
bool lv_sampler_mask(struct llama_sampler * sampler, float * logits, int32_t n_logits, int32_t first);
bool lv_sampler_accept(struct llama_sampler * sampler, int32_t token);

#ifdef __cplusplus
}  // extern "C"
#endif
