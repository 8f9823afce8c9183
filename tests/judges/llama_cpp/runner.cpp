// runner MODEL OUT logits|states TOKEN...: writes float32 logits, or the last hidden states, for every position.
// llama.cpp's own tools take text and keep only the last position.

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

int main(int argc, char** argv) {
    const int count = argc - 4;
    const bool wants_states = std::strcmp(argv[3], "states") == 0;
    ggml_backend_load_all_from_path(BACKENDS);
    llama_backend_init();
    llama_model_params model_options = llama_model_default_params();
    model_options.n_gpu_layers = 0;
    llama_model* model = llama_model_load_from_file(argv[1], model_options);
    if (!model) return 1;

    llama_context_params options = llama_context_default_params();
    options.n_ctx = 256;
    options.n_batch = options.n_ubatch = 64;
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.embeddings = wants_states;
    options.pooling_type = LLAMA_POOLING_TYPE_NONE;
    llama_context* context = llama_init_from_model(model, options);
    if (!context) return 1;

    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = std::atoi(argv[4 + i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    if (llama_decode(context, batch) != 0) return 1;

    const int width = wants_states ? llama_model_n_embd(model) : llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::FILE* out = std::fopen(argv[2], "wb");
    for (int i = 0; i < count; i++) {
        const float* row = wants_states ? llama_get_embeddings_ith(context, i) : llama_get_logits_ith(context, i);
        std::fwrite(row, sizeof(float), width, out);
    }
    return std::fclose(out);
}
