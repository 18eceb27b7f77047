/* NF4 and FP4 at a few tokens. Their 16 values fill one register, so one instruction looks up 16 weights. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "avx512.h"

/* A piece is 16 words. Step i takes the code at bit 4i of each. */
enum { PIECE = 128, STEPS = 8, MOST_TOKENS_A_PASS = 4 };

void order_for_codebook(float *x, int64_t count) {
    for (float *piece = x, plain[PIECE]; piece < x + count; piece += PIECE) {
        memcpy(plain, piece, sizeof plain);
        /* A byte's first value is in its high half. */
        for (int place = 0; place < PIECE; place++) piece[place] = plain[place % 16 * STEPS + (place / 16 ^ 1)];
    }
}

AVX512 INLINE void dot(const Weight *weight, int64_t output, const float *x, int tokens, float *totals,
                       int64_t stride) {
    const Weight copy = *weight, *w = &copy;
    const __m512 table = _mm512_loadu_ps(w->table.data);
    const uint8_t *packed = w->packed.data + output * w->inputs / 2;
    int64_t block = output * w->inputs / w->group_size, used = output * w->inputs % w->group_size;
    __m512 sums[MOST_TOKENS_A_PASS] = {0};
    for (int64_t input = 0; input < w->inputs; input += PIECE, packed += PIECE / 2) {
        prefetch(packed, 1024);
        __m512 scales = _mm512_setzero_ps(), parts[MOST_TOKENS_A_PASS] = {0};
        UNROLLED for (int half = 0; half < 2; half++) {
            __m512 scale = _mm512_set1_ps(block_scale(w, block));
            scales = half ? _mm512_mask_mov_ps(scales, 0xff00, scale) : scale;
            if ((used += PIECE / 2) == w->group_size) used = 0, block++;
        }
        __m512i codes = load_wide(packed);
        UNROLLED for (int i = 0; i < STEPS; i++) {
            __m512 values = _mm512_permutexvar_ps(i ? _mm512_srli_epi32(codes, 4 * i) : codes, table);
            UNROLLED for (int t = 0; t < tokens; t++)
                parts[t] = _mm512_fmadd_ps(values, _mm512_loadu_ps(x + t * w->inputs + input + 16 * i), parts[t]);
        }
        UNROLLED for (int t = 0; t < tokens; t++) sums[t] = _mm512_fmadd_ps(parts[t], scales, sums[t]);
    }
    UNROLLED for (int t = 0; t < tokens; t++) totals[t * stride] = _mm512_reduce_add_ps(sums[t]);
}

AVX512 void dot_codebook_avx512(const Weight *w, int64_t output, const float *x, int64_t tokens, float *totals,
                                int64_t stride) {
    for (int64_t done; tokens > 0; tokens -= done, x += done * w->inputs, totals += done * stride) {
        if (tokens >= MOST_TOKENS_A_PASS) dot(w, output, x, done = MOST_TOKENS_A_PASS, totals, stride);
        else if (tokens >= 2) dot(w, output, x, done = 2, totals, stride);
        else dot(w, output, x, done = 1, totals, stride);
    }
}
#endif
