// A ggml backend of integrated "GPUs", one for each in STAND_IN_GPUS, with memory of their own.
// They compute with the CPU backend's kernels, and count the graphs that they are given.
#include <stdlib.h>
#include <string.h>

#include "ggml-backend-impl.h"

int graphs_computed;

static const char * names[] = {"StandIn0", "StandIn1"};
static struct ggml_backend_reg registry;
static struct ggml_backend_device devices[2];
static struct ggml_backend_buffer_type memories[2];
static ggml_backend_dev_t cpu;
static enum ggml_status (*cpu_compute)(ggml_backend_t, struct ggml_cgraph *);

static const char * name(ggml_backend_dev_t device) { return names[device - devices]; }
static const char * memory_name(ggml_backend_buffer_type_t memory) { return name(memory->device); }
static const char * backend_name(ggml_backend_t backend) { return name(backend->device); }
static const char * registry_name(ggml_backend_reg_t unused) { return "StandIn"; }
static enum ggml_backend_dev_type type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_IGPU; }
static void room(ggml_backend_dev_t device, size_t * free, size_t * total) { *free = *total = 1ull << 33; }
static ggml_backend_buffer_type_t memory(ggml_backend_dev_t device) { return &memories[device - devices]; }
static bool owns(ggml_backend_dev_t device, ggml_backend_buffer_type_t other) { return other == memory(device); }
static bool can(ggml_backend_dev_t device, const struct ggml_tensor * op) { return cpu->iface.supports_op(cpu, op); }
static ggml_backend_dev_t device_at(ggml_backend_reg_t unused, size_t index) { return &devices[index]; }
static size_t count(ggml_backend_reg_t unused) { return (strlen(getenv("STAND_IN_GPUS")) + 1) / 3; }

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props * out) {
    *out = (struct ggml_backend_dev_props) {.name = name(device), .description = name(device), .type = type(device)};
    room(device, &out->memory_free, &out->memory_total);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph * graph) {
    graphs_computed++;
    return cpu_compute(backend, graph);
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
    cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    for (int i = 0; i < 2; i++) {
        memories[i] = *ggml_backend_cpu_buffer_type();
        memories[i].iface.get_name = memory_name;
        memories[i].device = &devices[i];
        devices[i].reg = &registry;
        devices[i].iface = (struct ggml_backend_device_i) {
            .get_name = name, .get_description = name, .get_memory = room, .get_type = type,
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
