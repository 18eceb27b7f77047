/* 4-bit GPTQ and AWQ at a few tokens. A block of a strip is summed in registers, from GPTQ's words. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "avx512.h"

enum { MOST_COLUMNS_PER_TASK = 2048, PARTS = STRIP / 16, MOST_ROWS = 8 };

typedef struct {
    const Rounded *x;
    int64_t width;
} Job;

/* One block of one strip. A line of words has 8 inputs. */
typedef struct {
    const uint8_t *words;
    int64_t stride;
    __m512i zeros[PARTS];
    __m512 scales[PARTS];
} Block;

/* Takes the bits under `mask` from `a` and the others from `b`. */
AVX512 INLINE __m512i select_bits(short mask, __m512i a, __m512i b) {
    return _mm512_ternarylogic_epi32(_mm512_set1_epi16(mask), a, b, 0xca);
}

/* Turns 8 lines of AWQ's strip into one of GPTQ's, in which field i has inputs 2i and 2i + 1. */
AVX512 INLINE void transpose_awq(const uint8_t *lines, int64_t stride, __m512i *words) {
    __m512i pairs[4], bytes[4], fields[4];
    UNROLLED for (int i = 0; i < 4; i++) pairs[i] = load_awq_pair(lines + 2 * i * stride, stride);
    UNROLLED for (int i = 0; i < 2; i++) {
        bytes[i] = select_bits(0x00ff, pairs[i], _mm512_slli_epi16(pairs[i + 2], 8));
        bytes[i + 2] = select_bits(0x00ff, _mm512_srli_epi16(pairs[i], 8), pairs[i + 2]);
    }
    UNROLLED for (int i = 0; i < 4; i += 2) {
        fields[i] = select_bits(0x0f0f, bytes[i], _mm512_slli_epi16(bytes[i + 1], 4));
        fields[i + 1] = select_bits(0x0f0f, _mm512_srli_epi16(bytes[i], 4), bytes[i + 1]);
    }
    order_awq_columns(fields, words);
}

/* `parts` vectors of 16 outputs, from vector `first` on. */
AVX512 INLINE void multiply_tile(const Rounded *x, int paired, int rows, int parts, int first, int64_t at,
                                 const Block *block, float *totals, int64_t row_stride, Upcoming *upcoming) {
    Upcoming next = *upcoming;
    int64_t size = x->block, stride = block->stride;
    const int16_t *values = x->values + at * size;
    const uint8_t *words = block->words + 64 * first;
    __m512i sums[MOST_ROWS][PARTS], own[PARTS];
    UNROLLED for (int p = 0; p < parts; p++)
        UNROLLED for (int r = 0; r < rows; r++) sums[r][p] = own[p] = _mm512_setzero_si512();
    for (int64_t line = 0; line < size / 8; line++, words += stride, values += 8) {
        __m512i fields[PARTS][4];
        UNROLLED for (int p = 0; p < parts; p++) {
            fetch_one_line(&next);
            __m512i lanes = load_wide(words + 64 * p);
            UNROLLED for (int i = 0; i < 4; i++) fields[p][i] = nibble(lanes, i);
            if (paired) own[p] = add_dot(own[p], fields[p][0], fields[p][1]);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            __m512i front = held(spread_pair(values + r * size)), back = held(spread_pair(values + r * size + 2));
            UNROLLED for (int p = 0; p < parts; p++)
                sums[r][p] = add_two_dots(paired, sums[r][p], fields[p][0], front, fields[p][1], back);
            UNROLLED for (int i = 2; i < 4; i++) {
                int other = skewed(r, i, rows);
                __m512i value = held(spread_pair(values + other * size + 2 * i));
                UNROLLED for (int p = 0; p < parts; p++) sums[other][p] = add_dot(sums[other][p], fields[p][i], value);
            }
        }
    }
    __asm__ volatile("" ::: "memory"); /* Or GCC keeps the terms below in registers throughout, and spills the sums. */
    UNROLLED for (int r = 0; r < rows; r++) {
        Terms terms = x->terms[at + r];
        UNROLLED for (int p = 0; p < parts; p++) {
            __m512i excess = _mm512_mullo_epi32(block->zeros[first + p], _mm512_set1_epi32(terms.sum));
            if (paired)
                excess = _mm512_add_epi32(excess, _mm512_add_epi32(own[p], _mm512_set1_epi32(terms.own_products)));
            __m512 sum = _mm512_cvtepi32_ps(_mm512_sub_epi32(sums[r][p], excess));
            __m512 scale = _mm512_mul_ps(block->scales[first + p], _mm512_set1_ps(terms.step));
            float *total = totals + r * row_stride + 16 * (first + p);
            _mm512_storeu_ps(total, _mm512_fmadd_ps(sum, scale, _mm512_loadu_ps(total)));
        }
    }
    *upcoming = next;
}

AVX512 static void multiply_block(const Rounded *x, int64_t at, const Block *block, float *totals, int64_t row_stride,
                                  Upcoming *next) {
    for (int64_t left = x->rows, rows = 0; left > 0; left -= rows, at += rows, totals += rows * row_stride) {
        if (left == 1) multiply_tile(x, 0, rows = 1, PARTS, 0, at, block, totals, row_stride, next);
        else if (left < 4) multiply_tile(x, 0, rows = 2, PARTS, 0, at, block, totals, row_stride, next);
        for (int first = 0; left >= 4 && first < PARTS; first += 2) {
            if (left < 8) multiply_tile(x, 0, rows = 4, 2, first, at, block, totals, row_stride, next);
            else if (is_paired(x)) multiply_tile(x, 1, rows = 8, 2, first, at, block, totals, row_stride, next);
            else multiply_tile(x, 0, rows = 8, 2, first, at, block, totals, row_stride, next);
        }
    }
}

/* All of the span's next block, in the order of storage. */
INLINE Upcoming upcoming_block(const Rounded *x, Span span, int64_t input) {
    const Weight *w = x->w;
    int64_t inputs_per_line = w->layout == AWQ ? 1 : 8, run = divide_up(span.count * inputs_per_line, 128);
    uintptr_t start = (uintptr_t)w->packed.data + ((input + x->block) * w->outputs + span.first * inputs_per_line) / 2;
    return (Upcoming){start, w->outputs * inputs_per_line / 2, run, 0, run * x->block / inputs_per_line};
}

AVX512 INLINE void load_group(const Weight *w, int64_t entry, Block *block) {
    prefetch(w->zeros.data, (entry + w->outputs) / 2);
    UNROLLED for (int p = 0; p < PARTS; p++) {
        int64_t at = entry + 16 * p;
        prefetch(w->scales.data, (at + w->outputs) * type_size(w->scale_type));
        block->zeros[p] = load_wide_zeros(w, at);
        block->scales[p] = load_sixteen(w->scales.data, w->scale_type, at);
    }
}

AVX512 static void multiply_span(void *context, int64_t index, void *scratch) {
    const Job *job = context;
    const Rounded *x = job->x;
    const Weight weight = *x->w, *w = &weight; /* A copy, which the stores below cannot alias. */
    Span span = span_at(w->outputs, job->width, index);
    __m512i transposed[LARGEST_BLOCK / 8][PARTS];
    float *totals = scratch;
    int64_t row_stride = span.count + 16; /* The spare line keeps rows in other cache sets. */
    memset(totals, 0, (size_t)(x->rows * row_stride) * 4);
    for (int64_t input = 0, at = 0; input < w->inputs; input += x->block, at += x->block_stride) {
        int64_t group = input / w->group_size;
        Upcoming next = upcoming_block(x, span, input);
        for (int64_t done = 0; done < span.count; done += STRIP) {
            int64_t first = span.first + done;
            Block block;
            block.words = w->packed.data + (input / 8 * w->outputs + first) * 4, block.stride = w->outputs * 4;
            if (w->layout == AWQ) {
                const uint8_t *lines = w->packed.data + (input * w->outputs + first) / 2;
                for (int64_t line = 0, stride = w->outputs / 2; line < x->block / 8; line++, lines += 8 * stride) {
                    UNROLLED for (int i = 0; i < 3; i++) fetch_one_line(&next);
                    transpose_awq(lines, stride, transposed[line]);
                }
                block.words = (const uint8_t *)transposed, block.stride = sizeof transposed[0];
            }
            load_group(w, group * w->outputs + first, &block);
            multiply_block(x, at, &block, totals + done, row_stride, &next);
        }
    }
    store_span(x, span, totals, row_stride);
}

static enum Status multiply(const Rounded *x) {
    /* Wide tasks, for long runs of memory, and the same number for each thread. */
    int64_t outputs = x->w->outputs, threads = x->call->threads;
    int64_t tasks = threads * divide_up(outputs, threads * MOST_COLUMNS_PER_TASK);
    Job job = {x, divide_up(outputs, tasks * STRIP) * STRIP};
    return run_tasks(multiply_span, &job, count_spans(outputs, job.width), threads, x->rows * (job.width + 16) * 4);
}

AVX512 static void prepare(const Rounded *x, int64_t row) {
    if (is_paired(x)) find_own_products(x, row, 4, 2);
}

const Kernel AVX512_COLUMNS = {multiply, input_in_pairs, prepare, .has_long_runs = 0};
#endif
