// Computes random graphs with the accelerator, and in F32 with the stock backend, and prints how far they differ.
// Usage: compare_kernels LIBRARY_DIR KERNELS OPERATION QUIRK N_SEEDS
// Each line has the seed, the worst row's relative error, and the operations our kernels took and should have.

#include <algorithm>
#include <cstdio>
#include <map>
#include <numeric>
#include <string>

#include "accelerator.h"
#include "ggml-cpu.h"
#include "random_tensors.h"

namespace {

ggml_tensor * matmul(Case & c, ggml_type type, int64_t depth, int min_rows) {
    const int64_t columns = c.between(24, 150), planes = c.between(1, 2);
    const int64_t rows = min_rows + c.between(0, c.chance(4) ? 120 : 10);
    ggml_tensor * input = c.noise(GGML_TYPE_F32, {depth, rows, planes}, {1, true, 50, 1e15f, c.chance(2) ? NAN : INFINITY});
    auto project = [&] {
        // Extreme rows of weights are extreme columns of the output.
        ggml_tensor * out = c.counted(ggml_mul_mat(c.ctx, c.noise(type, {depth, columns}, {2 / std::sqrt(float(depth)), true, 4, 3}), input));
        if (c.quirk != extreme_rows && c.chance(2)) out = c.counted(ggml_add(c.ctx, out, c.noise(GGML_TYPE_F32, {columns}, {})));
        // The stock clamp turns NaN into a number.
        return c.quirk == plain && c.chance(3) ? c.counted(ggml_clamp(c.ctx, out, -1.5f, 1)) : out;
    };
    // Several on one input, as queries and keys are: the later ones reuse the first one's copy.
    ggml_tensor * outs[2];
    for (auto & out : outs) {
        // A change in place must reach the second one, though.
        if (&out != outs && columns % 4 == 0) c.earlier = {outs[0], ggml_neg_inplace(c.ctx, input)};
        out = project();
        // The stock activations round to F16.
        switch (c.quirk == extreme_rows ? -1 : c.between(0, 5)) {
            case 0: out = c.counted((columns % 2 ? ggml_gelu : ggml_gelu_erf)(c.ctx, out)); break;
            case 1: out = c.counted(ggml_gelu_quick(c.ctx, out)); break;
            case 2: out = c.counted(ggml_silu(c.ctx, out)); break;
            case 3:
                c.n_expected += out->op != GGML_OP_CLAMP;
                // ggml's allocator often puts the sum where the residual was.
                out = (rows % 2 ? ggml_add_inplace : ggml_add)(c.ctx, c.noise(GGML_TYPE_F32, {columns, rows, planes}, {}), out);
                break;
            case 4: {
                const auto gated = c.chance(2) ? ggml_swiglu_split : ggml_geglu_split;
                out = c.counted(gated(c.ctx, out, project()));
            }
        }
    }
    return ggml_concat(c.ctx, outs[0], outs[1], 0);
}

template <ggml_type type>
ggml_tensor * float_matmul(Case & c) { return matmul(c, type, c.between(1, c.chance(4) ? 3300 : 200), 12); }

template <ggml_type type, int min_rows = 1>
ggml_tensor * block_matmul(Case & c) {
    return matmul(c, type, ggml_blck_size(type) * c.between(1, 1280 / ggml_blck_size(type)), min_rows);
}

ggml_tensor * int8_matmul(Case & c) {
    const ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0}, type = types[c.between(0, 2)];
    const int64_t depth = c.chance(8) ? c.between(3000, 3500) : c.between(32, 300);
    return matmul(c, type, depth - depth % ggml_blck_size(type), 128);
}

// ggml itself reads every type that is converted, so one stands for all.
ggml_tensor * converted_matmul(Case & c) { return matmul(c, GGML_TYPE_IQ3_S, c.chance(4) ? 512 : 256, 320); }

// A mixture's layer, as llama.cpp builds it. Some tokens take fewer experts, which is marked with -1.
ggml_tensor * experts(Case & c) {
    const ggml_type types[] = {GGML_TYPE_Q8_0, GGML_TYPE_Q4_K, GGML_TYPE_MXFP4}, type = types[c.between(0, 2)];
    const int64_t n_experts = c.between(2, 6), n_used = c.between(2, n_experts), n_tokens = c.between(1, c.chance(3) ? 130 : 6);
    const int64_t depth = ggml_blck_size(type) * c.between(1, 2), columns = c.between(24, 70);
    ggml_tensor * ranks = c.allocate(ggml_new_tensor_2d(c.ctx, GGML_TYPE_I32, n_experts, n_tokens));
    for (int32_t *row = static_cast<int32_t *>(ranks->data), *end = row + n_experts * n_tokens; row < end; row += n_experts) {
        std::iota(row, row + n_experts, 0);
        std::shuffle(row, row + n_experts, c.random);
        if (c.chance(9)) row[1] = -1;
    }
    ggml_tensor * chosen = ggml_view_2d(c.ctx, ranks, n_used, n_tokens, ranks->nb[1], 0);
    ggml_tensor * input = c.noise(GGML_TYPE_F32, {depth, c.chance(2) ? 1 : n_used, n_tokens}, {1, true, 50, 1e15f, NAN});
    auto project = [&] {
        ggml_tensor * weights = c.noise(type, {depth, columns, n_experts}, {2 / std::sqrt(float(depth)), false, 4, 3});
        return c.counted(ggml_mul_mat_id(c.ctx, weights, input, chosen));
    };
    ggml_tensor * out = project();
    if (c.quirk != extreme_rows && c.chance(2)) return c.counted(ggml_swiglu_split(c.ctx, out, project()));

    ggml_tensor * weighted = c.counted(ggml_mul(c.ctx, out, c.noise(GGML_TYPE_F32, {1, n_used, n_tokens}, {})), 2 * n_used);
    for (int i = 0; i < n_used; i++) c.earlier.push_back(ggml_view_2d(c.ctx, weighted, columns, n_tokens, weighted->nb[2], i * weighted->nb[1]));
    return std::accumulate(c.earlier.begin() + 1, c.earlier.end(), c.earlier[0], [&](auto sum, auto one) { return ggml_add(c.ctx, sum, one); });
}

ggml_tensor * convolution(Case & c) {
    const int64_t n_taps = c.between(2, 6), channels = c.between(8, 600), n_tokens = c.between(1, c.chance(2) ? 80 : 5), n_seqs = c.between(1, 3);
    ggml_tensor * state = c.noise(GGML_TYPE_F32, {n_taps - 1, channels, n_seqs}, {});
    ggml_tensor * tokens = c.noise(GGML_TYPE_F32, {channels, n_tokens, n_seqs}, {1, true, 5, 3, NAN});
    ggml_tensor * input = c.counted(ggml_concat(c.ctx, state, ggml_transpose(c.ctx, tokens), 0));
    ggml_tensor * sums = c.allocate(c.counted(ggml_ssm_conv(c.ctx, input, c.noise(GGML_TYPE_F32, {n_taps, channels}, {}))));
    if (c.chance(2)) return sums;
    ggml_tensor * out = c.counted(ggml_silu(c.ctx, sums));
    ggml_backend_tensor_alloc(sums->buffer, out, sums->data);  // in place, as ggml's allocator has it
    return out;
}

// The result holds the new state too. Extreme rows make some tokens forget everything.
ggml_tensor * delta_net(Case & c) {
    const int64_t size = 16 * c.between(1, 8), key_heads = c.between(1, 2), heads = key_heads * c.between(1, 2);
    const int64_t n_tokens = c.between(1, c.chance(2) ? 60 : 18), n_seqs = c.between(1, 2);
    auto rows = [&](int64_t width, int64_t n_heads, Case::Noise noise) { return c.noise(GGML_TYPE_F32, {width, n_heads, n_tokens, n_seqs}, noise); };
    ggml_tensor *q = rows(size, key_heads, {1, true, 5, 3}), *k = rows(size, key_heads, {1.5f / std::sqrt(float(size)), true});
    ggml_tensor * v = rows(size, heads, {1, true, 30, 1e3f, NAN});
    ggml_tensor * log_decays = ggml_neg(c.ctx, ggml_abs(c.ctx, rows(1, heads, {0.3f, false, 1, 1e3f})));
    ggml_tensor *betas = ggml_sigmoid(c.ctx, rows(1, heads, {4})), *state = c.noise(GGML_TYPE_F32, {size, size, heads, n_seqs}, {});
    return c.counted(ggml_gated_delta_net(c.ctx, q, k, v, log_decays, betas, state, 1));
}

// Each query sees one stretch of keys, which may be empty. Listed cells end in padding.
ggml_tensor * random_mask(Case & c, int64_t n_keys, int64_t n_queries, int64_t slices, int64_t n_listed, bool causal) {
    ggml_tensor * mask = c.allocate(ggml_new_tensor_4d(c.ctx, GGML_TYPE_F16, n_keys, n_queries, 1, slices));
    auto * bias = static_cast<ggml_fp16_t *>(mask->data);
    const int max_bias = c.between(0, 1) * 100;
    for (int64_t slice = 0; slice < slices; slice++) {
        const int first = c.chance(3) ? 0 : c.between(0, n_keys - 1), ragged = c.between(0, 2);
        // Consecutive tokens see one more key each, and under a sliding window they lose one.
        const bool sliding = causal && c.chance(2);
        for (int64_t query = 0; query < n_queries; query++) {
            const int last = causal ? n_listed - n_queries + query + 1 : ragged && c.chance(2) ? c.between(first, n_keys) : n_keys;
            const int start = first + sliding * query, end = std::min<int>(n_listed, last);
            for (int key = 0; key < n_keys; key++) {
                *bias++ = ggml_fp32_to_fp16(key < start || key >= end ? -INFINITY : c.between(-max_bias, max_bias) / 100.0f);
            }
        }
    }
    return mask;
}

template <bool int8, bool decoding = false, ggml_type type = GGML_TYPE_F16>
ggml_tensor * attention(Case & c) {
    const int64_t key_size = GGML_PAD(c.between(1, c.chance(5) ? 260 : 80), ggml_blck_size(type));
    const int64_t value_size = GGML_PAD(c.chance(2) ? key_size + 7 : c.between(8, 140), ggml_blck_size(type));
    const int64_t n_queries = int8 || decoding ? c.between(1, !c.chance(2) ? 5 : int8 ? 110 : 48) : c.between(49, 110);
    const int64_t kv_heads = c.between(1, 2), slices = c.between(1, 2);
    const int64_t n_cells = c.between(1, decoding ? 700 : 400), heads = kv_heads * c.between(1, 3);
    const bool listed = c.chance(3), masked = listed || c.chance(2), bad_key = c.chance(2);
    const int64_t n_keys = listed ? c.between(1, n_cells) : n_cells, n_listed = listed ? c.between(1, n_keys) : n_keys;
    ggml_tensor * cells = listed ? c.allocate(ggml_new_tensor_2d(c.ctx, GGML_TYPE_I32, n_keys, slices)) : nullptr;
    for (int64_t at = 0; listed && at < n_keys * slices; at++) {
        static_cast<int32_t *>(cells->data)[at] = at % n_keys < n_listed ? c.between(0, n_cells - 1) : -1;
    }

    // Three layers, of which the last may share the mask of the one before.
    ggml_tensor *out = nullptr, *mask = nullptr;
    for (int layer = 0; layer < 3; layer++) {
        if (masked && (layer < 2 || c.chance(3))) mask = random_mask(c, n_keys, n_queries, slices, n_listed, decoding && !c.chance(3));
        ggml_tensor * q = c.noise(GGML_TYPE_F32, {key_size, n_queries, heads, slices}, {3, true, 2, 3});
        ggml_tensor * k = c.noise(type, {key_size, n_cells, kv_heads, listed ? 1 : slices}, {1, true, 4, 2, bad_key ? NAN : 0});
        // In int8 the values lose their mean, which a huge one would set.
        ggml_tensor * v = c.noise(type, {value_size, n_cells, kv_heads, listed ? 1 : slices},
                                  {1, true, 30, int8 ? 3.0f : 1e4f, bad_key ? 0 : INFINITY});
        const float scale = 1 / std::sqrt(key_size);
        ggml_tensor * node = c.counted(listed ? ggml_flash_attn_ext_rows(c.ctx, q, k, v, mask, cells, scale, 0, 0)
                                              : ggml_flash_attn_ext(c.ctx, q, k, v, mask, scale, 0, 0));
        out = out ? ggml_concat(c.ctx, out, node, 1) : node;
    }
    return out;
}

ggml_tensor * any_rows(Case & c, float extreme) {
    const std::vector<int64_t> ne = {c.between(2, 900), c.between(1, 30), c.between(1, 3), c.between(1, 2)};
    return c.noise(GGML_TYPE_F32, ne, {9, true, 100, extreme, NAN});
}

ggml_tensor * norm(Case & c) {
    const auto normalise = c.chance(2) ? ggml_norm : ggml_rms_norm;
    ggml_tensor * first = c.allocate(c.counted(normalise(c.ctx, any_rows(c, 1e10f), 1e-5f)));
    ggml_tensor * out = first;
    if (c.chance(3)) {
        out = c.counted(ggml_scale(c.ctx, out, 0.3f));
        ggml_backend_tensor_alloc(first->buffer, out, first->data);
    }
    for (auto follow : {ggml_mul, ggml_add}) {
        if (c.chance(3)) continue;
        out = c.counted(follow(c.ctx, out, c.noise(GGML_TYPE_F32, {out->ne[0]}, {})));
        ggml_backend_tensor_alloc(first->buffer, out, first->data);  // in place, as ggml's allocator has it
    }
    return out;
}

ggml_tensor * cast(Case & c) { return ggml_cast(c.ctx, c.counted(ggml_cast(c.ctx, any_rows(c, 1e5f), GGML_TYPE_F16)), GGML_TYPE_F32); }

const std::map<std::string, ggml_tensor * (*)(Case &)> operations = {
    {"f16", float_matmul<GGML_TYPE_F16>},
    {"bf16", float_matmul<GGML_TYPE_BF16>},
    {"q4_0", block_matmul<GGML_TYPE_Q4_0>},
    {"q5_0", block_matmul<GGML_TYPE_Q5_0>},
    {"q8_0", block_matmul<GGML_TYPE_Q8_0>},
    {"q4_k", block_matmul<GGML_TYPE_Q4_K>},
    {"q5_k", block_matmul<GGML_TYPE_Q5_K, 2>},
    {"q6_k", block_matmul<GGML_TYPE_Q6_K, 2>},
    {"iq4_nl", block_matmul<GGML_TYPE_IQ4_NL>},
    {"iq4_xs", block_matmul<GGML_TYPE_IQ4_XS>},
    {"mxfp4", block_matmul<GGML_TYPE_MXFP4>},
    {"converted", converted_matmul},
    {"experts", experts},
    {"int8-matmul", int8_matmul},
    {"attention", attention<false>},
    {"decode-attention", attention<false, true>},
    {"q8_0-attention", attention<false, false, GGML_TYPE_Q8_0>},
    {"q8_0-decode-attention", attention<false, true, GGML_TYPE_Q8_0>},
    {"int8-attention", attention<true>},
    {"convolution", convolution},
    {"delta-net", delta_net},
    {"norm", norm},
    {"cast", cast},
};

const std::map<std::string, Quirk> quirks = {
    {"plain", plain}, {"outliers", outliers}, {"extreme-rows", extreme_rows}, {"not-finite", not_finite}};

const ggml_tensor * compute(ggml_backend_t backend, Case & c, ggml_tensor * out) {
    ggml_cgraph * graph = ggml_new_graph(c.ctx);
    for (ggml_tensor * node : c.earlier) ggml_build_forward_expand(graph, node);
    ggml_build_forward_expand(graph, out);
    for (ggml_tensor * t = ggml_get_first_tensor(c.ctx); t; t = ggml_get_next_tensor(c.ctx, t)) {
        if (t->view_src) ggml_backend_view_init(t);
        else if (!t->data) c.allocate(t);
        if (t->op && !t->view_src) ggml_backend_tensor_memset(t, 0xFF, 0, ggml_nbytes(t));  // NaN
    }
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) std::abort();
    return out;
}

// A row must be finite on both sides, or on neither.
double worst_row_error(const ggml_tensor * ours, const ggml_tensor * exact) {
    const auto *found = static_cast<const float *>(ours->data), *wanted = static_cast<const float *>(exact->data);
    double worst = 0;
    for (int64_t row = 0; row < ggml_nrows(exact); row++) {
        double error = 0, size = 1e-60, our_size = 0;
        for (int64_t i = row * exact->ne[0]; i < (row + 1) * exact->ne[0]; i++) {
            error += std::pow(double(found[i]) - wanted[i], 2);
            size += std::pow(wanted[i], 2), our_size += std::pow(found[i], 2);
        }
        if (std::isfinite(size) != std::isfinite(our_size)) return INFINITY;
        if (std::isfinite(size)) worst = std::max(worst, std::sqrt(error / size));
    }
    return worst;
}

template <typename... Arguments>
void configure(ggml_backend_t stock, const char * setter, Arguments... arguments) {
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(stock));
    reinterpret_cast<void (*)(ggml_backend_t, Arguments...)>(ggml_backend_reg_get_proc_address(cpu, setter))(stock, arguments...);
}

}  // namespace

int main(int, char ** argv) {
    ggml_backend_load_all_from_path(argv[1]);
    ggml_backend_t stock = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
    configure(stock, "ggml_backend_set_n_threads", 1);
    configure(stock, "ggml_backend_cpu_set_use_ref", true);
    const auto build = operations.at(argv[3]);
    const bool int8 = std::string(argv[3]).rfind("int8", 0) == 0;

    for (int seed = 0; seed < std::atoi(argv[5]); seed++) {
        Case c(seed, false, quirks.at(argv[4])), exact(seed, true, quirks.at(argv[4]));
        ggml_backend_dev_t device = lv_accelerator_new(argv[2], int8, nullptr, seed % 5 + 1, [](void *) { return false; }, nullptr);
        if (!device) return std::fputs("no such kernels\n", stderr), 1;
        ggml_backend_t ours = ggml_backend_dev_init(device, nullptr);
        const double error = worst_row_error(compute(ours, c, build(c)), compute(stock, exact, build(exact)));
        std::printf("%d %g %d %d\n", seed, error, int(lv_accelerator_operations(device)), c.n_expected);
        ggml_backend_free(ours);
        lv_accelerator_free(device);
    }
    ggml_backend_free(stock);
}
