// A ggml backend of integrated "GPUs", one for each in STAND_IN_GPUS, with memory of their own.
// They compute with the CPU backend's kernels, and count and time the graphs that they are given.
// STAND_IN_MEMORY makes them discrete, with so many bytes. STAND_IN_FAULT is "wrong", "crash", "error", or one
// of these two habits of real GPUs: "f16 sums" and "no lists of cells".
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

int graphs_computed;
double seconds_computing;
// If set, a graph is not computed, and its result is copied from here. Computing empties the host's caches.
const float * canned_result;
// After so many, every allocation runs out of memory, or one graph does.
int allocations_left = -1, graphs_left = -1, failures;

static const char * names[] = {"StandIn0", "StandIn1"};
static struct ggml_backend_reg registry;
static struct ggml_backend_device devices[2];
static struct ggml_backend_buffer_type memories[2];
static ggml_backend_dev_t cpu;
static pid_t loading_process;
static enum ggml_status (*cpu_compute)(ggml_backend_t, struct ggml_cgraph *);

static bool has_fault(const char * fault) { return !strcmp(getenv("STAND_IN_FAULT") ?: "", fault); }
static const char * name(ggml_backend_dev_t device) { return names[device - devices]; }
static const char * memory_name(ggml_backend_buffer_type_t memory) { return name(memory->device); }
static const char * backend_name(ggml_backend_t backend) { return name(backend->device); }
static const char * registry_name(ggml_backend_reg_t unused) { return "StandIn"; }
static const char * description(ggml_backend_dev_t device) { return getenv("STAND_IN_DESCRIPTION") ?: name(device); }
static void room(ggml_backend_dev_t device, size_t * free, size_t * total) {
    *free = *total = atoll(getenv("STAND_IN_MEMORY") ?: "8589934592");
}
static enum ggml_backend_dev_type type(ggml_backend_dev_t device) {
    if (getpid() != loading_process) abort();  // as CUDA's does
    return getenv("STAND_IN_MEMORY") ? GGML_BACKEND_DEVICE_TYPE_GPU : GGML_BACKEND_DEVICE_TYPE_IGPU;
}
static ggml_backend_buffer_type_t memory(ggml_backend_dev_t device) { return &memories[device - devices]; }
static bool owns(ggml_backend_dev_t device, ggml_backend_buffer_type_t other) { return other == memory(device); }
static bool can(ggml_backend_dev_t device, const struct ggml_tensor * op) {
    if (has_fault("no lists of cells") && op->op == GGML_OP_FLASH_ATTN_EXT && op->src[5]) return false;
    return cpu->iface.supports_op(cpu, op);
}
static ggml_backend_dev_t device_at(ggml_backend_reg_t unused, size_t index) { return &devices[index]; }
static size_t count(ggml_backend_reg_t unused) { return (strlen(getenv("STAND_IN_GPUS")) + 1) / 3; }

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props * out) {
    *out = (struct ggml_backend_dev_props) {.name = name(device), .description = name(device), .type = type(device)};
    room(device, &out->memory_free, &out->memory_total);
}

static bool runs_out(int * left) {
    if (*left < 0 || (*left)-- > 0) return false;
    allocations_left += left == &allocations_left;
    failures++;
    GGML_LOG_ERROR("CUDA error: out of memory\n");
    return true;
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t memory, size_t size) {
    return runs_out(&allocations_left) ? NULL : ggml_backend_cpu_buffer_type()->iface.alloc_buffer(memory, size);
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// As in cuBLAS, a product with F16 weights overflows at F16's limit, unless the node asks for wider sums.
static enum ggml_status compute_with_f16_sums(ggml_backend_t backend, struct ggml_cgraph * graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ggml_tensor * node = graph->nodes[i];
        struct ggml_cgraph one = *graph;
        one.nodes += i, one.n_nodes = 1;
        cpu_compute(backend, &one);
        if (node->op != GGML_OP_MUL_MAT || node->src[0]->type != GGML_TYPE_F16 || node->op_params[0]) continue;
        for (float *sum = node->data, *end = sum + ggml_nelements(node); sum < end; sum++) {
            if (fabsf(*sum) > 65504) *sum = INFINITY;
        }
    }
    return GGML_STATUS_SUCCESS;
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph * graph) {
    if (has_fault("crash")) raise(SIGKILL);
    if (has_fault("f16 sums")) return compute_with_f16_sums(backend, graph);
    if (has_fault("error")) {
        GGML_LOG_ERROR("CUDA error: no kernel image is available\n");
        ggml_abort("src/ggml-cuda/ggml-cuda.cu", 1, "CUDA error");
    }
    if (runs_out(&graphs_left)) ggml_abort("src/ggml-cuda/ggml-cuda.cu", 1, "CUDA error");
    graphs_computed++;
    seconds_computing -= thread_seconds();
    struct ggml_tensor * last = ggml_graph_node(graph, -1);
    if (canned_result) memcpy(last->data, canned_result, ggml_nbytes(last));
    const enum ggml_status status = canned_result ? GGML_STATUS_SUCCESS : cpu_compute(backend, graph);
    seconds_computing += thread_seconds();
    if (has_fault("wrong")) memset(last->data, 0, ggml_nbytes(last) / 8);
    return status;
}

static ggml_backend_t start(ggml_backend_dev_t device, const char * parameters) {
    ggml_backend_t backend = ggml_backend_dev_init(cpu, NULL);
    void (*set_threads)(ggml_backend_t, int) = ggml_backend_reg_get_proc_address(cpu->reg, "ggml_backend_set_n_threads");
    set_threads(backend, 1);
    cpu_compute = backend->iface.graph_compute;
    backend->iface.graph_compute = compute;
    backend->iface.get_name = backend_name;
    backend->device = device;
    return backend;
}

ggml_backend_reg_t ggml_backend_init(void) {
    loading_process = getpid();
    cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    for (int i = 0; i < 2; i++) {
        memories[i] = *ggml_backend_cpu_buffer_type();
        memories[i].iface.get_name = memory_name;
        memories[i].iface.alloc_buffer = allocate;
        memories[i].device = &devices[i];
        devices[i].reg = &registry;
        devices[i].iface = (struct ggml_backend_device_i) {
            .get_name = name, .get_description = description, .get_memory = room, .get_type = type,
            .get_props = properties, .init_backend = start, .get_buffer_type = memory,
            .supports_op = can, .supports_buft = owns,
        };
    }
    registry.api_version = GGML_BACKEND_API_VERSION;
    registry.iface = (struct ggml_backend_reg_i) {
        .get_name = registry_name, .get_device_count = count, .get_device = device_at,
    };
    return &registry;
}
