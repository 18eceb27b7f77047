/* Shared by the AVX2 kernels. They multiply 16-bit integers, which is twice as fast as float32. */
#pragma once

#include <immintrin.h>

#include "kernel.h"

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#ifdef __SANITIZE_ADDRESS__ /* Checking every unrolled copy takes minutes to compile. */
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif

/* Outputs are computed in strips. Inputs are stored in blocks, and a run of them is rounded with one step. */
enum { STRIP = 64, LARGEST_BLOCK = 128, LONGEST_RUN = 1024, MOST_TOKENS_AT_ONCE = 256 };

/* A line of AWQ has an eighth of the bytes of one of GPTQ, so its tasks are wider, to use more of each page. */
enum { AWQ_WIDENING = 4 };

/* Some tokens as integers. A token with large outliers has a second row, for what rounding left over. */
typedef struct {
    const Weight *w;
    const Call *call;
    int64_t first_token, tokens, rows, block, run;
    /* The input at each place of a row. The order is the one in which the kernel unpacks weights. */
    const int32_t *order;
    /* Block b of row r is number b * block_stride + r below. A run's step and offset are at its first block. */
    int64_t block_stride;
    int16_t *values;
    float *steps;
    /* What a weight of -8 throughout would give in each 32-bit lane. It takes the zero point out of unsigned
       products. */
    __m256i *offsets;
    /* For each token its second row, or 0. */
    int32_t second_row[MOST_TOKENS_AT_ONCE];
    int out_of_range;
} Rounded;

/* A task's outputs. A last strip that would be short starts early instead, and skips what is another task's. */
typedef struct {
    int64_t first, count, skipped;
} Span;

enum Status round_tokens(Rounded *x);
void store_span(const Rounded *x, Span span, float *totals, int64_t row_stride);
enum Status multiply_rows(Rounded *x);
enum Status multiply_columns(Rounded *x);
enum Status multiply_panels(Rounded *x);
enum Status multiply_rows_avx512(Rounded *x);
enum Status multiply_columns_avx512(Rounded *x);
void add_block_avx512(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts);
void scale_rows(const Rounded *x, Span span, float *totals, int64_t row_stride);

/* See avx512.h. With fewer tokens, its corrections cost more than it saves. */
INLINE int is_paired(const Rounded *x) { return x->call->method == AVX512_PAIRED && x->tokens >= 4; }

/* True where GPTQ's values must be picked one by one: with desc_act, or when they cross words. */
INLINE int is_scattered(const Weight *w) { return w->groups.bytes || w->bits == 3; }

INLINE int64_t count_spans(int64_t outputs, int64_t width) {
    return divide_up(outputs / STRIP * STRIP, width) + (outputs % STRIP != 0);
}

INLINE Span span_at(int64_t outputs, int64_t width, int64_t index) {
    int64_t whole = outputs / STRIP * STRIP, first = index * width;
    if (first < whole) return (Span){first, smaller(width, whole - first), 0};
    return (Span){outputs - STRIP, STRIP, STRIP - outputs % STRIP};
}

/* A prefetch cannot fault, so it may point past the end of a buffer. */
INLINE void prefetch(const void *base, int64_t offset) { __builtin_prefetch((const void *)((uintptr_t)base + offset)); }

AVX2 INLINE __m256i load(const void *at) { return _mm256_loadu_si256(at); }
AVX2 INLINE void store(void *at, __m256i value) { _mm256_storeu_si256(at, value); }
AVX2 INLINE __m256i broadcast_pair(const int16_t *at) { return _mm256_set1_epi32((int)load_word((const uint8_t *)at)); }

AVX2 INLINE __m256i add_products(__m256i sum, __m256i a, __m256i b) {
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
    __asm__("" : "+x"(sum)); /* Or GCC regroups the additions, and runs out of registers. */
    return sum;
}

/* In assembly, since compilers reorder these and then spill the sums or load the weights again for each row. */
AVX2 INLINE void add_two_products(__m256i *left_sum, __m256i *right_sum, __m256i left, __m256i right, __m256i value) {
    __m256i product;
    __asm__ volatile("vpmaddwd %[left], %[value], %[product]\n\t"
                     "vpmaddwd %[right], %[value], %[value]\n\t"
                     "vpaddd %[product], %[left_sum], %[left_sum]\n\t"
                     "vpaddd %[value], %[right_sum], %[right_sum]"
                     : [left_sum] "+x"(*left_sum), [right_sum] "+x"(*right_sum),
                       [value] "+x"(value), [product] "=&x"(product)
                     : [left] "x"(left), [right] "x"(right));
}

/* Field `index` of each 16-bit lane. */
AVX2 INLINE __m256i unsigned_field(__m256i lanes, int bits, int index) {
    __m256i shifted = index ? _mm256_srli_epi16(lanes, bits * index) : lanes;
    return bits * (index + 1) == 16 ? shifted : _mm256_and_si256(shifted, _mm256_set1_epi16((short)((1 << bits) - 1)));
}

AVX2 INLINE __m256i signed_field(__m256i lanes, int bits, int index) {
    int above = 16 - bits * (index + 1);
    return _mm256_srai_epi16(above ? _mm256_slli_epi16(lanes, above) : lanes, 16 - bits);
}

AVX2 INLINE float sum_lanes(__m256 lanes) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

AVX2 INLINE __m256 load_eight(const uint8_t *from, int64_t type, int64_t first) {
    if (type == FLOAT32) return _mm256_castsi256_ps(load(from + 4 * first));
    __m128i halves = _mm_loadu_si128((const void *)(from + 2 * first));
    if (type == FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* Eight zero points, from entry `first` of the [groups][outputs] table. */
AVX2 INLINE __m256i load_zeros(const Weight *w, int bits, int64_t first) {
    const uint8_t *at = w->zeros.data + (first >> 3) * bits;
    __m256i stored;
    if (bits == 8) {
        stored = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)at));
    } else {
        uint32_t word = 0;
        memcpy(&word, at, (size_t)bits);
        __m256i shifts = w->layout == AWQ
                             ? _mm256_setr_epi32(0, 16, 4, 20, 8, 24, 12, 28)
                             : _mm256_setr_epi32(0, bits, 2 * bits, 3 * bits, 4 * bits, 5 * bits, 6 * bits, 7 * bits);
        stored = _mm256_srlv_epi32(_mm256_set1_epi32((int)word), shifts);
        stored = _mm256_and_si256(stored, _mm256_set1_epi32((1 << bits) - 1));
    }
    stored = _mm256_add_epi32(stored, _mm256_set1_epi32((int)w->zero_offset));
    return _mm256_and_si256(stored, _mm256_set1_epi32((int)w->zero_mask));
}
