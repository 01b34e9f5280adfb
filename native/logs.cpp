// Queues llama.cpp's log for Python, and keeps each thread's error lines, as only the log says why a call failed.
// Also turns llama.cpp's failed assertions into errors, where that is safe.

#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "bridge.h"
#include "exception_guard.h"
#include "mtmd-helper.h"

namespace {

constexpr size_t max_queued_lines = 4096;
constexpr size_t max_error_size = 4096;

struct Line {
    ggml_log_level level = GGML_LOG_LEVEL_INFO;
    std::string text;
};

struct Queue {
    std::mutex mutex;
    std::deque<Line> lines;
};

// Never destroyed, as other threads may still log while the process exits.
Queue & queue = *new Queue;

thread_local Line partial_line;
thread_local std::string errors;
thread_local std::string last_returned;

void on_log(ggml_log_level level, const char * text, void *) {
    lv::guarded(false, [&] {
        if (level != GGML_LOG_LEVEL_CONT) partial_line.level = level;
        partial_line.text += text;
        if (partial_line.text.empty() || partial_line.text.back() != '\n') return true;
        partial_line.text.pop_back();
        if (partial_line.level == GGML_LOG_LEVEL_ERROR) lv::record_error(partial_line.text.c_str());

        std::lock_guard lock(queue.mutex);
        if (queue.lines.size() == max_queued_lines) queue.lines.pop_front();
        queue.lines.push_back({partial_line.level, std::exchange(partial_line.text, {})});
        return true;
    });
}

// ggml aborts the process if this returns, so it throws where that is safe. While a file is read or a graph is built,
// an exception ends only that call. Inside a backend (a "ggml-" folder) it would leave the other threads waiting for
// ever. Running out of memory is safe even there, as a GPU's backend allocates on the calling thread.
void on_failed_assertion(const char * message) {
    const std::string text = message, file = text.substr(0, text.find(':', 2));  // after any drive's letter
    const size_t name = file.find_last_of("/\\") + 1, folder = file.find_last_of("/\\", name - 2) + 1;
    if (text.compare(folder, 5, "ggml-") != 0 || lv_is_out_of_memory()) throw std::runtime_error(text.substr(name));
    // Python will not get to read the log, and it holds the reason: the message may be only "CUDA error".
    std::fprintf(stderr, "%s%s\n", errors.c_str(), message);
}

}  // namespace

void lv::record_error(const char * reason) noexcept try {
    if (errors.size() < max_error_size) errors.append(reason).push_back('\n');
} catch (const std::bad_alloc &) {
    // The call still fails, only without its reason.
}

void lv_capture_logs(void) {
    ggml_set_abort_callback(on_failed_assertion);
    llama_log_set(on_log, nullptr);
    mtmd_helper_log_set(on_log, nullptr);
}

const char * lv_take_log(ggml_log_level * level) {
    std::lock_guard lock(queue.mutex);
    if (queue.lines.empty()) return nullptr;
    *level = queue.lines.front().level;
    last_returned = std::move(queue.lines.front().text);
    queue.lines.pop_front();
    return last_returned.c_str();
}

const char * lv_take_error(void) {
    last_returned = std::exchange(errors, {});
    return last_returned.c_str();
}

bool lv_is_out_of_memory(void) {
    // As ggml, llama.cpp, the C++ library, CUDA, cuBLAS and Vulkan say it.
    constexpr const char * phrases[] = {"ailed to allocate", "unable to allocate", "insufficient memory", "bad_alloc",
                                        "bad allocation", "out of memory", "allocation failed", "ErrorOutOf"};
    return std::any_of(std::begin(phrases), std::end(phrases),
                       [](const char * phrase) { return errors.find(phrase) != std::string::npos; });
}
