/* Row-wise weights at a few tokens, as in avx2_rows.c. A block of 128 weights is four vectors. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include <stdlib.h>

#include "avx512.h"

enum { OUTPUTS_PER_TASK = 256, BLOCK = LARGEST_BLOCK, BAND = 16, MOST_ROWS = 8, MOST_OUTPUTS = 4 };
enum { PREFETCH_BYTES = 512 };

typedef struct {
    const Rounded *x;
    /* For each run and row, 16 lanes: the xy of its paired products. */
    int32_t *own;
} Job;

AVX512 INLINE void unpack(const uint8_t *packed, int bits, __m512i *fields) {
    if (bits == 4) { /* Made unsigned. The offsets take that back. */
        __m512i lanes = _mm512_xor_si512(load_wide(packed), _mm512_set1_epi8((char)0x88));
        UNROLLED for (int i = 0; i < 4; i++) fields[i] = nibble(lanes, i);
        return;
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i lanes = load_wide(packed + 64 * half);
        fields[2 * half] = _mm512_srai_epi16(_mm512_slli_epi16(lanes, 8), 8);
        fields[2 * half + 1] = _mm512_srai_epi16(lanes, 8);
    }
}

/* Adds one run of `outputs` outputs, `stride` bytes apart, to their sums. A lane adds 64 products below 2^22. */
AVX512 INLINE void dot_run(const Job *job, int bits, int paired, int rows, int outputs, int64_t row, int64_t input,
                           const uint8_t *packed, int64_t stride, uintptr_t ahead, __m512 (*sums)[MOST_ROWS]) {
    const Rounded *x = job->x;
    int64_t at = input / BLOCK * x->block_stride + row, blocks = smaller(LONGEST_RUN, x->w->inputs - input) / BLOCK;
    __m512i parts[MOST_OUTPUTS][MOST_ROWS], own[MOST_OUTPUTS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int o = 0; o < outputs; o++) parts[o][r] = own[o] = _mm512_setzero_si512();
    const int16_t *values = x->values + at * BLOCK;
    for (int64_t block = 0, step = x->block_stride * BLOCK; block < blocks; block++, packed += BLOCK * bits / 8) {
        __m512i fields[MOST_OUTPUTS][4];
        UNROLLED for (int o = 0; o < outputs; o++) {
            UNROLLED for (int line = 0; line < bits / 4; line++)
                if (rows == 1) prefetch(packed, o * stride + PREFETCH_BYTES + 64 * line);
                else __builtin_prefetch((const void *)ahead), ahead += 64;
            unpack(packed + o * stride, bits, fields[o]);
            if (paired) own[o] = add_dot(own[o], fields[o][0], fields[o][1]);
        }
        const int16_t *first = values + block * step;
        UNROLLED for (int r = 0; r < rows; r++) {
            __m512i front = held(load_wide(first + r * BLOCK)), back = held(load_wide(first + r * BLOCK + 32));
            UNROLLED for (int o = 0; o < outputs; o++)
                parts[o][r] = add_two_dots(paired, parts[o][r], fields[o][0], front, fields[o][1], back);
            UNROLLED for (int i = 2; i < 4; i++) {
                int other = skewed(r, i, rows);
                __m512i value = held(load_wide(first + other * BLOCK + 32 * i));
                UNROLLED for (int o = 0; o < outputs; o++)
                    parts[o][other] = add_dot(parts[o][other], fields[o][i], value);
            }
        }
    }
    __asm__ volatile("" ::: "memory"); /* Or GCC keeps the terms below in registers throughout, and spills the sums. */
    UNROLLED for (int r = 0; r < rows; r++) {
        __m512i start = bits == 4 ? _mm512_zextsi256_si512(x->offsets[at + r]) : _mm512_setzero_si512();
        if (paired)
            start = _mm512_sub_epi32(start, load_wide(job->own + 16 * (input / LONGEST_RUN * x->rows + row + r)));
        UNROLLED for (int o = 0; o < outputs; o++) {
            __m512 part = _mm512_cvtepi32_ps(_mm512_add_epi32(_mm512_sub_epi32(parts[o][r], own[o]), start));
            sums[o][r] = _mm512_fmadd_ps(part, _mm512_set1_ps(x->steps[at + r]), sums[o][r]);
        }
    }
}

/* One row, and outputs that lie far apart, so that each is a long stream for the prefetcher. */
AVX512 INLINE void dot_streams(const Job *job, int bits, Span span, float *totals) {
    const Weight *w = job->x->w;
    int64_t stride = w->inputs * bits / 8, apart = span.count / MOST_OUTPUTS;
    for (int64_t i = 0; i < apart; i++) {
        __m512 sums[MOST_OUTPUTS][MOST_ROWS];
        UNROLLED for (int o = 0; o < MOST_OUTPUTS; o++) sums[o][0] = _mm512_setzero_ps();
        for (int64_t input = 0; input < w->inputs; input += LONGEST_RUN) {
            const uint8_t *packed = w->packed.data + (span.first + i) * stride + input * bits / 8;
            dot_run(job, bits, 0, 1, MOST_OUTPUTS, 0, input, packed, apart * stride, 0, sums);
        }
        UNROLLED for (int o = 0; o < MOST_OUTPUTS; o++) totals[i + o * apart] = _mm512_reduce_add_ps(sums[o][0]);
    }
}

/* BAND outputs use a run of the rows while that is in the L1 cache. */
AVX512 INLINE void dot_band(const Job *job, int bits, int paired, int rows, int64_t row, int64_t first, float *totals) {
    const Weight *w = job->x->w;
    int64_t stride = w->inputs * bits / 8;
    int outputs = rows > 2 ? 2 : MOST_OUTPUTS;
    uintptr_t ahead = (uintptr_t)w->packed.data + (first + BAND) * stride; /* The next band, in the order of storage. */
    __m512 sums[BAND][MOST_ROWS];
    for (int output = 0; output < BAND; output++)
        UNROLLED for (int r = 0; r < rows; r++) sums[output][r] = _mm512_setzero_ps();
    for (int64_t input = 0; input < w->inputs; input += LONGEST_RUN)
        for (int output = 0; output < BAND; output += outputs) {
            const uint8_t *packed = w->packed.data + (first + output) * stride + input * bits / 8;
            dot_run(job, bits, paired, rows, outputs, row, input, packed, stride, ahead, sums + output);
            ahead += outputs * smaller(LONGEST_RUN, w->inputs - input) * bits / 8;
        }
    for (int r = 0; r < rows; r++)
        for (int output = 0; output < BAND; output += 4) {
            /* Transposing as they are added takes a third of the shuffles. */
            __m512 halves[2];
            UNROLLED for (int i = 0; i < 2; i++) {
                __m512 a = sums[output + 2 * i][r], b = sums[output + 2 * i + 1][r];
                halves[i] = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            }
            __m512 four = _mm512_add_ps(_mm512_shuffle_ps(halves[0], halves[1], 0x44),
                                        _mm512_shuffle_ps(halves[0], halves[1], 0xee));
            four = _mm512_add_ps(four, _mm512_shuffle_f32x4(four, four, 0x4e));
            __m128 total = _mm_add_ps(_mm512_castps512_ps128(four), _mm512_extractf32x4_ps(four, 1));
            _mm_storeu_ps(totals + r * OUTPUTS_PER_TASK + output, total);
        }
}

AVX512 INLINE void dot_span(const Job *job, int bits, Span span, float *totals) {
    const Rounded *x = job->x;
    if (x->rows == 1) {
        dot_streams(job, bits, span, totals);
        return;
    }
    for (int64_t done = 0; done < span.count; done += BAND)
        for (int64_t row = 0, rows; row < x->rows; row += rows) {
            int64_t left = x->rows - row, first = span.first + done;
            float *to = totals + row * OUTPUTS_PER_TASK + done;
            if (left >= 8 && is_paired(x)) dot_band(job, bits, 1, rows = 8, row, first, to);
            else if (left >= 8) dot_band(job, bits, 0, rows = 8, row, first, to);
            else if (left >= 4) dot_band(job, bits, 0, rows = 4, row, first, to);
            else if (left >= 2) dot_band(job, bits, 0, rows = 2, row, first, to);
            else dot_band(job, bits, 0, rows = 1, row, first, to);
        }
}

AVX512 static void multiply_span(void *context, int64_t index, void *totals) {
    const Job *job = context;
    Span span = span_at(job->x->w->outputs, OUTPUTS_PER_TASK, index);
    if (job->x->w->bits == 4) dot_span(job, 4, span, totals);
    else dot_span(job, 8, span, totals);
    scale_rows(job->x, span, totals, OUTPUTS_PER_TASK);
    store_span(job->x, span, totals, OUTPUTS_PER_TASK);
}

AVX512 static void find_own_products(const Job *job) {
    const Rounded *x = job->x;
    for (int64_t input = 0; input < x->w->inputs; input += BLOCK)
        for (int64_t row = 0; row < x->rows; row++) {
            const int16_t *values = x->values + (input / BLOCK * x->block_stride + row) * BLOCK;
            int32_t *own = job->own + 16 * (input / LONGEST_RUN * x->rows + row);
            _mm512_storeu_si512(own, add_dot(load_wide(own), load_wide(values), load_wide(values + 32)));
        }
}

enum Status multiply_rows_avx512(Rounded *x) {
    Job job = {x, calloc((size_t)(divide_up(x->w->inputs, LONGEST_RUN) * x->rows), 64)};
    if (!job.own) return NO_MEMORY;
    if (is_paired(x)) find_own_products(&job);
    int64_t tasks = count_spans(x->w->outputs, OUTPUTS_PER_TASK);
    enum Status status = run_tasks(multiply_span, &job, tasks, x->call->threads, x->rows * OUTPUTS_PER_TASK * 4);
    free(job.own);
    return status;
}
#endif
