/* Plans the integer product: which kernel, which block size, and the order in which it wants its inputs. */
#include "kernel.h"

#if HAS_AVX2_KERNELS
#include <stdlib.h>

#include "avx2.h"

typedef enum Status Kernel(Rounded *x);

/* Up to these, unpacking each weight where it is used costs less than writing it to a panel. */
enum { MOST_ROW_TOKENS = 12, MOST_COLUMN_TOKENS = 2, MOST_AVX512_TOKENS = 16 };

static Kernel *choose_kernel(const Weight *w, const Call *call, int64_t block) {
    int64_t tokens = call->tokens;
    if (call->method >= AVX512_INTEGERS && tokens <= MOST_AVX512_TOKENS) {
        if (!is_input_major(w) && block == LARGEST_BLOCK) return multiply_rows_avx512;
        if (is_input_major(w) && w->bits == 4 && !is_scattered(w) && tokens > 1) return multiply_columns_avx512;
    }
    if (is_input_major(w)) return tokens <= MOST_COLUMN_TOKENS && !is_scattered(w) ? multiply_columns : multiply_panels;
    return tokens <= MOST_ROW_TOKENS && block >= 64 ? multiply_rows : multiply_panels;
}

static int64_t choose_block(const Weight *w) {
    for (int64_t block = LARGEST_BLOCK; block >= 32; block /= 2)
        if (w->inputs % block == 0 && w->group_size % block == 0) return block;
    return 0;
}

/* A kernel takes field 0 of `lanes` 16-bit lanes, then field 1 of the same lanes, and so on. */
AVX2 static void order_by_fields(const Weight *w, int lanes, int32_t *order) {
    int fields = 16 / (int)w->bits, period = fields * lanes, swap = w->layout == ROWS_HIGH_FIRST && w->bits == 4;
    for (int place = 0; place < period; place++) order[place] = place % lanes * fields + (place / lanes ^ swap);
    for (int64_t done = period; done < w->inputs; done *= 2)
        for (int64_t i = 0; i < smaller(done, w->inputs - done); i++) order[done + i] = order[i] + (int32_t)done;
}

/* Sorts the inputs by group. False unless every group has the usual size. */
static int order_by_group(const Weight *w, int32_t *order, int32_t *filled) {
    memset(filled, 0, (size_t)divide_up(w->inputs, w->group_size) * sizeof *filled);
    for (int64_t input = 0; input < w->inputs; input++) {
        int64_t group = group_of(w, input), place = group * w->group_size + filled[group];
        if (filled[group]++ == w->group_size || place >= w->inputs) return 0;
        order[place] = (int32_t)input;
    }
    return 1;
}

static enum Status multiply_in_batches(Rounded *x, int64_t batch, Kernel *kernel) {
    for (; x->first_token < x->call->tokens; x->first_token += batch) {
        x->tokens = smaller(batch, x->call->tokens - x->first_token);
        enum Status status = round_tokens(x);
        if (status == DONE) status = kernel(x);
        if (status != DONE) return status;
    }
    return DONE_IN_INTEGERS;
}

enum Status multiply_integers(const Weight *w, const Call *call) {
    int64_t block = choose_block(w);
    if (w->layout == CODEBOOK || !block || w->outputs < STRIP || (is_input_major(w) && w->outputs % 8)) return DECLINED;
    Kernel *kernel = choose_kernel(w, call, block);
    int lanes = kernel == multiply_rows_avx512 ? 32 : kernel == multiply_rows ? 16 : 2;
    int64_t batch = divide_up(call->tokens, divide_up(call->tokens, MOST_TOKENS_AT_ONCE));
    Rounded x = {.w = w, .call = call, .block = block, .run = lanes > 2 ? LONGEST_RUN : block};
    /* Room for second rows. It is a multiple of 4 KiB, so that the rows in use spread over all the cache's sets. */
    x.block_stride = batch + divide_up(batch, 16) * 16;
    int64_t slots = w->inputs / block * x.block_stride;

    char *memory = malloc((size_t)(64 + slots * (block * 2 + 32 + 4) + w->inputs * 4));
    if (!memory) return NO_MEMORY;
    x.values = (int16_t *)(memory + (64 - (uintptr_t)memory % 64));
    x.offsets = (__m256i *)(x.values + slots * block);
    x.steps = (float *)(x.offsets + slots);
    int32_t *order = (int32_t *)(x.steps + slots);
    x.order = order;

    int ordered = 1;
    if (w->groups.bytes)
        ordered = order_by_group(w, order, (int32_t *)x.offsets); /* The offsets are not in use yet. */
    else if (w->layout == AWQ || is_scattered(w))
        for (int64_t input = 0; input < w->inputs; input++) order[input] = (int32_t)input;
    else
        order_by_fields(w, lanes, order);
    enum Status status = ordered ? multiply_in_batches(&x, batch, kernel) : DECLINED;
    free(memory);
    return status;
}
#endif
