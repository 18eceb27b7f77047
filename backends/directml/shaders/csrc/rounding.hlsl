// float32 to the nearest float16. A thread writes a word, which holds two. rounding.py defines THREADS.

RWByteAddressBuffer narrow : register(u0);
RWByteAddressBuffer wide : register(u1);

cbuffer Settings : register(b0) {
    uint count, groups;
};

[numthreads(THREADS, 1, 1)]
void main(uint3 thread : SV_DispatchThreadID) {
    [loop] for (uint first = thread.x * 2; first < count; first += groups * THREADS * 2) {
        store_pair(narrow, first, count, asfloat(uint2(wide.Load(first * 4), wide.Load(min(first + 1, count - 1) * 4))));
    }
}
