// y = x @ weight.T for a few tokens, with sums in float32. matmul.py defines BITS, the layout, and the group's shape:
// ACROSS threads have four outputs each, ALONG threads share the inputs of those, and all work on TOKENS tokens.
// Nothing checks an address here, so an output or a token beyond the last is never read for.

RWByteAddressBuffer y : register(u0);
RWByteAddressBuffer x : register(u1);
RWByteAddressBuffer packed : register(u2);
RWByteAddressBuffer scales : register(u3);

cbuffer Settings : register(b0) {
    uint tokens, inputs, outputs, group_size;
    uint x_is_half, scales_are_half, low_nibble_first, is_nested;
    uint has_group_indices, group_count, zero_offset, zero_mask;
    uint has_bias;
};

// A step is the inputs that one word of a row holds.
#if defined(DENSE)  // Four words, here.
#define STEP 8
#else
#define STEP (32 / BITS)
#endif
#define MASK ((1u << BITS) - 1)

float4 load_four(RWByteAddressBuffer buffer, uint index, bool is_half) {
    [branch] if (is_half) {
        uint2 pairs = buffer.Load2(index * 2);
        return f16tof32(pairs.xxyy >> uint4(0, 16, 0, 16));
    } else {
        return asfloat(buffer.Load4(index * 4));
    }
}

float load_one(RWByteAddressBuffer buffer, uint index, bool is_half) {
    uint word = buffer.Load((is_half ? index / 2 : index) * 4);
    return is_half ? f16tof32(word >> (index % 2 * 16)) : asfloat(word);
}

uint4 gather(RWByteAddressBuffer buffer, uint4 words) {
    return uint4(buffer.Load(words.x * 4), buffer.Load(words.y * 4), buffer.Load(words.z * 4), buffer.Load(words.w * 4));
}

// Each layout has an `unpack`, which gives one step's weights for the four outputs in `rows`.

#if defined(ROWWISE)

void unpack(uint4 rows, uint step, out float4 weights[STEP]) {
    uint4 words = gather(packed, rows * (inputs / STEP) + step);
    [unroll] for (uint index = 0; index < STEP; index++) {
        uint field = BITS == 4 && !low_nibble_first ? index ^ 1 : index;
        weights[index] = asint(words << (32 - BITS - field * BITS)) >> (32 - BITS);
    }
}

#elif defined(DENSE)  // A float16 weight, with its bias in the place of scales.

void unpack(uint4 rows, uint step, out float4 weights[STEP]) {
    [unroll] for (uint index = 0; index < STEP; index += 2) {
        uint4 words = gather(packed, (rows * inputs + step * STEP + index) / 2);
        weights[index] = f16tof32(words);
        weights[index + 1] = f16tof32(words >> 16);
    }
}

#elif defined(CODEBOOK)

RWByteAddressBuffer table : register(u4);
RWByteAddressBuffer nested_codes : register(u5);
RWByteAddressBuffer nested_table : register(u6);
RWByteAddressBuffer nested_offset : register(u7);
groupshared float levels[16];

float4 block_scales(uint4 blocks) {
    [branch] if (is_nested) {
        uint4 codes = gather(nested_codes, blocks / 4) >> (blocks % 4 * 8) & 255;
        float4 factors = asfloat(gather(scales, blocks / NESTED_BLOCK));
        return asfloat(gather(nested_table, codes)) * factors + asfloat(nested_offset.Load(0));
    } else {
        return asfloat(gather(scales, blocks));
    }
}

void unpack(uint4 rows, uint step, out float4 weights[STEP]) {
    uint4 places = rows * (inputs / STEP) + step, words = gather(packed, places);
    float4 factors = block_scales(places >> firstbitlow(group_size / STEP));
    [unroll] for (uint index = 0; index < STEP; index++) {
        uint4 codes = words >> ((index ^ 1) * BITS) & MASK;
        weights[index] = float4(levels[codes.x], levels[codes.y], levels[codes.z], levels[codes.w]) * factors;
    }
}

#else  // GPTQ and AWQ, whose outputs come in multiples of four.

RWByteAddressBuffer zeros : register(u4);
RWByteAddressBuffer group_indices : register(u5);
static uint loaded_group = ~0u;
static float4 group_scales, group_zeros;

// The four fields from `column` on, in a matrix that is packed along the outputs.
uint4 load_columns(RWByteAddressBuffer buffer, uint row, uint column) {
    uint word = buffer.Load((row * outputs + column) / STEP * 4);
#if defined(AWQ)
    return word >> ((uint4(0, 4, 1, 5) + column % STEP / 2) * BITS) & MASK;
#else
    return word >> ((uint4(0, 1, 2, 3) + column % STEP) * BITS) & MASK;
#endif
}

void load_group(uint group, uint column) {
    [branch] if (group != loaded_group) {
        loaded_group = group;
        group_scales = load_four(scales, group * outputs + column, scales_are_half);
        group_zeros = (load_columns(zeros, group, column) + zero_offset) & zero_mask;
    }
}

void unpack(uint4 rows, uint step, out float4 weights[STEP]) {
    uint usual_group = step * STEP / group_size;
#if defined(GPTQ)
    uint4 words = packed.Load4((step * outputs + rows.x) * 4);
#endif
    [unroll] for (uint index = 0; index < STEP; index++) {
        uint input = step * STEP + index, group = usual_group;
#if defined(GPTQ)
        float4 values = words >> (index * BITS) & MASK;
        [branch] if (has_group_indices) group = min(group_indices.Load(input * 4), group_count - 1);
#else
        float4 values = load_columns(packed, input, rows.x);
#endif
        load_group(group, rows.x);
        weights[index] = (values - group_zeros) * group_scales;
    }
}

#endif

// Two halves share a word, so a row of float16 results is padded to an even length.
void store(uint token, uint first, float4 result) {
    [branch] if (x_is_half) {
        uint4 halves = to_half(result);
        uint address = (token * ((outputs + 1) / 2) + first / 2) * 4;
        y.Store(address, halves.x | halves.y << 16);
        if (first + 2 < outputs) y.Store(address + 4, halves.z | halves.w << 16);
    } else {
        [unroll] for (uint index = 0; index < 4; index++)
            if (first + index < outputs) y.Store((token * outputs + first + index) * 4, asuint(result[index]));
    }
}

groupshared float4 partial_sums[ALONG][ACROSS];

[numthreads(ACROSS, ALONG, 1)]
void main(uint3 group : SV_GroupID, uint3 thread : SV_GroupThreadID) {
    uint first = (group.x * ACROSS + thread.x) * 4, first_token = group.y * TOKENS, token;
    uint4 rows = min(first + uint4(0, 1, 2, 3), outputs - 1);
    uint steps = first < outputs ? inputs / STEP : 0, token_count = min(tokens - first_token, TOKENS);
#if defined(CODEBOOK)
    if (thread.y < 16) levels[thread.y] = asfloat(table.Load(thread.y * 4));
    GroupMemoryBarrierWithGroupSync();
#endif

    float4 sums[TOKENS];
    [unroll] for (token = 0; token < TOKENS; token++) sums[token] = 0;
#if ACROSS == 1  // Neighbouring threads read neighbouring words of a row.
    [loop] for (uint step = thread.y; step < steps; step += ALONG) {
#else  // A thread's steps are neighbours, which share their scales.
    uint share = (steps + ALONG - 1) / ALONG, end = min(steps, (thread.y + 1) * share);
    [loop] for (uint step = thread.y * share; step < end; step++) {
#endif
        float4 weights[STEP];
        unpack(rows, step, weights);
        [unroll] for (token = 0; token < TOKENS; token++) {
            [branch] if (token < token_count) {
                [unroll] for (uint at = 0; at < STEP; at += 4) {
                    float4 four = load_four(x, (first_token + token) * inputs + step * STEP + at, x_is_half);
                    [unroll] for (uint index = 0; index < 4; index++)
                        sums[token] = mad(weights[at + index], four[index], sums[token]);
                }
            }
        }
    }

    [loop] for (token = 0; token < token_count; token++) {
        partial_sums[thread.y][thread.x] = sums[0];
        // Moving the sums down keeps them in registers, which an index that varies would not.
        [unroll] for (uint later = 1; later < TOKENS; later++) sums[later - 1] = sums[later];
        [unroll] for (uint distance = ALONG / 2; distance > 0; distance /= 2) {
            GroupMemoryBarrierWithGroupSync();
            if (thread.y < distance) partial_sums[thread.y][thread.x] += partial_sums[thread.y + distance][thread.x];
        }
        if (thread.y == 0 && first < outputs) {
            float4 result = partial_sums[0][thread.x];
#if defined(ROWWISE)
            [unroll] for (uint row = 0; row < 4; row++) result[row] *= load_one(scales, rows[row], scales_are_half);
#elif defined(DENSE)
            [branch] if (has_bias) {
                [unroll] for (uint row = 0; row < 4; row++) result[row] += load_one(scales, rows[row], true);
            }
#endif
            store(first_token + token, first, result);
        }
        GroupMemoryBarrierWithGroupSync();
    }
}
