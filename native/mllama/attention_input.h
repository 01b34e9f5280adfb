// The graph input that says what each word of a batch attends to.
//
// A picture's rows and a prompt's words are all cells of one KV cache, each with a position of its own. A word's
// self-attention sees only words, and its cross-attention sees only pictures. So the cache can be forked, cut and shared
// as any other model's is.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>
#include <vector>

#include "llama-graph.h"
#include "llama-kv-cache.h"

namespace mllama {

// Some cells of the KV cache, by index.
struct Cells {
    const int32_t *first = nullptr, *last = nullptr;

    const int32_t * begin() const { return first; }
    const int32_t * end() const { return last; }
    int32_t size() const { return int32_t(last - first); }
};

// The cells of one sequence, sorted into words and the rows of pictures.
class Sequence {
  public:
    Sequence(const llama_kv_cells & cells, llama_seq_id id) {
        size_t group_start = 0, n_words_since_picture = 0;
        for (const auto & [position, cell] : cells.seq_pos_get(id)) {
            if (cells.ext_get(cell).tok != LLAMA_TOKEN_NULL) {
                places.push_back({position, group_start, picture_rows.size()});
                words.push_back(int32_t(cell));
                n_words_since_picture++;
                continue;
            }
            // Each picture is followed by the word <|image|>. Pictures with no other word between them form a group.
            if (n_words_since_picture > 1) group_start = picture_rows.size();
            picture_rows.push_back(int32_t(cell));
            n_words_since_picture = 0;
        }
    }

    bool has_word(llama_pos position) const { return !places.empty() && position <= places.back().position; }

    // The words up to the one at `position`, and that one too.
    Cells words_until(llama_pos position) const { return {words.data(), words.data() + index_of(position) + 1}; }

    // The newest group of pictures before the word at `position`.
    Cells pictures_before(llama_pos position) const {
        const Place & place = places[index_of(position)];
        return {picture_rows.data() + place.group_start, picture_rows.data() + place.group_end};
    }

  private:
    struct Place {
        llama_pos position;
        size_t group_start, group_end;  // in `picture_rows`
    };

    size_t index_of(llama_pos position) const {
        const auto is_before = [](const Place & place, llama_pos wanted) { return place.position < wanted; };
        return std::lower_bound(places.begin(), places.end(), position, is_before) - places.begin();
    }

    std::vector<int32_t> words, picture_rows;
    std::vector<Place> places;  // one for each word
};

// The cells that each word of a batch attends to, in one kind of attention.
//
// Where the backend can attend to a list of cells, the batch is cut into slices, and each lists only the cells that its
// words see. Otherwise the mask has a column for every cell of the cache.
class Visibility {
  public:
    Visibility() = default;

    // With nothing `seen`, this has the largest shape that a batch can need.
    Visibility(std::vector<Cells> seen, const llama_kv_cache_context & cache, const llama_ubatch & batch, bool lists_cells)
        : seen(std::move(seen)), n_cells(cache.get_n_kv()), n_columns(n_cells), n_words(batch.n_tokens) {
        if (!lists_cells) return;
        lists.resize(llama_kv_cache::get_n_kv_slices(batch));
        if (this->seen.empty()) return;
        size_t longest = 0;
        for (size_t slice = 0; slice < lists.size(); slice++) {
            lists[slice] = seen_by_slice(slice);
            longest = std::max(longest, lists[slice].size());
        }
        n_columns = GGML_PAD(longest, column_step);
    }

    llm_attn_mask new_mask(ggml_context * context, ggml_type type) const {
        llm_attn_mask mask;
        mask.n_kv = uint32_t(n_cells);
        ggml_set_input(mask.raw = ggml_new_tensor_4d(context, type, n_columns, words_per_slice(), 1, n_slices()));
        if (!lists.empty()) ggml_set_input(mask.rows = ggml_new_tensor_2d(context, GGML_TYPE_I32, n_columns, n_slices()));
        return mask;
    }

    bool fits(const llm_attn_mask & mask) const {
        return mask.n_kv == n_cells && mask.raw->ne[0] == n_columns && mask.raw->ne[3] == n_slices();
    }

    void fill(const llm_attn_mask & mask) const {
        if (mask.raw->type == GGML_TYPE_F16) fill(static_cast<ggml_fp16_t *>(mask.raw->data), ggml_fp32_to_fp16(-INFINITY));
        else fill(static_cast<float *>(mask.raw->data), -INFINITY);
        for (size_t slice = 0; slice < lists.size(); slice++) {
            int32_t * list = static_cast<int32_t *>(mask.rows->data) + slice * n_columns;
            std::fill(std::copy(lists[slice].begin(), lists[slice].end(), list), list + n_columns, -1);
        }
    }

  private:
    // Masks grow in steps, as llama.cpp's own do, so that a graph can be used again.
    static constexpr size_t column_step = 256;

    int64_t n_slices() const { return std::max<int64_t>(1, lists.size()); }
    int64_t words_per_slice() const { return n_words / n_slices(); }

    std::vector<int32_t> seen_by_slice(int64_t slice) const {
        std::vector<char> is_seen(n_cells);
        for (int64_t word = slice * words_per_slice(); word < (slice + 1) * words_per_slice(); word++) {
            for (const int32_t cell : seen[word]) is_seen[cell] = true;
        }
        std::vector<int32_t> list;
        for (int32_t cell = 0; cell < n_cells; cell++) {
            if (is_seen[cell]) list.push_back(cell);
        }
        return list;
    }

    template <typename Number>
    void fill(Number * mask, Number hidden) const {
        std::fill_n(mask, n_words * n_columns, hidden);
        std::vector<int32_t> column_of(n_cells);
        for (int64_t slice = 0; slice < n_slices(); slice++) {
            const int32_t n_listed = lists.empty() ? int32_t(n_cells) : int32_t(lists[slice].size());
            for (int32_t column = 0; column < n_listed; column++) column_of[lists.empty() ? column : lists[slice][column]] = column;
            for (int64_t word = slice * words_per_slice(); word < (slice + 1) * words_per_slice(); word++) {
                for (const int32_t cell : seen[word]) mask[word * n_columns + column_of[cell]] = 0;
            }
        }
    }

    std::vector<Cells> seen;                  // by each word
    std::vector<std::vector<int32_t>> lists;  // one for each slice, or none if cells are not listed
    int64_t n_cells = 0, n_columns = 0, n_words = 0;
};

class AttentionInput : public llm_graph_input_attn_kv {
  public:
    explicit AttentionInput(const llm_graph_context & graph)
        : llm_graph_input_attn_kv(graph.hparams, graph.cparams, static_cast<const llama_kv_cache_context *>(graph.mctx)) {
        if (!cparams.kv_unified) throw std::runtime_error("Llama 3.2 Vision needs a unified KV cache");
        read_cache(graph.ubatch);
        self_k_idxs = mctx->build_input_k_idxs(graph.ctx0, graph.ubatch);
        self_v_idxs = mctx->build_input_v_idxs(graph.ctx0, graph.ubatch);
        self_k_rot = mctx->get_k_rot();
        self_v_rot = mctx->get_v_rot();

        const ggml_type mask_type = cparams.flash_attn ? GGML_TYPE_F16 : GGML_TYPE_F32;
        self_attn_mask = words.new_mask(graph.ctx0, mask_type);
        ggml_set_input(positions = ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, graph.n_tokens));
        if (!has_pictures) return;
        cross_mask = pictures.new_mask(graph.ctx0, mask_type);
        ggml_set_input(sees_picture = ggml_new_tensor_2d(graph.ctx0, GGML_TYPE_F32, 1, graph.n_tokens));
    }

    bool can_reuse(const llm_graph_params & params) override {
        mctx = static_cast<const llama_kv_cache_context *>(params.mctx);
        read_cache(params.ubatch);
        return words.fits(self_attn_mask) && (sees_picture ? has_pictures && pictures.fits(cross_mask) : !has_pictures);
    }

    void set_input(const llama_ubatch * batch) override {
        mctx->set_input_k_idxs(self_k_idxs, batch);
        mctx->set_input_v_idxs(self_v_idxs, batch);
        words.fill(self_attn_mask);
        ggml_backend_tensor_set(positions, word_counts.data(), 0, ggml_nbytes(positions));
        if (!sees_picture) return;
        pictures.fill(cross_mask);
        ggml_backend_tensor_set(sees_picture, picture_flags.data(), 0, ggml_nbytes(sees_picture));
    }

    // For RoPE, a word's position is the number of words before it.
    ggml_tensor * positions = nullptr;
    // This is 1 for a word that sees a picture, and 0 for any other. It is null if no word of the batch sees one.
    ggml_tensor * sees_picture = nullptr;
    llm_attn_mask cross_mask;

  private:
    void read_cache(const llama_ubatch & batch) {
        std::vector<Cells> seen_words, seen_pictures;
        sequences.clear(), word_counts.clear(), picture_flags.clear();
        has_pictures = false;
        for (uint32_t word = 0; word < batch.n_tokens; word++) {
            const llama_seq_id id = batch.seq_id[word][0];
            const Sequence & sequence = sequences.try_emplace(id, mctx->get_cells(id), id).first->second;
            // llama.cpp sizes its buffers with a batch that is not in the cache, and that must get the largest graph.
            if (!sequence.has_word(batch.pos[word])) {
                words = pictures = {{}, *mctx, batch, cparams.fused_kv_rows};
                has_pictures = true;
                return;
            }
            const Cells text = sequence.words_until(batch.pos[word]), group = sequence.pictures_before(batch.pos[word]);
            seen_words.push_back(text);
            word_counts.push_back(text.size() - 1);
            // Attention to nothing would give NaN. So a word with no picture attends to itself, and the result is dropped.
            seen_pictures.push_back(group.size() ? group : Cells{text.last - 1, text.last});
            picture_flags.push_back(group.size() ? 1 : 0);
            has_pictures |= group.size() > 0;
        }
        words = {std::move(seen_words), *mctx, batch, cparams.fused_kv_rows};
        pictures = {std::move(seen_pictures), *mctx, batch, cparams.fused_kv_rows};
    }

    std::map<llama_seq_id, Sequence> sequences;  // `words` and `pictures` point into these
    Visibility words, pictures;
    std::vector<int32_t> word_counts;
    std::vector<float> picture_flags;
    bool has_pictures = false;
};

}  // namespace mllama
