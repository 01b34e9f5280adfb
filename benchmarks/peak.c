// The most GFLOP/s that this x86 processor's multipliers give, with no memory access. Usage: peak KERNELS THREADS

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { rounds = 150000000, sums = 14 };

#define REPEAT(instruction) \
    for (long i = 0; i < rounds; i++) __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction "\n.endr")

static void * multiply(void * kernels) {
    __asm__ volatile("vzeroall");
    if (!strcmp(kernels, "avx512-bf16")) REPEAT("vdpbf16ps %zmm14, %zmm15, %zmm\\n");
    if (!strcmp(kernels, "avx512")) REPEAT("vfmadd231ps %zmm14, %zmm15, %zmm\\n");
    if (!strcmp(kernels, "avx2")) REPEAT("vfmadd231ps %ymm14, %ymm15, %ymm\\n");
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char ** argv) {
    if (argc != 3) return 2;
    const int n_threads = atoi(argv[2]);
    const int flop = !strcmp(argv[1], "avx512-bf16") ? 64 : !strcmp(argv[1], "avx512") ? 32 : 16;
    pthread_t threads[n_threads];
    const double start = now();
    for (int i = 0; i < n_threads; i++) pthread_create(&threads[i], NULL, multiply, argv[1]);
    for (int i = 0; i < n_threads; i++) pthread_join(threads[i], NULL);
    printf("%f\n", (double) n_threads * rounds * sums * flop / (now() - start) / 1e9);
}
