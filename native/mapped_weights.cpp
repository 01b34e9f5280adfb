// A model's weights are mapped from its file. If the file is cut short, as `cp` does to its target, reading
// them raises SIGBUS, which would end the process. The handler here puts zeros in their place instead, so
// that the pass can finish and its caller can report the loss.
#include "bridge.h"

#ifdef _WIN32

// Windows does not let a mapped file be cut short.
bool lv_guard_mappings(const llama_model *) { return true; }
bool lv_has_lost_mapping(const llama_model *) { return false; }
void lv_free_model(llama_model * model) { llama_model_free(model); }

#else

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

#include "exception_guard.h"
#include "llama-model.h"

namespace {

// The handler can take no lock, so a record is never freed. One that has no model is used again.
struct Mapping {
    std::atomic<const llama_model *> model{nullptr};
    std::atomic<uintptr_t> begin{0}, end{0};
    std::atomic<bool> is_lost{false};
    Mapping * next = nullptr;
};

std::atomic<Mapping *> mappings{nullptr};
std::mutex adding;
struct sigaction earlier_action;

void on_bus_error(int number, siginfo_t * info, void * context) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    for (Mapping * one = mappings; one; one = one->next) {
        if (one->model && one->begin <= address && address < one->end) {
            one->is_lost = true;
            void * begin = reinterpret_cast<void *>(one->begin.load());
            if (mmap(begin, one->end - one->begin, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) == begin) {
                return;
            }
        }
    }
    // The fault is someone else's.
    if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, info, context);
    } else if (earlier_action.sa_handler != SIG_DFL && earlier_action.sa_handler != SIG_IGN) {
        earlier_action.sa_handler(number);
    } else {
        signal(number, SIG_DFL);
        raise(number);
    }
}

void install_handler() {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier_action);
}

Mapping & unused_record() {
    if (!mappings) {
        install_handler();
    }
    for (Mapping * one = mappings; one; one = one->next) {
        if (!one->model) {
            return *one;
        }
    }
    auto * added = new Mapping;
    added->next = mappings;
    mappings = added;
    return *added;
}

}  // namespace

bool lv_guard_mappings(const llama_model * model) {
    return lv::guarded(false, [&] {
        std::set<ggml_backend_buffer_t> buffers;
        for (const auto & [name, tensor] : llama_internal_get_tensor_map(model)) {
            if (tensor->buffer && std::strcmp(ggml_backend_buffer_name(tensor->buffer), "CPU_Mapped") == 0) {
                buffers.insert(tensor->buffer);
            }
        }
        const std::lock_guard lock(adding);
        for (ggml_backend_buffer_t buffer : buffers) {
            const auto base = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(buffer));
            Mapping & record = unused_record();
            record.begin = base - base % sysconf(_SC_PAGESIZE);
            record.end = base + ggml_backend_buffer_get_size(buffer);
            record.is_lost = false;
            record.model = model;
        }
        return true;
    });
}

bool lv_has_lost_mapping(const llama_model * model) {
    for (Mapping * one = mappings; one; one = one->next) {
        if (one->model == model && one->is_lost) {
            return true;
        }
    }
    return false;
}

void lv_free_model(llama_model * model) {
    for (Mapping * one = mappings; one; one = one->next) {
        if (one->model == model) {
            one->model = nullptr;
        }
    }
    llama_model_free(model);
}

#endif
