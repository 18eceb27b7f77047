/* Prints how many products a second one core can add up with no memory involved: of 16-bit inputs, then of 8-bit. */
#include <immintrin.h>
#include <stdio.h>
#include <time.h>

#ifdef __AVX512BW__
typedef __m512i Vector;
#else
typedef __m256i Vector;
#endif

#ifdef __AVX512VNNI__
#define WIDE(sum) __asm__ volatile("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(input))
#define NARROW(sum) __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(input))
#else
#define WIDE(sum) __asm__ volatile("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(spare) : "x"(input))
#define NARROW(sum) __asm__ volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(spare) : "x"(input))
#endif

enum { SUMS = 12, STEPS = 200000, ROUNDS = 200 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline __attribute__((always_inline)) double rate(int input_bytes) {
    Vector sums[SUMS] = {0}, input = {0}, spare __attribute__((unused));
    double best = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
            for (int i = 0; i < SUMS; i++)
                if (input_bytes == 2) WIDE(sums[i]);
                else NARROW(sums[i]);
        }
        double seconds = now() - start;
        best = seconds < best ? seconds : best;
    }
    return (double)STEPS * SUMS * sizeof(Vector) / input_bytes / best;
}

int main(void) { printf("%g %g\n", rate(2), rate(1)); }
