// Every shader's source comes after this file.

// To the nearest, ties to even. f32tof16 may round toward zero, and never overflow.
uint4 to_half(float4 value) {
    uint4 size = asuint(value) & 0x7fffffff;
    uint4 normal = min((size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
    uint4 subnormal = (uint4)round(asfloat(min(size, 0x38800000)) * 16777216.0);
    return (asuint(value) >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : size < 0x38800000 ? subnormal : normal);
}

// Elements `first` and `first + 1` of `count`. The other half of an odd last word may belong to another view.
void store_pair(RWByteAddressBuffer buffer, uint first, uint count, float2 values) {
    uint2 halves = to_half(values.xyxy).xy;
    [branch] if (first + 1 == count) halves.y = buffer.Load(first * 2) >> 16;
    buffer.Store(first * 2, halves.x | halves.y << 16);
}
