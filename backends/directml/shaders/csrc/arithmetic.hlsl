// A sum, product or quotient of float16 tensors, computed in float32 and rounded to the nearest. A thread writes a
// word, which holds two results. arithmetic.py defines THREADS and the numbers of the operations.

RWByteAddressBuffer result : register(u0);
RWByteAddressBuffer left : register(u1);
RWByteAddressBuffer right : register(u2);

cbuffer Settings : register(b0) {
    // By dimension, innermost first. The last needs no size.
    uint4 left_strides, right_strides;
    uint3 sizes;
    uint count, groups, operation, has_right;
    // The second operand, or its factor if it is a tensor.
    float number;
};

float load(RWByteAddressBuffer buffer, uint4 steps) {
    uint index = steps.x + steps.y + steps.z + steps.w;
    return f16tof32(buffer.Load(index / 2 * 4) >> (index % 2 * 16));
}

float compute(uint index) {
    uint4 place;
    [unroll] for (uint dimension = 0; dimension < 3; dimension++) {
        place[dimension] = index % sizes[dimension];
        index /= sizes[dimension];
    }
    place.w = index;
    float first = load(left, place * left_strides), second = number;
    [branch] if (has_right) second *= load(right, place * right_strides);
    return operation == ADD ? first + second : operation == MUL ? first * second : first / second;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 thread : SV_DispatchThreadID) {
    [loop] for (uint first = thread.x * 2; first < count; first += groups * THREADS * 2) {
        store_pair(result, first, count, float2(compute(first), compute(min(first + 1, count - 1))));
    }
}
