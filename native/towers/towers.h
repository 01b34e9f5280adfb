// Transformer encoders that llama.cpp lacks, which we run on ggml ourselves.
// A call that fails returns NULL or false, and lv_take_error() says why. cffi reads this file too, so it keeps to plain C.
#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// One encoder's weights on a device, with the memory that it computes in. Only one thread may use it at a time.
typedef struct lv_tower lv_tower;

typedef struct {
    const char * name;
    enum ggml_type type;
    int64_t row_length, n_rows;
} lv_weight;

typedef struct {
    ggml_backend_dev_t device;  // a GPU, the accelerator, or NULL for the stock CPU backend
    struct ggml_threadpool * pool;
    int32_t n_threads;
    bool (*should_abort)(void *);  // only the CPU asks
    void * abort_data;
} lv_tower_placement;

typedef struct {
    int32_t n_layers, n_heads;
    float epsilon;
    bool flash_attention;
} lv_tower_settings;

// Allocates the weights. Each must then be filled by lv_tower_set_weight.
lv_tower * lv_tower_new(const lv_weight * weights, int32_t n_weights, lv_tower_placement placement, lv_tower_settings settings);
bool lv_tower_set_weight(lv_tower * tower, const char * name, const void * data, size_t size);
void lv_tower_free(lv_tower * tower);

// Runs either tower of SigLIP. An input has a row for each position: a patch's pixels, or a token's embedding.
// Each input gives one row of `embeddings`, which is not normalised.
bool lv_tower_run_siglip(lv_tower * tower, const float * inputs, int32_t n_inputs, int32_t n_positions, int32_t row_length,
                         float * embeddings, size_t n_floats);

// One picture for Llama 3.2 Vision's encoder. Each input has the rows of the picture's tiles, and then those of its empty tiles.
typedef struct {
    const float * patches;       // a patch's pixels, or zeros for a tile's class token
    const float * positions;     // what is added to the patches' embeddings
    const float * tile_vectors;  // what is added before the global layers; this one ends with the padding's rows
    int32_t n_picture_rows, n_empty_rows, n_padding_rows;
    int32_t n_empty_copies;  // how many times the empty rows count, if they stand for several tiles that are alike
} lv_mllama_picture;

// Each of the picture's own rows gives one row of `embeddings`.
bool lv_tower_run_mllama(lv_tower * tower, lv_mllama_picture picture, float * embeddings, size_t n_floats);

#ifdef __cplusplus
}  // extern "C"
#endif
