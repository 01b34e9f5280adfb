// The part of llama.cpp's API that Python calls directly, in cffi's syntax: the compiler fills in
// each "..." from the real headers. Whatever can throw goes through bridge.h instead.

// ggml: backends and devices

typedef struct ggml_backend_reg * ggml_backend_reg_t;
typedef struct ggml_backend_device * ggml_backend_dev_t;
struct ggml_tensor;
struct ggml_threadpool;

enum ggml_log_level { GGML_LOG_LEVEL_WARN, GGML_LOG_LEVEL_ERROR, ... };
enum ggml_backend_dev_type {
    GGML_BACKEND_DEVICE_TYPE_CPU, GGML_BACKEND_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_IGPU, ...
};
struct ggml_backend_feature { const char * name; const char * value; };

size_t ggml_backend_dev_count(void);
ggml_backend_dev_t ggml_backend_dev_get(size_t);
const char * ggml_backend_dev_description(ggml_backend_dev_t);
enum ggml_backend_dev_type ggml_backend_dev_type(ggml_backend_dev_t);
ggml_backend_reg_t ggml_backend_dev_backend_reg(ggml_backend_dev_t);
void ggml_backend_unload(ggml_backend_reg_t);

// ggml: tensor types. A type must be below GGML_TYPE_COUNT.

enum ggml_type { GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q8_1, GGML_TYPE_Q8_K, GGML_TYPE_COUNT, ... };

const char * ggml_type_name(enum ggml_type);
int64_t ggml_blck_size(enum ggml_type);
size_t ggml_type_size(enum ggml_type);

// llama: weights

struct llama_model;
struct llama_vocab;

struct llama_model_params {
    ggml_backend_dev_t * devices;
    int32_t n_gpu_layers;
    bool use_extra_bufts;
    bool (*progress_callback)(float, void *);
    ...;
};

void llama_backend_init(void);
struct llama_model_params llama_model_default_params(void);
void llama_model_free(struct llama_model *);
const struct llama_vocab * llama_model_get_vocab(const struct llama_model *);
int32_t llama_model_n_ctx_train(const struct llama_model *);
int32_t llama_model_n_embd_inp(const struct llama_model *);
int32_t llama_model_n_swa(const struct llama_model *);
bool llama_model_has_encoder(const struct llama_model *);
bool llama_model_is_diffusion(const struct llama_model *);
bool llama_model_is_hybrid(const struct llama_model *);
bool llama_model_is_recurrent(const struct llama_model *);

// llama: LoRA adapters. Each is freed with its model.

struct llama_adapter_lora;

// llama: vocabulary. Ids must be in range.

enum llama_vocab_type { LLAMA_VOCAB_TYPE_NONE, ... };
enum llama_token_attr { LLAMA_TOKEN_ATTR_UNKNOWN, LLAMA_TOKEN_ATTR_CONTROL, LLAMA_TOKEN_ATTR_USER_DEFINED, ... };

enum llama_vocab_type llama_vocab_type(const struct llama_vocab *);
int32_t llama_vocab_n_tokens(const struct llama_vocab *);
int32_t llama_vocab_bos(const struct llama_vocab *);
int32_t llama_vocab_eos(const struct llama_vocab *);
bool llama_vocab_get_add_bos(const struct llama_vocab *);
bool llama_vocab_is_eog(const struct llama_vocab *, int32_t);
enum llama_token_attr llama_vocab_get_attr(const struct llama_vocab *, int32_t);
const int32_t * llama_vocab_get_suppress_tokens(const struct llama_vocab *, int32_t * count);

// llama: context and memory. Sequence ids must be in range.

struct llama_context;
struct llama_batch_ext;
typedef struct llama_memory_i * llama_memory_t;

enum llama_flash_attn_type { LLAMA_FLASH_ATTN_TYPE_AUTO, LLAMA_FLASH_ATTN_TYPE_DISABLED, ... };
enum llama_rope_scaling_type {
    LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED, LLAMA_ROPE_SCALING_TYPE_NONE,
    LLAMA_ROPE_SCALING_TYPE_LINEAR, LLAMA_ROPE_SCALING_TYPE_YARN, ...
};

struct llama_context_params {
    uint32_t n_ctx;
    uint32_t n_batch;
    uint32_t n_ubatch;
    uint32_t n_seq_max;
    uint32_t n_outputs_max;
    int32_t n_threads;
    int32_t n_threads_batch;
    enum llama_rope_scaling_type rope_scaling_type;
    enum llama_flash_attn_type flash_attn_type;
    float rope_freq_base;
    float rope_freq_scale;
    uint32_t yarn_orig_ctx;
    enum ggml_type type_k;
    enum ggml_type type_v;
    bool (*abort_callback)(void *);
    void * abort_callback_data;
    bool op_offload;  // for the tests
    bool swa_full;
    bool kv_unified;
    ...;
};

struct llama_context_params llama_context_default_params(void);
void llama_free(struct llama_context *);
void llama_attach_threadpool(struct llama_context *, struct ggml_threadpool *, struct ggml_threadpool *);
uint32_t llama_n_ubatch(const struct llama_context *);
void llama_batch_ext_free(struct llama_batch_ext *);
llama_memory_t llama_get_memory(const struct llama_context *);
void llama_memory_clear(llama_memory_t, bool data);
bool llama_memory_seq_rm(llama_memory_t, int32_t sequence, int32_t from, int32_t to);
void llama_memory_seq_cp(llama_memory_t, int32_t source, int32_t target, int32_t from, int32_t to);
int32_t llama_memory_seq_pos_min(llama_memory_t, int32_t sequence);

// llama: samplers

struct llama_sampler;

void llama_sampler_free(struct llama_sampler *);

// llama: quantisation. The types that need an importance matrix are left out.

enum llama_ftype {
    LLAMA_FTYPE_MOSTLY_F16, LLAMA_FTYPE_MOSTLY_BF16, LLAMA_FTYPE_MOSTLY_Q8_0, LLAMA_FTYPE_MOSTLY_Q6_K,
    LLAMA_FTYPE_MOSTLY_Q5_K_M, LLAMA_FTYPE_MOSTLY_Q5_K_S, LLAMA_FTYPE_MOSTLY_Q5_1, LLAMA_FTYPE_MOSTLY_Q5_0,
    LLAMA_FTYPE_MOSTLY_Q4_K_M, LLAMA_FTYPE_MOSTLY_Q4_K_S, LLAMA_FTYPE_MOSTLY_Q4_1, LLAMA_FTYPE_MOSTLY_Q4_0,
    LLAMA_FTYPE_MOSTLY_IQ4_NL, LLAMA_FTYPE_MOSTLY_IQ4_XS,
    LLAMA_FTYPE_MOSTLY_Q3_K_L, LLAMA_FTYPE_MOSTLY_Q3_K_M, LLAMA_FTYPE_MOSTLY_Q3_K_S, LLAMA_FTYPE_MOSTLY_Q2_K, ...
};

// mtmd: the vision encoder

typedef struct mtmd_context mtmd_context;
typedef struct mtmd_input_chunk mtmd_input_chunk;
typedef struct mtmd_input_chunks mtmd_input_chunks;

enum mtmd_input_chunk_type { MTMD_INPUT_CHUNK_TYPE_TEXT, ... };

struct mtmd_context_params {
    bool use_gpu;
    ggml_backend_dev_t device;
    bool print_timings;
    int n_threads;
    enum llama_flash_attn_type flash_attn_type;
    bool warmup;
    int image_min_tokens;
    int image_max_tokens;
    bool (*cb_eval)(struct ggml_tensor *, bool, void *);
    void * cb_eval_user_data;
    ...;
};

struct mtmd_context_params mtmd_context_params_default(void);
mtmd_context * mtmd_init_from_file(const char *, const struct llama_model *, struct mtmd_context_params);
void mtmd_free(mtmd_context *);
bool mtmd_support_vision(const mtmd_context *);
bool mtmd_decode_use_non_causal(const mtmd_context *, const mtmd_input_chunk *);
size_t mtmd_input_chunks_size(const mtmd_input_chunks *);
const mtmd_input_chunk * mtmd_input_chunks_get(const mtmd_input_chunks *, size_t);
void mtmd_input_chunks_free(mtmd_input_chunks *);
enum mtmd_input_chunk_type mtmd_input_chunk_get_type(const mtmd_input_chunk *);
const int32_t * mtmd_input_chunk_get_tokens_text(const mtmd_input_chunk *, size_t * count);
size_t mtmd_input_chunk_get_n_tokens(const mtmd_input_chunk *);
int32_t mtmd_input_chunk_get_n_pos(const mtmd_input_chunk *);

// Only the tests call these: libmtmd's own way to decode an image, to compare with ours.
int32_t mtmd_helper_eval_chunks(mtmd_context *, struct llama_context *, const mtmd_input_chunks *,
    int32_t n_past, int32_t sequence, int32_t n_batch, bool logits_last, int32_t * new_n_past);
float * llama_get_logits_ith(struct llama_context *, int32_t);
