// Another package's ggml. It ends the process if it is given one of our calls.
#include <unistd.h>

#define TRAP(name) void name(void) { _exit(86); }

TRAP(ggml_init)
TRAP(ggml_backend_dev_count)
TRAP(ggml_backend_cpu_buffer_type)
TRAP(ggml_graph_compute)
TRAP(gguf_get_n_kv)
TRAP(llama_backend_init)
TRAP(llama_model_get_vocab)
TRAP(mtmd_init_from_file)
