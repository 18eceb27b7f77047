/* Shared by the AVX-512 kernels.

   AMD's cores multiply in two of their four vector units, and add in all of them. There, "paired" products use
   Winograd's identity, (a + y)(b + x) = ax + by + ab + xy, which trades a multiplication for two additions. The term
   ab is the same for all tokens and xy for all outputs, so each is found once and taken off. Sums may wrap on the way,
   and end exact. */
#pragma once

#include "panels.h"

#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")))

AVX512 INLINE __m512i load_wide(const void *at) { return _mm512_loadu_si512(at); }
AVX512 INLINE __m512i spread_pair(const int16_t *at) { return _mm512_set1_epi32((int)load_word((const uint8_t *)at)); }

/* In assembly, or GCC copies each sum to another register and back. */
AVX512 INLINE __m512i add_dot(__m512i sum, __m512i weights, __m512i values) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(values));
    return sum;
}

/* Adds ax + by, and if `paired` also ab + xy. */
AVX512 INLINE __m512i add_two_dots(int paired, __m512i sum, __m512i a, __m512i x, __m512i b, __m512i y) {
    if (paired) return add_dot(sum, _mm512_add_epi16(a, y), _mm512_add_epi16(b, x));
    return add_dot(add_dot(sum, a, x), b, y);
}

/* Keeps a value in a register, or GCC loads it again for each use. */
AVX512 INLINE __m512i held(__m512i value) {
    __asm__ volatile("" : "+v"(value));
    return value;
}

/* The row that takes field 2 or 3 while `row` takes the first two, so that no sum waits for its last product. */
INLINE int skewed(int row, int field, int rows) { return (row + 3 * (field - 1)) % rows; }

AVX512 INLINE __m512i nibble(__m512i lanes, int index) {
    __m512i shifted = index ? _mm512_srli_epi16(lanes, 4 * index) : lanes;
    return index == 3 ? shifted : _mm512_and_si512(shifted, _mm512_set1_epi16(15));
}

AVX512 INLINE __m512i join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

/* A strip of two lines of AWQ, with the 16-bit halves of their words in turn. */
AVX512 INLINE __m512i load_awq_pair(const uint8_t *line, int64_t stride) {
    const __m512i alternate = _mm512_set_epi16(47, 15, 46, 14, 45, 13, 44, 12, 43, 11, 42, 10, 41, 9, 40, 8, /**/
                                               39, 7, 38, 6, 37, 5, 36, 4, 35, 3, 34, 2, 33, 1, 32, 0);
    return _mm512_permutex2var_epi16(_mm512_castsi256_si512(load(line)), alternate,
                                     _mm512_castsi256_si512(load(line + stride)));
}

/* Field i of such a pair has columns 2i and 2i + 1 of every eight. This puts the 64 columns in order. */
AVX512 INLINE void order_awq_columns(const __m512i *fields, __m512i *words) {
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i zip = _mm512_add_epi64(_mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), _mm512_set1_epi64(4 * half));
        __m512i front = _mm512_permutex2var_epi64(fields[0], zip, fields[1]);
        __m512i back = _mm512_permutex2var_epi64(fields[2], zip, fields[3]);
        words[2 * half] = _mm512_permutex2var_epi64(front, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), back);
        words[2 * half + 1] = _mm512_permutex2var_epi64(front, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), back);
    }
}

/* The xy of a block in which the first `paired` of every `period` values are paired, two with the next two. */
INLINE int32_t own_products(const int16_t *values, int64_t block, int period, int paired) {
    uint32_t total = 0;
    for (const int16_t *at = values; at < values + block; at += period)
        for (int i = 0; i < paired; i += 4) total += (uint32_t)(at[i] * at[i + 2]) + (uint32_t)(at[i + 1] * at[i + 3]);
    return (int32_t)total;
}
