// The arguments of ggml's FLASH_ATTN_EXT node, shared by decode attention and tiled attention.
#pragma once

#include "tensor_rows.h"
#include "vector_math.h"

namespace lv {
namespace {

struct Attention {
    const ggml_tensor *out, *q, *k, *v, *mask, *cells;
    int64_t n_queries, n_keys, n_heads, n_kv_heads, n_seqs, key_size, value_size;
    float scale;  // includes log2(e), so that softmax can use exp2

    explicit Attention(const ggml_tensor * node)
        : out(node), q(node->src[0]), k(node->src[1]), v(node->src[2]), mask(node->src[3]), cells(node->src[5]),
          n_queries(q->ne[1]), n_keys(cells ? cells->ne[0] : k->ne[1]), n_heads(q->ne[2]), n_kv_heads(k->ne[2]),
          n_seqs(q->ne[3]), key_size(k->ne[0]), value_size(v->ne[0]) {
        std::memcpy(&scale, node->op_params, sizeof scale);
        scale *= log2_e;
    }

    // The KV cache cell of a key. A sequence may come with its own list of cells, where -1 is padding.
    int64_t cell(int64_t seq, int64_t key) const {
        return key >= n_keys ? -1 : cells ? row_at<int32_t>(cells, seq, 0, 0)[key] : key;
    }

    // The first row of keys or of values; the others follow nb[1] apart.
    const char * head_of(const ggml_tensor * cache, int64_t kv_head, int64_t seq) const {
        return row_at<char>(cache, 0, kv_head, seq / (n_seqs / cache->ne[3]));
    }

    bool is_quantized() const { return k->type == GGML_TYPE_Q8_0; }
    int64_t kv_head(int64_t head) const { return head / (n_heads / n_kv_heads); }
    const f16 * mask_row(int64_t query, int64_t seq) const { return row_at<f16>(mask, query, 0, seq % mask->ne[3]); }
    float * out_row(int64_t query, int64_t head, int64_t seq) const { return row_at<float>(out, head, query, seq); }
};

// One vector of a cached key or value, from column `at` on. Lanes from `n` on are zeros.
LV_INLINE Vec load_cached(const f16 * row, int64_t at, int64_t n) { return load(row + at, n); }
LV_INLINE Vec load_cached(const Q8_0::Block * row, int64_t at, int64_t n) {
    const Q8_0::Block * block = row + size_t(at) / group_size;
    return n > 0 ? load(block->quants + size_t(at) % group_size) * low_f16(broadcast_word(block->scale.bits)) : Vec{};
}

LV_INLINE unsigned tail_bits(int64_t n) { return n <= 0 ? 0 : (1u << min(n, lanes)) - 1; }

// This stands for the maximum of a row that is wholly masked. Subtracting minus infinity instead would give NaN.
constexpr float lowest_score = -1e30f;

// The maximum of `n` scores, which are padded to whole vectors with minus infinity.
LV_INLINE float max_score(const float * scores, int64_t n) {
    Vec even = broadcast(lowest_score), odd = even;
    int64_t at = 0;
    for (; at + lanes < n; at += 2 * lanes) {
        even = max(even, load(scores + at));
        odd = max(odd, load(scores + at + lanes));
    }
    return hmax(max(even, at < n ? max(odd, load(scores + at)) : odd));
}

}  // namespace
}  // namespace lv
