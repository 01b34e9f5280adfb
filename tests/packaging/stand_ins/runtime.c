// Preloaded, it stands in for CUDA's runtime and cuBLAS, so that ggml's real CUDA backend runs with no GPU.
// Memory is the host's, and no kernel computes anything. It keeps to the rules of capturing a graph.
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

// Set this to make the next capture run out of memory at its first kernel.
int should_fail_capture, graphs_launched;
static int is_capturing, last_error;

#define DOES_NOTHING(name) int name() { return 0; }
#define MAKES_A_HANDLE(name) int name(void ** handle) { return *handle = &last_error, 0; }

DOES_NOTHING(cudaSetDevice) DOES_NOTHING(cudaSetDeviceFlags) DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaStreamDestroy) DOES_NOTHING(cudaStreamWaitEvent) DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaEventRecord) DOES_NOTHING(cudaEventSynchronize) DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaGraphDestroy) DOES_NOTHING(cudaGraphExecDestroy) DOES_NOTHING(cudaGraphExecUpdate)
DOES_NOTHING(cudaMemcpy2DAsync) DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaPushCallConfiguration) DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(cublasDestroy_v2) DOES_NOTHING(cublasSetMathMode) DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2) DOES_NOTHING(cublasGemmEx) DOES_NOTHING(cublasGemmStridedBatchedEx)
DOES_NOTHING(cublasGemmBatchedEx) DOES_NOTHING(cublasSgemm_v2)
MAKES_A_HANDLE(cudaStreamCreateWithFlags) MAKES_A_HANDLE(cudaEventCreateWithFlags)
MAKES_A_HANDLE(cudaGraphInstantiate) MAKES_A_HANDLE(cublasCreate_v2)

int cudaGetDeviceCount(int * count) { return *count = 1, 0; }
int cudaGetDevice(int * device) { return *device = 0, 0; }
int cudaDeviceGetAttribute(int * value) { return *value = 0, 0; }
int cudaDeviceGetPCIBusId(char * id) { return strcpy(id, "0000:00:00.0"), 0; }
int cudaMemGetInfo(size_t * free, size_t * total) { return *free = *total = 8ul << 30, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int * blocks) { return *blocks = 1, 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes * out) { return *out = (struct cudaFuncAttributes) {0}, 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp * out) {
    *out = (struct cudaDeviceProp) {.name = "Stand-in", .major = 9, .totalGlobalMem = 8ul << 30, .warpSize = 32,
                                    .multiProcessorCount = 8, .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10};
    return 0;
}

int cudaMalloc(void ** memory, size_t size) { return posix_memalign(memory, 256, size) ? cudaErrorMemoryAllocation : (memset(*memory, 0, size), 0); }
int cudaMallocHost(void ** memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFree(void * memory) { return free(memory), 0; }
int cudaFreeHost(void * memory) { return free(memory), 0; }
int cudaMemsetAsync(void * memory, int value, size_t size) { return memset(memory, value, size), 0; }
int cudaMemset(void * memory, int value, size_t size) { return memset(memory, value, size), 0; }
// Results are zeros, since memory that no kernel has written may hold anything.
int cudaMemcpyAsync(void * to, const void * from, size_t size, int kind) { return kind == cudaMemcpyDeviceToHost ? cudaMemset(to, 0, size) : 0; }

int cudaGetLastError(void) { return __atomic_exchange_n(&last_error, 0, __ATOMIC_RELAXED); }
int cudaPeekAtLastError(void) { return last_error; }

int cudaLaunchKernelExC() {
    if (!is_capturing || !should_fail_capture) return 0;
    should_fail_capture = 0;
    return last_error = cudaErrorMemoryAllocation;
}
int __cudaLaunchKernel() { return cudaLaunchKernelExC(); }

int cudaStreamBeginCapture() { return is_capturing++ ? cudaErrorIllegalState : 0; }
int cudaStreamEndCapture() { return is_capturing-- ? 0 : cudaErrorIllegalState; }
int cudaStreamIsCapturing(void * stream, int * status) { return *status = is_capturing, 0; }
int cudaStreamSynchronize(cudaStream_t stream) { return is_capturing && stream != (cudaStream_t) 2 ? cudaErrorStreamCaptureUnsupported : 0; }
int cudaGraphGetNodes(void * graph, void * nodes, size_t * count) { return *count = 0, 0; }
int cudaGraphLaunch() { return graphs_launched++, 0; }
