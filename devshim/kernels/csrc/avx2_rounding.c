/* Rounds activations to 16-bit integers, and turns the kernels' totals back into the caller's type. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "avx2.h"

/* Outside this range, a step or a total could leave float32's. */
static const float SMALLEST_PEAK = 0x1p-80f, LARGEST_PEAK = 0x1p60f;

/* How far the peaks of a token's runs may stand above its usual values before it needs a second row.
   In float32 this keeps the error near 5e-4 even where the outliers' weights are zero. */
static float outlier_limit(int64_t type) { return type == FLOAT32 ? 32.0f : 256.0f; }

typedef struct {
    double peak_squares;
    /* A float's bits are nearly its logarithm, so their mean gives a geometric mean, which outliers hardly move. */
    int64_t bit_total, bit_count;
    int out_of_range;
} Spread;

AVX2 static float measure_run(const float *values, int64_t count, int64_t block, Spread *spread) {
    int64_t peak_bits = 0; /* Compared as integers, so that NaN is the largest of all. */
    for (int64_t start = 0; start < count; start += block) {
        __m256i largest = _mm256_setzero_si256();
        for (int64_t i = start; i < start + block; i += 8)
            largest = _mm256_max_epi32(largest, _mm256_and_si256(load(values + i), _mm256_set1_epi32(INT32_MAX)));
        int32_t lanes[8];
        store(lanes, largest);
        for (int lane = 0; lane < 8; lane++) {
            peak_bits = larger(peak_bits, lanes[lane]);
            spread->bit_total += lanes[lane];
            spread->bit_count += lanes[lane] != 0;
        }
    }
    float peak = float_of((uint32_t)peak_bits);
    int usable = peak >= SMALLEST_PEAK && peak <= LARGEST_PEAK;
    spread->out_of_range |= !usable && peak_bits;
    spread->peak_squares += (double)peak * peak * (double)count;
    return usable ? peak : 0;
}

/* Leaves the rounding errors in `values`. */
AVX2 static void round_run(const Rounded *x, float *values, int64_t count, int64_t at, float peak) {
    float largest = is_paired(x) ? 32500.0f : 32767.0f; /* Paired products add a weight to each value. */
    x->steps[at] = peak / largest;
    __m256 step = _mm256_set1_ps(x->steps[at]), inverse = _mm256_set1_ps(peak ? largest / peak : 0);
    __m256i offset = _mm256_setzero_si256();
    int64_t block = x->block, stride = x->block_stride * block;
    for (int16_t *to = x->values + at * block; count > 0; count -= block, values += block, to += count ? stride : 0)
        for (int64_t i = 0; i < block; i += 16) {
            __m256i whole[2];
            UNROLLED for (int half = 0; half < 2; half++) {
                __m256 value = _mm256_loadu_ps(values + i + 8 * half);
                whole[half] = _mm256_cvtps_epi32(_mm256_mul_ps(value, inverse));
                _mm256_storeu_ps(values + i + 8 * half, _mm256_fnmadd_ps(_mm256_cvtepi32_ps(whole[half]), step, value));
            }
            __m256i narrow = _mm256_permute4x64_epi64(_mm256_packs_epi32(whole[0], whole[1]), 0xd8);
            store(to + i, narrow);
            offset = add_products(offset, narrow, _mm256_set1_epi16(-8));
        }
    x->offsets[at] = offset;
}

AVX2 static Spread round_row(const Rounded *x, float *values, int64_t row) {
    Spread spread = {0};
    for (int64_t input = 0; input < x->w->inputs; input += x->run) {
        int64_t count = smaller(x->run, x->w->inputs - input);
        float peak = measure_run(values + input, count, x->block, &spread);
        round_run(x, values + input, count, input / x->block * x->block_stride + row, peak);
    }
    return spread;
}

AVX2 static void round_token(void *context, int64_t token, void *scratch) {
    Rounded *x = context;
    int64_t inputs = x->w->inputs, type = x->call->type;
    const uint8_t *from = x->call->x.data + (x->first_token + token) * inputs * type_size(type);
    float *plain = scratch, *ordered = plain + inputs;
    for (int64_t i = 0; i < inputs; i += 8) _mm256_storeu_ps(plain + i, load_eight(from, type, i));
    for (int64_t i = 0; i < inputs; i++) ordered[i] = plain[x->order[i]];

    Spread spread = round_row(x, ordered, token);
    if (spread.out_of_range) __atomic_store_n(&x->out_of_range, 1, __ATOMIC_RELAXED);
    double limit = outlier_limit(type) * (double)float_of((uint32_t)(spread.bit_total / larger(spread.bit_count, 1)));
    x->second_row[token] = 0;
    if (spread.peak_squares > limit * limit * (double)inputs) {
        x->second_row[token] = (int32_t)__atomic_fetch_add(&x->rows, 1, __ATOMIC_RELAXED);
        round_row(x, ordered, x->second_row[token]);
    }
}

enum Status round_tokens(Rounded *x) {
    x->rows = x->tokens;
    enum Status status = run_tasks(round_token, x, x->tokens, x->call->threads, 2 * x->w->inputs * 4);
    return x->out_of_range ? DECLINED : status;
}

AVX2 void store_span(const Rounded *x, Span span, float *totals, int64_t row_stride) {
    const Call *call = x->call;
    for (int64_t token = 0; token < x->tokens; token++) {
        float *row = totals + token * row_stride;
        if (x->second_row[token])
            for (int64_t i = 0; i < span.count; i++) row[i] += totals[x->second_row[token] * row_stride + i];
        int64_t at = (x->first_token + token) * x->w->outputs + span.first;
        if (call->type != FLOAT16 || span.skipped) {
            store_floats(row + span.skipped, span.count - span.skipped, call->out.data, call->type, at + span.skipped);
            continue;
        }
        for (int64_t i = 0; i < span.count; i += 8)
            _mm_storeu_si128((void *)(call->out.data + 2 * (at + i)),
                             _mm256_cvtps_ph(_mm256_loadu_ps(row + i), _MM_FROUND_TO_NEAREST_INT));
    }
}
#endif
