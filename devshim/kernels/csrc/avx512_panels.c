/* Passes every token over a panel that avx2_panels.c has filled. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include "avx512.h"

/* Pairing six of every eight steps keeps the multipliers and the adders about equally busy. */
enum { PARTS = VECTORS / 2, STEPS = 8, PAIRED_STEPS = 6, MOST_PAIRED_ROWS = 4, MOST_PLAIN_ROWS = 6 };

AVX512 void prepare_panel_pairs(const Rounded *x, int64_t row) { find_own_products(x, row, STEPS, PAIRED_STEPS); }

AVX512 INLINE void multiply_tile(const Rounded *x, int paired, int rows, int block, int64_t at, const Panel *panel,
                                 const __m512i *own, float *totals, Upcoming *upcoming) {
    Upcoming next = *upcoming;
    const int16_t *values = x->values + at * block;
    int rounds = paired ? PAIRED_STEPS / 2 : STEPS;
    __m512i sums[MOST_PLAIN_ROWS][PARTS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < PARTS; part++)
            sums[row][part] = paired ? _mm512_add_epi32(own[part], _mm512_set1_epi32(x->terms[at + row].less_own_products))
                                     : _mm512_setzero_si512();
    for (int first = 0; first < block / 2; first += STEPS) {
        fetch_lines(&next, 2);
        /* Each round has two paired steps, and the first two rounds a plain one as well. */
        UNROLLED for (int round = 0; round < rounds; round++) {
            int pair = first + 2 * round, plain = first + (paired ? PAIRED_STEPS : 0) + round;
            UNROLLED for (int part = 0; part < PARTS; part += 2) {
                __m512i a[2], b[2], c[2];
                UNROLLED for (int i = 0; i < 2; i++) {
                    if (paired) a[i] = load_wide(panel->weights[part + i][pair]);
                    if (paired) b[i] = load_wide(panel->weights[part + i][pair + 1]);
                    if (plain < first + STEPS) c[i] = load_wide(panel->weights[part + i][plain]);
                }
                UNROLLED for (int row = 0; row < rows; row++)
                    UNROLLED for (int i = 0; i < 2; i++) {
                        const int16_t *own_values = values + row * block;
                        __m512i *sum = &sums[row][part + i];
                        if (paired)
                            *sum = add_two_dots(1, *sum, a[i], spread_pair(own_values + 2 * pair), b[i],
                                                spread_pair(own_values + 2 * pair + 2));
                        if (plain < first + STEPS) *sum = add_dot(*sum, c[i], spread_pair(own_values + 2 * plain));
                    }
                __asm__ volatile("" ::: "memory"); /* Or GCC keeps values for the next part, and spills the sums. */
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int part = 0; part < PARTS; part++) {
            float *total = totals + row * STRIP + 16 * part;
            __m512 scale = _mm512_mul_ps(_mm512_loadu_ps(panel->scales + 2 * part), _mm512_set1_ps(x->terms[at + row].step));
            __m512 sum = _mm512_cvtepi32_ps(sums[row][part]);
            _mm512_storeu_ps(total, _mm512_fmadd_ps(sum, scale, _mm512_loadu_ps(total)));
        }
    *upcoming = next;
}

AVX512 INLINE void multiply_rows_of(const Rounded *x, int block, int64_t at, const Panel *panel, float *totals,
                                    Upcoming next) {
    __m512i own[PARTS] = {0};
    int paired = is_paired(x);
    if (paired) {
        for (int first = 0; first < block / 2; first += STEPS)
            UNROLLED for (int pair = first; pair < first + PAIRED_STEPS; pair += 2)
                UNROLLED for (int part = 0; part < PARTS; part++)
                    own[part] = add_dot(own[part], load_wide(panel->weights[part][pair]),
                                        load_wide(panel->weights[part][pair + 1]));
        UNROLLED for (int part = 0; part < PARTS; part++)
            own[part] = _mm512_sub_epi32(_mm512_setzero_si512(), own[part]);
    }
    for (int64_t left = x->rows, rows; left > 0; left -= rows, at += rows, totals += rows * STRIP) {
        if (paired && left >= MOST_PAIRED_ROWS)
            multiply_tile(x, 1, rows = MOST_PAIRED_ROWS, block, at, panel, own, totals, &next);
        else if (left >= MOST_PLAIN_ROWS)
            multiply_tile(x, 0, rows = MOST_PLAIN_ROWS, block, at, panel, own, totals, &next);
        else if (left >= 2) multiply_tile(x, 0, rows = 2, block, at, panel, own, totals, &next);
        else multiply_tile(x, 0, rows = 1, block, at, panel, own, totals, &next);
    }
}

AVX512 void multiply_panel_avx512(const Rounded *x, int64_t at, const Panel *panel, float *totals, Upcoming next) {
    if (x->block == 128) multiply_rows_of(x, 128, at, panel, totals, next);
    else if (x->block == 64) multiply_rows_of(x, 64, at, panel, totals, next);
    else multiply_rows_of(x, 32, at, panel, totals, next);
}
#endif
