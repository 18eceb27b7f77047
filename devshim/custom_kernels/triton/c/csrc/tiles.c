/* The operations on whole tiles that are worth writing by hand: moves, products, transposes and reductions. */
#include "runtime.h"

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX__)
enum { LANES = 8, REGISTERS = 16 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

#define SIMD _Pragma("omp simd")
#define UNROLL _Pragma("GCC unroll 16")
#define VECTOR(NAME, TYPE, COUNT) \
    typedef TYPE NAME __attribute__((vector_size(COUNT * sizeof(TYPE)), aligned(sizeof(TYPE)), may_alias))
VECTOR(Floats, f32, LANES);
VECTOR(Mask, i32, LANES);
VECTOR(Eight, f32, 8);

/* Moves */

#ifdef __F16C__
#include <immintrin.h>

/* The processor's conversions change some NaNs, so these two leave a row with one to the exact code. */
static int read_halves(f32 *values, const u16 *memory, int count) {
    __m256 nans = _mm256_setzero_ps();
    for (int i = 0; i + 8 <= count; i += 8) {
        __m256 eight = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(memory + i)));
        nans = _mm256_or_ps(nans, _mm256_cmp_ps(eight, eight, _CMP_UNORD_Q));
        _mm256_storeu_ps(values + i, eight);
    }
    return count >= 8 && !_mm256_movemask_ps(nans);
}

static int write_halves(const f32 *values, u16 *memory, int count) {
    __m256 nans = _mm256_setzero_ps();
    for (int i = 0; i + 8 <= count; i += 8) {
        __m256 eight = _mm256_loadu_ps(values + i);
        nans = _mm256_or_ps(nans, _mm256_cmp_ps(eight, eight, _CMP_UNORD_Q));
        _mm_storeu_si128((__m128i *)(memory + i), _mm256_cvtps_ph(eight, _MM_FROUND_TO_NEAREST_INT));
    }
    return count >= 8 && !_mm256_movemask_ps(nans);
}
#else
#define read_halves(values, memory, count) 0
#define write_halves(values, memory, count) 0
#endif

enum { GROUP = 16 };
enum Group { ALL_DEAD, NEIGHBOURS, SCATTERED };

static enum Group classify(Worker *worker, int site, const i64 *addresses, const i1 *live, int count, i64 size) {
    if (count < GROUP) return SCATTERED;
    i32 alive = 0;
    u64 gaps = 0;
    for (int i = 0; i < GROUP; i++) alive += live[i];
    if (alive < GROUP) return alive ? SCATTERED : ALL_DEAD;
    for (int i = 0; i < GROUP; i++) gaps |= (u64)addresses[i] - addresses[0] - i * size;
    return !gaps && is_inside(worker, site, addresses[0], GROUP * size) ? NEIGHBOURS : SCATTERED;
}

#define IS_F16(NAME) (strcmp(#NAME, "f16") == 0)
/* A loop of a fixed length becomes straight vector code, with no remainder to handle. */
#define IN_GROUPS(COUNT, GROUP_SIZE, STATEMENT)                      \
    for (int first = 0; first < COUNT; first += GROUP_SIZE) {        \
        SIMD for (int j = 0; j < GROUP_SIZE; j++) {                  \
            int i = first + j;                                       \
            STATEMENT;                                               \
        }                                                            \
    }
#define EACH(COUNT, STATEMENT)                                       \
    if (COUNT >= 64) IN_GROUPS(COUNT, 64, STATEMENT)                 \
    else if (COUNT >= GROUP) IN_GROUPS(COUNT, GROUP, STATEMENT)      \
    else for (int i = 0; i < COUNT; i++) STATEMENT;

int is_any(const i1 *mask, int count) {
    i1 any = 0;
    _Pragma("omp simd reduction(| : any)") for (int i = 0; i < count; i++) any |= mask[i];
    return any;
}

#define DEFINE_MOVES(NAME, HELD, BITS)                                                                                \
    __attribute__((noinline)) void read_##NAME(HELD *values, i64 address, int count) {                                \
        if (IS_F16(NAME) && read_halves((f32 *)values, (u16 *)address, count)) return;                                \
        EACH(count, values[i] = decode_##NAME(((const BITS *)address)[i]))                                            \
    }                                                                                                                 \
    __attribute__((noinline)) void write_##NAME(const HELD *values, i64 address, int count) {                         \
        if (IS_F16(NAME) && write_halves((const f32 *)values, (u16 *)address, count)) return;                         \
        EACH(count, ((BITS *)address)[i] = encode_##NAME(values[i]))                                                  \
    }                                                                                                                 \
    void gather_##NAME(Worker *worker, int site, HELD *values, const i64 *addresses, const i1 *live, int count) {     \
        for (int first = 0; first < count; first += GROUP) {                                                          \
            enum Group group = classify(worker, site, addresses + first, live + first, count, sizeof(BITS));          \
            if (group == NEIGHBOURS) read_##NAME(values + first, addresses[first], GROUP);                            \
            for (int i = first; group == SCATTERED && i < min_i32(first + GROUP, count); i++)                         \
                if (live[i] && may_access(worker, site, addresses[i], sizeof(BITS), 0))                               \
                    values[i] = decode_##NAME(*(const BITS *)addresses[i]);                                           \
        }                                                                                                             \
    }                                                                                                                 \
    void scatter_##NAME(Worker *worker, int site, const HELD *values, const i64 *addresses, const i1 *live,          \
                        int count) {                                                                                  \
        for (int first = 0; first < count; first += GROUP) {                                                          \
            enum Group group = classify(worker, site, addresses + first, live + first, count, sizeof(BITS));          \
            if (group == NEIGHBOURS) write_##NAME(values + first, addresses[first], GROUP);                           \
            for (int i = first; group == SCATTERED && i < min_i32(first + GROUP, count); i++)                         \
                if (live[i] && may_access(worker, site, addresses[i], sizeof(BITS), 1))                               \
                    *(BITS *)addresses[i] = encode_##NAME(values[i]);                                                 \
        }                                                                                                             \
    }
FOR_EACH_TYPE(DEFINE_MOVES)

/* Products */

#if defined(__AVX512BF16__) && defined(__AVX512F__)
#define HAS_BF16 1
/* In each lane, a and b hold two bfloat16 numbers. */
INLINE Floats add_pair_products(Floats sum, f32 a, Floats b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}
#else
#define HAS_BF16 0
#define add_pair_products(sum, a, b) (sum)
#endif

/* Keeps `height` rows of `width` vectors of the result in registers while it goes along k. */
INLINE void dot_in_blocks(f32 *out, const f32 *a, const f32 *b, const f32 *start, i64 m, i64 n, i64 k, int in_pairs,
                          int height, int width) {
    for (i64 column = 0; column < n; column += width * LANES) {
        for (i64 row = 0; row < m; row += height) {
            Floats sums[8][4];
            UNROLL for (int i = 0; i < height; i++)
                UNROLL for (int j = 0; j < width; j++)
                    sums[i][j] = start ? ((const Floats *)(start + (row + i) * n + column))[j] : (Floats){0};
            for (i64 step = 0; step < k; step++) {
                UNROLL for (int i = 0; i < height; i++) {
                    UNROLL for (int j = 0; j < width; j++) {
                        f32 left = a[(row + i) * k + step];
                        Floats right = ((const Floats *)(b + step * n + column))[j];
                        if (in_pairs)
                            sums[i][j] = add_pair_products(sums[i][j], left, right);
                        else
                            sums[i][j] += left * right;
                    }
                }
            }
            UNROLL for (int i = 0; i < height; i++)
                UNROLL for (int j = 0; j < width; j++) ((Floats *)(out + (row + i) * n + column))[j] = sums[i][j];
        }
    }
}

INLINE void dot_in_vectors(f32 *out, const f32 *a, const f32 *b, const f32 *start, int m, int n, int k, int in_pairs) {
#define IF_IT_FITS(HEIGHT, WIDTH)                                              \
    if (2 * HEIGHT * WIDTH <= REGISTERS && m >= HEIGHT && n >= WIDTH * LANES) \
    return dot_in_blocks(out, a, b, start, m, n, k, in_pairs, HEIGHT, WIDTH)
    /* Six rows by two vectors fill AVX2's registers, and hide the time that a sum takes. Two or four rows are left. */
    if (LANES == 8 && m >= 8 && n >= 2 * LANES) {
        int most = m - m % 6;
        dot_in_blocks(out, a, b, start, most, n, k, in_pairs, 6, 2);
        out += most * n, a += most * k, start += start ? most * n : 0, m -= most;
    }
    IF_IT_FITS(4, 4);
    IF_IT_FITS(8, 2);
    IF_IT_FITS(4, 2);
    IF_IT_FITS(2, 4);
    IF_IT_FITS(8, 1);
    IF_IT_FITS(1, 1);
}

void dot(f32 *out, const f32 *a, const f32 *b, const f32 *start, int m, int n, int k) {
    if (n >= LANES) return dot_in_vectors(out, a, b, start, m, n, k, 0);
    for (int row = 0; row < m; row++) {
        for (int column = 0; column < n; column++) {
            f32 sum = start ? start[row * n + column] : 0;
            for (int step = 0; step < k; step++) sum += a[row * k + step] * b[step * n + column];
            out[row * n + column] = sum;
        }
    }
}

INLINE f32 pair_of(f32 low, f32 high) { return decode_f32(encode_f32(low) >> 16 | (encode_f32(high) & 0xffff0000)); }

void dot_bf16(f32 *out, const f32 *a, const f32 *b, const f32 *start, int m, int n, int k, f32 *spare) {
    if (!HAS_BF16 || m < 16 || n < LANES || k < 16) return dot(out, a, b, start, m, n, k);
    f32 *a_pairs = spare, *b_pairs = spare + m * k / 2;
    IN_GROUPS(m * k / 2, GROUP, a_pairs[i] = pair_of(a[2 * i], a[2 * i + 1]))
    for (int step = 0; step < k; step += 2, b += 2 * n)
        IN_GROUPS(n, GROUP, b_pairs[step / 2 * n + i] = pair_of(b[i], b[n + i]))
    dot_in_vectors(out, a_pairs, b_pairs, start, m, n, k / 2, 1);
}

/* Transposes */

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
VECTOR(EightIndices, i32, 8);
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (EightIndices){__VA_ARGS__})
#endif

/* Interleaving each of the first four rows with the row four below it, three times over, transposes eight. */
INLINE void transpose_eight(f32 *out, const f32 *in, i64 rows, i64 columns) {
    Eight now[8], next[8];
    UNROLL for (int i = 0; i < 8; i++) now[i] = *(const Eight *)(in + i * columns);
    UNROLL for (int round = 0; round < 3; round++) {
        UNROLL for (int i = 0; i < 4; i++) {
            next[2 * i] = SHUFFLE(now[i], now[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * i + 1] = SHUFFLE(now[i], now[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        UNROLL for (int i = 0; i < 8; i++) now[i] = next[i];
    }
    UNROLL for (int i = 0; i < 8; i++) *(Eight *)(out + i * rows) = now[i];
}

void transpose(void *out, const void *in, int rows, int columns) {
    int side = rows >= 8 && columns >= 8 ? 8 : 1;
    for (int column = 0; column < columns; column += side) {
        for (int row = 0; row < rows; row += side) {
            f32 *to = (f32 *)out + column * rows + row;
            const f32 *from = (const f32 *)in + row * columns + column;
            if (side == 8)
                transpose_eight(to, from, rows, columns);
            else
                memcpy(to, from, sizeof(f32));
        }
    }
}

/* Reductions */

#define BLEND(mask, a, b) (Floats)(((mask) & (Mask)(a)) | (~(mask) & (Mask)(b)))
#define sum_vectors(a, b) ((a) + (b))
#define max_vectors(a, b) BLEND(((a) > (b)) | ((b) != (b)), a, b)
#define min_vectors(a, b) BLEND(((a) < (b)) | ((b) != (b)), a, b)
#define sum_f32(a, b) ((a) + (b))

/* Halving a long row keeps the rounding error of its sum as low as in a GPU's tree. */
#define DEFINE_REDUCTION(NAME)                                                                              \
    static void NAME##_into(Floats *out, const Floats *in, int count) {                                     \
        Floats parts[4];                                                                                    \
        if (count > 64) {                                                                                   \
            for (int i = 0; i < 4; i++) NAME##_into(parts + i, in + i * (count / 4), count / 4);            \
        } else {                                                                                            \
            UNROLL for (int j = 0; j < 4; j++) parts[j] = in[j];                                            \
            for (int i = 4; i < count; i += 4)                                                              \
                UNROLL for (int j = 0; j < 4; j++) parts[j] = NAME##_vectors(parts[j], in[i + j]);          \
        }                                                                                                   \
        Floats left = NAME##_vectors(parts[0], parts[1]), right = NAME##_vectors(parts[2], parts[3]);       \
        *out = NAME##_vectors(left, right);                                                                 \
    }                                                                                                       \
    void NAME##_of_rows(f32 *out, const f32 *in, int rows, int columns) {                                   \
        for (int row = 0; row < rows; row++, in += columns) {                                               \
            if (columns < LANES) {                                                                          \
                out[row] = in[0];                                                                           \
                for (int i = 1; i < columns; i++) out[row] = NAME##_f32(out[row], in[i]);                   \
                continue;                                                                                   \
            }                                                                                               \
            const Floats *vectors = (const Floats *)in;                                                     \
            Floats lanes = vectors[0];                                                                      \
            if (columns == 2 * LANES) lanes = NAME##_vectors(lanes, vectors[1]);                            \
            if (columns > 2 * LANES) NAME##_into(&lanes, vectors, columns / LANES);                         \
            UNROLL for (int half = LANES / 2; half; half /= 2) {                                            \
                Floats others;                                                                              \
                UNROLL for (int i = 0; i < LANES; i++) others[i] = lanes[i ^ half];                         \
                lanes = NAME##_vectors(lanes, others);                                                      \
            }                                                                                               \
            out[row] = lanes[0];                                                                            \
        }                                                                                                   \
    }
DEFINE_REDUCTION(sum)
DEFINE_REDUCTION(max)
DEFINE_REDUCTION(min)
