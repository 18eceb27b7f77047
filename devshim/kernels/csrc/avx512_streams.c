/* The inner loops of avx2_columns.c for 4 bits. One token waits for memory, which is fastest in a few long streams. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "avx512.h"

enum { GPTQ_STREAMS = 4, AWQ_STREAMS = 8, AHEAD = 512 };

/* Near a line's end, the stream goes on in the next line. */
INLINE int64_t distance_ahead(int64_t done, int64_t length, int64_t stride) {
    return done + AHEAD < length ? AHEAD : stride + smaller(AHEAD - length, 0);
}

AVX512 INLINE void add_gptq_block(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts) {
    int64_t stride = x->w->outputs * 4, lines = x->block / 8 / GPTQ_STREAMS, apart = lines * stride;
    const uint8_t *words = x->w->packed.data + input / 8 * stride + span.first * 4;
    for (int64_t line = 0; line < lines; line++, words += stride) {
        __m512i pairs[GPTQ_STREAMS][4];
        UNROLLED for (int r = 0; r < GPTQ_STREAMS; r++)
            UNROLLED for (int i = 0; i < 4; i++) pairs[r][i] = spread_pair(values + 8 * (line + r * lines) + 2 * i);
        for (int64_t column = 0; column < span.count; column += 16) {
            int64_t ahead = distance_ahead(column * 4, span.count * 4, stride);
            __m512i sums[2] = {load_wide(parts + column), _mm512_setzero_si512()};
            UNROLLED for (int r = 0; r < GPTQ_STREAMS; r++) {
                prefetch(words, r * apart + column * 4 + ahead);
                __m512i lanes = held(load_wide(words + r * apart + column * 4));
                UNROLLED for (int i = 0; i < 4; i++) sums[i % 2] = add_dot(sums[i % 2], nibble(lanes, i), pairs[r][i]);
            }
            _mm512_storeu_si512(parts + column, _mm512_add_epi32(sums[0], sums[1]));
        }
    }
}

AVX512 INLINE void add_awq_block(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts) {
    int64_t stride = x->w->outputs / 2, lines = x->block / AWQ_STREAMS, apart = lines * stride;
    const uint8_t *words = x->w->packed.data + input * stride + span.first / 2;
    for (int64_t line = 0; line < lines; line++, words += stride) {
        __m512i pairs[AWQ_STREAMS / 2], sums[4];
        UNROLLED for (int r = 0; r < AWQ_STREAMS / 2; r++)
            pairs[r] = spread_pair((int16_t[]){values[line + 2 * r * lines], values[line + (2 * r + 1) * lines]});
        for (int64_t column = 0; column < span.count; column += STRIP) {
            const uint8_t *strip = words + column / 2;
            int64_t ahead = distance_ahead(column / 2, span.count / 2, stride) + column / STRIP % 2 * apart;
            UNROLLED for (int i = 0; i < 4; i++) sums[i] = load_wide(parts + column + 16 * i);
            UNROLLED for (int r = 0; r < AWQ_STREAMS / 2; r++, strip += 2 * apart) {
                prefetch(strip, ahead);
                __m512i lanes = load_awq_pair(strip, apart);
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
