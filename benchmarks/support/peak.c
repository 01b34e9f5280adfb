// The most Gop/s that this x86 processor's multipliers give, with no memory access. Usage: peak KERNELS BITS THREADS

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { rounds = 50000000, sums = 12 };

#define REPEAT(instructions) \
    for (long i = 0; i < rounds; i++) __asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" instructions "\n.endr")

static int bits, is_avx512, has_vnni;

static void * multiply(void * unused) {
    __asm__ volatile("vzeroall");
    if (is_avx512 && bits == 16) REPEAT("vpdpwssd %zmm14, %zmm15, %zmm\\n");
    else if (is_avx512) REPEAT("vpdpbusd %zmm14, %zmm15, %zmm\\n");
    else if (has_vnni && bits == 16) REPEAT("{vex} vpdpwssd %ymm14, %ymm15, %ymm\\n");
    else if (has_vnni) REPEAT("{vex} vpdpbusd %ymm14, %ymm15, %ymm\\n");
    else if (bits == 16) REPEAT("vpmaddwd %ymm14, %ymm15, %ymm13\nvpaddd %ymm13, %ymm\\n, %ymm\\n");
    else REPEAT("vpmaddubsw %ymm14, %ymm15, %ymm13\nvpaddw %ymm13, %ymm\\n, %ymm\\n");
    return unused;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char ** argv) {
    if (argc != 4) return 2;
    is_avx512 = !strncmp(argv[1], "avx512", 6), has_vnni = strcmp(argv[1], "avx2"), bits = atoi(argv[2]);
    const int n_threads = atoi(argv[3]), operations = 2 * (is_avx512 ? 512 : 256) / bits;
    pthread_t threads[n_threads];
    const double start = now();
    for (int i = 0; i < n_threads; i++) pthread_create(&threads[i], NULL, multiply, NULL);
    for (int i = 0; i < n_threads; i++) pthread_join(threads[i], NULL);
    printf("%f\n", (double) n_threads * rounds * sums * operations / (now() - start) / 1e9);
}
