/* The inner loops of avx2_columns.c for 4 bits. One token waits for memory, so lines are read in their own order. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "avx512.h"

enum { GPTQ_LINES = 4, AWQ_LINES = 8, AHEAD = 512 };

/* Near a line's end, the stream goes on in the line that takes its place. */
INLINE int64_t distance_ahead(int64_t done, int64_t length, int64_t to_next_lines) {
    return done + AHEAD < length ? AHEAD : to_next_lines + smaller(AHEAD - length, 0);
}

AVX512 INLINE void add_gptq_block(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts) {
    int64_t stride = x->w->outputs * 4;
    const uint8_t *words = x->w->packed.data + input / 8 * stride + span.first * 4;
    for (int64_t line = 0; line < x->block / 8; line += GPTQ_LINES, words += GPTQ_LINES * stride) {
        __m512i pairs[GPTQ_LINES][4];
        UNROLLED for (int r = 0; r < GPTQ_LINES; r++)
            UNROLLED for (int i = 0; i < 4; i++) pairs[r][i] = spread_pair(values + 8 * (line + r) + 2 * i);
        for (int64_t column = 0; column < span.count; column += 16) {
            int64_t ahead = distance_ahead(column * 4, span.count * 4, GPTQ_LINES * stride);
            __m512i sums[2] = {load_wide(parts + column), _mm512_setzero_si512()};
            UNROLLED for (int r = 0; r < GPTQ_LINES; r++) {
                prefetch(words, r * stride + column * 4 + ahead);
                __m512i lanes = load_wide(words + r * stride + column * 4);
                UNROLLED for (int i = 0; i < 4; i++) sums[i % 2] = add_dot(sums[i % 2], nibble(lanes, i), pairs[r][i]);
            }
            _mm512_storeu_si512(parts + column, _mm512_add_epi32(sums[0], sums[1]));
        }
    }
}

AVX512 INLINE void add_awq_block(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts) {
    int64_t stride = x->w->outputs / 2;
    const uint8_t *words = x->w->packed.data + input * stride + span.first / 2;
    for (int64_t line = 0; line < x->block; line += AWQ_LINES, words += AWQ_LINES * stride) {
        __m512i pairs[AWQ_LINES / 2], sums[4];
        UNROLLED for (int r = 0; r < AWQ_LINES / 2; r++) pairs[r] = spread_pair(values + line + 2 * r);
        for (int64_t column = 0; column < span.count; column += STRIP) {
            const uint8_t *strip = words + column / 2;
            int64_t ahead = distance_ahead(column / 2, span.count / 2, AWQ_LINES * stride) + column / STRIP % 2 * stride;
            UNROLLED for (int i = 0; i < 4; i++) sums[i] = load_wide(parts + column + 16 * i);
            UNROLLED for (int r = 0; r < AWQ_LINES / 2; r++, strip += 2 * stride) {
                prefetch(strip, ahead);
                __m512i lanes = load_awq_pair(strip, stride);
                UNROLLED for (int i = 0; i < 4; i++) sums[i] = add_dot(sums[i], nibble(lanes, i), pairs[r]);
            }
            UNROLLED for (int i = 0; i < 4; i++) _mm512_storeu_si512(parts + column + 16 * i, sums[i]);
        }
    }
    for (int32_t *strip = parts; strip < parts + span.count; strip += STRIP) {
        __m512i fields[4], ordered[4];
        memcpy(fields, strip, sizeof fields);
        order_awq_columns(fields, ordered);
        memcpy(strip, ordered, sizeof ordered);
    }
}

AVX512 void add_block_avx512(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts) {
    if (x->w->layout == AWQ) add_awq_block(x, values, input, span, parts);
    else add_gptq_block(x, values, input, span, parts);
}
#endif
