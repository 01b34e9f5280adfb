// What we read from libllama's private classes. This file is compiled into libllama.

#include "llama-context.h"

extern "C" LLAMA_API bool llama_lists_cells(const llama_context * context) { return context->get_cparams().fused_kv_rows; }
