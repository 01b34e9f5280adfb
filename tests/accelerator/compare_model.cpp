// Shows a picture to a model with the accelerator and with the stock backend, where Python cannot run.
// Usage: compare_model KERNELS INT8 MODEL MMPROJ
// Prints the worst cosine of the embeddings and of the logits, and the operations that our kernels took.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "accelerator.h"
#include "llama.h"
#include "mtmd.h"

namespace {

using Rows = std::vector<std::vector<float>>;

void require(bool succeeded) {
    if (!succeeded) std::abort();
}

Rows encode(const char * path, const llama_model * model, ggml_backend_dev_t device) {
    mtmd_context_params params = mtmd_context_params_default();
    params.device = device, params.use_gpu = device, params.warmup = false;
    mtmd_context * encoder = mtmd_init_from_file(path, model, params);
    require(encoder);
    const int width = 336, height = 224;
    std::vector<unsigned char> pixels(3 * width * height);
    std::mt19937 random;
    for (auto & value : pixels) value = random();
    const mtmd_input_part part = {nullptr, mtmd_bitmap_init(width, height, pixels.data())}, *parts = &part;
    mtmd_input_chunks * chunks = mtmd_input_chunks_init();
    require(mtmd_tokenize_from_parts(encoder, chunks, &parts, 1, false) == 0);
    const mtmd_input_chunk * picture = mtmd_input_chunks_get(chunks, 1);  // after its opening tag
    require(mtmd_encode_chunk(encoder, picture) == 0);

    Rows rows(mtmd_input_chunk_get_n_tokens(picture));
    const float * values = mtmd_get_output_embd(encoder);
    for (auto & row : rows) row.assign(values, values + llama_model_n_embd_inp(model)), values += row.size();
    return rows;
}

// The logits after a prompt, and after each of two more tokens.
Rows decode(llama_model * model) {
    llama_context * context = llama_init_from_model(model, llama_context_default_params());
    require(context);
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    Rows rows;
    for (const int n_tokens : {150, 1, 1}) {
        std::vector<llama_token> tokens(n_tokens);
        for (int i = 0; i < n_tokens; i++) tokens[i] = 40 + i;
        require(llama_decode(context, llama_batch_get_one(tokens.data(), n_tokens)) == 0);
        rows.emplace_back(llama_get_logits_ith(context, -1), llama_get_logits_ith(context, -1) + n_vocab);
    }
    return rows;
}

std::pair<Rows, Rows> run(const char * model_path, const char * mmproj_path, ggml_backend_dev_t text, ggml_backend_dev_t vision) {
    ggml_backend_dev_t devices[] = {text, nullptr};
    llama_model_params params = llama_model_default_params();
    params.devices = devices, params.n_gpu_layers = 0;
    llama_model * model = llama_model_load_from_file(model_path, params);
    require(model);
    return {encode(mmproj_path, model, vision), decode(model)};
}

double worst_cosine(const Rows & ours, const Rows & stock) {
    double worst = 1;
    for (size_t row = 0; row < stock.size(); row++) {
        double product = 0, our_size = 0, stock_size = 0;
        for (size_t i = 0; i < stock[row].size(); i++) {
            product += ours[row][i] * stock[row][i], our_size += std::pow(ours[row][i], 2), stock_size += std::pow(stock[row][i], 2);
        }
        const double cosine = product / std::sqrt(our_size * stock_size);
        worst = std::isnan(cosine) ? -1 : std::min(worst, cosine);
    }
    return worst;
}

}  // namespace

int main(int, char ** argv) {
    llama_backend_init();
    auto accelerator = [&](bool int8) { return lv_accelerator_new(argv[1], int8, nullptr, 2, [](void *) { return false; }, nullptr); };
    ggml_backend_dev_t text = accelerator(false), vision = accelerator(std::atoi(argv[2]));
    require(text && vision);
    const auto ours = run(argv[3], argv[4], text, vision), stock = run(argv[3], argv[4], nullptr, nullptr);
    std::printf("%f %f %d %d\n", worst_cosine(ours.first, stock.first), worst_cosine(ours.second, stock.second),
                int(lv_accelerator_operations(vision)), int(lv_accelerator_operations(text)));
}
