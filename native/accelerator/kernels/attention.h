// ggml's FLASH_ATTN_EXT node, read once for both ways of computing it.
#pragma once

#include "tile.h"

namespace lv {
namespace {

struct Attention {
    const ggml_tensor *out, *q, *k, *v, *mask, *cells;
    int64_t n_queries, n_keys, n_heads, n_kv_heads, n_slices, key_size, value_size;
    float scale;  // to powers of two

    explicit Attention(const ggml_tensor * node)
        : out(node), q(node->src[0]), k(node->src[1]), v(node->src[2]), mask(node->src[3]), cells(node->src[5]),
          n_queries(q->ne[1]), n_keys(cells ? cells->ne[0] : k->ne[1]), n_heads(q->ne[2]), n_kv_heads(k->ne[2]),
          n_slices(q->ne[3]), key_size(k->ne[0]), value_size(v->ne[0]) {
        std::memcpy(&scale, node->op_params, sizeof scale);
        scale *= log2_e;
    }

    // A slice is one sequence, which may list its own cells of the cache. -1 is padding.
    int64_t cell(int64_t slice, int64_t key) const {
        return key >= n_keys ? -1 : cells ? row_at<int32_t>(cells, slice, 0, 0)[key] : key;
    }

    // The first row of keys or of values; the others follow nb[1] apart.
    const char * head_of(const ggml_tensor * cache, int64_t kv_head, int64_t slice) const {
        return row_at<char>(cache, 0, kv_head, slice / (n_slices / cache->ne[3]));
    }

    int64_t kv_head(int64_t head) const { return head / (n_heads / n_kv_heads); }
    const Half * mask_row(int64_t query, int64_t slice) const { return row_at<Half>(mask, query, 0, slice % mask->ne[3]); }
    float * out_row(int64_t query, int64_t head, int64_t slice) const { return row_at<float>(out, head, query, slice); }
};

LV_INLINE unsigned lane_bits(int64_t n) { return n <= 0 ? 0 : (1u << least(n, lanes)) - 1; }

// The largest of `n` scores, which are padded to whole vectors with minus infinity.
LV_INLINE float largest_score(const float * scores, int64_t n) {
    Vec even = all(-INFINITY), odd = even;
    int64_t at = 0;
    for (; at + lanes < n; at += 2 * lanes) {
        even = larger(even, load(scores + at));
        odd = larger(odd, load(scores + at + lanes));
    }
    return largest_of(larger(even, at < n ? larger(odd, load(scores + at)) : odd));
}

}  // namespace
}  // namespace lv
