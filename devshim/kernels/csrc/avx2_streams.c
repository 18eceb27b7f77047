/* GPTQ and AWQ at very few tokens: each weight goes from memory straight into a multiplication. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "mixed.h"
#include "streams.h"

/* Adds one block's products to `parts`, two lines of words at a time. */
AVX2 INLINE void add_gptq_block(const Rounded *x, int bits, const int16_t *values, int64_t input, Span span,
                                int32_t *parts) {
    int fields = 16 / bits;
    int64_t stride = x->w->outputs * 4;
    const uint8_t *packed = x->w->packed.data + input * bits / 32 * stride + span.first * 4;
    for (int64_t line = 0; line < x->block * bits / 32; line += 2) {
        const uint8_t *words = packed + line * stride;
        __m256i pairs[2][8];
        UNROLLED for (int r = 0; r < 2; r++)
            UNROLLED for (int i = 0; i < fields; i++)
                pairs[r][i] = broadcast_pair(values + 2 * ((line + r) * fields + i));
        for (int64_t column = 0; column < span.count; column += 16) {
            UNROLLED for (int r = 0; r < 2; r++) prefetch(words, (r + 2) * stride + column * 4);
            UNROLLED for (int half = 0; half < 16; half += 8) {
                __m256i sum = load(parts + column + half);
                UNROLLED for (int r = 0; r < 2; r++) {
                    __m256i lanes = load(words + r * stride + (column + half) * 4);
                    UNROLLED for (int i = 0; i < fields; i++)
                        sum = add_products(sum, unsigned_field(lanes, bits, i), pairs[r][i]);
                }
                store(parts + column + half, sum);
            }
        }
    }
}

/* The same for AWQ, four inputs at a time. */
AVX2 INLINE void add_awq_block(const Rounded *x, const int16_t *values, int64_t input, Span span, int32_t *parts) {
    int64_t stride = x->w->outputs / 2;
    const uint8_t *packed = x->w->packed.data + input * stride + span.first / 2;
    for (int64_t line = 0; line < x->block; line += 4) {
        __m256i front = broadcast_pair(values + line), back = broadcast_pair(values + line + 2);
        for (int64_t column = 0; column < span.count; column += STRIP) {
            const uint8_t *words = packed + line * stride + column / 2;
            UNROLLED for (int r = 0; r < 4; r++) prefetch(words, (r + 8) * stride);
            __m256i a = load(words), b = load(words + stride);
            __m256i c = load(words + 2 * stride), d = load(words + 3 * stride);
            __m256i fronts[2] = {_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)};
            __m256i backs[2] = {_mm256_unpacklo_epi16(c, d), _mm256_unpackhi_epi16(c, d)};
            UNROLLED for (int i = 0; i < 8; i++) {
                __m256i sum = load(parts + column + 8 * i);
                sum = add_products(sum, unsigned_field(fronts[i / 4], 4, i % 4), front);
                store(parts + column + 8 * i, add_products(sum, unsigned_field(backs[i / 4], 4, i % 4), back));
            }
        }
    }
    for (int64_t column = 0; column < span.count; column += STRIP) order_awq_strip(parts + column);
}

AVX2 INLINE void add_blocks(const Rounded *x, int bits, Part part, float *totals, int32_t *parts) {
    const Weight weight = *x->w, *w = &weight; /* A copy, which the stores below cannot alias. */
    Span span = part.span;
    memset(parts, 0, (size_t)span.count * sizeof *parts);
    for (int64_t input = part.first_input; input < part.stop_input; input += x->block)
        for (int64_t row = 0; row < x->rows; row++) {
            int64_t at = row + input / x->block * x->block_stride;
            int64_t entry = input / w->group_size * w->outputs + span.first;
            if (bits == 4 && w->layout == AWQ) add_awq_block(x, x->values + at * x->block, input, span, parts);
            else add_gptq_block(x, bits, x->values + at * x->block, input, span, parts);
            __m256i sum = _mm256_set1_epi32(x->terms[at].sum);
            __m256 step = _mm256_set1_ps(x->terms[at].step);
            for (int64_t i = 0; i < span.count; i += 8) {
                prefetch(w->scales.data, (entry + w->outputs + i) * type_size(w->scale_type));
                prefetch(w->zeros.data, ((entry + w->outputs + i) >> 3) * bits);
                __m256i zeros = load_zeros(w, bits, entry + i);
                __m256i exact = _mm256_sub_epi32(load(parts + i), _mm256_mullo_epi32(zeros, sum));
                __m256 scale = _mm256_mul_ps(load_eight(w->scales.data, w->scale_type, entry + i), step);
                float *total = totals + row * span.count + i;
                _mm256_storeu_ps(total, _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact), scale, _mm256_loadu_ps(total)));
                store(parts + i, _mm256_setzero_si256());
            }
        }
}

AVX2 static void add_part(const Rounded *x, Part part, float *totals, void *scratch) {
    if (x->w->bits == 2) add_blocks(x, 2, part, totals, scratch);
    else if (x->w->bits == 4) add_blocks(x, 4, part, totals, scratch);
    else add_blocks(x, 8, part, totals, scratch);
}

static enum Status multiply(const Rounded *x) {
    return multiply_in_parts(x, add_part, MOST_STREAM_WIDTH, sizeof(int32_t));
}

const Kernel AVX2_STREAMS = {multiply, input_in_pairs, NULL, .has_long_runs = 0};
#endif
