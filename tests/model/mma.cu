// SM120's block-scaled mma.sync and mma.sp in software, for Hopper. What the ISA leaves undefined gives NaN.
// Macros: A and B, the element types; SCALE, their scales' type; SCALES, how many of those along K; PACKED, for two
// elements to a byte; SPARSE; and the controls SWAPPED_SCALES and SWAPPED_METADATA, which read from the wrong lanes.
typedef unsigned u32;
enum Type { e2m1, e2m3, e3m2, e4m3, e5m2, ue4m3, ue8m0 };
#define POISON __int_as_float(0x7fc00000)

static __device__ u32 from_lane(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }

static __device__ float minifloat(u32 code, int exponent_bits, int mantissa_bits) {
  const int exponent = code >> mantissa_bits & (1 << exponent_bits) - 1, bias = (1 << exponent_bits - 1) - 1;
  const int steps = (code & (1 << mantissa_bits) - 1) + (exponent ? 1 << mantissa_bits : 0);
  const float magnitude = steps * __int_as_float(127 + max(exponent, 1) - bias - mantissa_bits << 23);
  return code >> exponent_bits + mantissa_bits & 1 ? -magnitude : magnitude;
}

// An element that has a byte to itself.
static __device__ float element(u32 byte, Type type) {
  switch (type) {
    case e2m1: return byte & 0xc3 ? POISON : minifloat(byte >> 2, 2, 1);
    case e2m3: return byte & 0xc0 ? POISON : minifloat(byte, 2, 3);
    case e3m2: return byte & 0xc0 ? POISON : minifloat(byte, 3, 2);
    case e4m3: return (byte & 127) > 0x7e ? POISON : minifloat(byte, 4, 3);
    default: return (byte & 127) > 0x7b ? POISON : minifloat(byte, 5, 2);
  }
}

static __device__ double scale(u32 word, int index) {
  const u32 byte = word >> 8 * index & 255;
  if (SCALE == ue8m0) return byte == 255 ? POISON : __hiloint2double(1023 + byte - 127 << 20, 0);
  return byte > 0x7e ? POISON : minifloat(byte, 4, 3);
}

static __device__ double dot(u32 a, u32 b) {
  double sum = 0;
  for (int bit = 0; bit < 32; bit += PACKED ? 4 : 8)
    sum += PACKED ? minifloat(a >> bit, 2, 1) * minifloat(b >> bit, 2, 1)
                  : element(a >> bit & 255, A) * element(b >> bit & 255, B);
  return sum;
}

// The two bytes of four that a nibble of metadata keeps.
static __device__ u32 kept(u32 four, u32 nibble) { return __byte_perm(four, 0, 0x4400 | (nibble & 12) << 2 | nibble & 3); }

static __device__ bool ascends(u32 nibble) { return (nibble & 3) < (nibble >> 2 & 3); }

// With selectors of 0. A row of A is eight words: four lanes by two registers. So is one of B, or sixteen if sparse.
extern "C" __device__ __noinline__ float4 model_mma(u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, u32 b2, u32 b3,
                                                    float c0, float c1, float c2, float c3, u32 metadata, u32 a_scales,
                                                    u32 b_scales) {
  const int first = threadIdx.x & 28;
  float d[4] = {c0, c1, c2, c3};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int lower = i >> 1, column = 2 * (threadIdx.x & 3) + (i & 1);
    const u32 row_scales = from_lane(a_scales, first + (lower ^ SWAPPED_SCALES));
    const u32 column_scales = from_lane(b_scales, 4 * column);
    const auto b_word = [&](int at) { return from_lane(at < 4 ? b0 : at < 8 ? b1 : at < 12 ? b2 : b3, 4 * column + at % 4); };
    double sum = d[i];
#pragma unroll 1
    for (int word = 0; word < 8; word++) {
      const int half = word / 4;
      const u32 a = from_lane(half ? (lower ? a3 : a2) : (lower ? a1 : a0), first + word % 4);
      u32 b = b_word(word << SPARSE);
      if (SPARSE) {
        const u32 nibbles = from_lane(metadata, first + (SWAPPED_METADATA ? 2 * lower + half : 2 * half + lower)) >> word % 4 * 8;
        b = kept(b, nibbles) | kept(b_word(2 * word + 1), nibbles >> 4) << 16;
        if (!ascends(nibbles) || !ascends(nibbles >> 4)) sum = POISON;
      }
      sum += dot(a, b) * scale(row_scales, word * SCALES / 8) * scale(column_scales, word * SCALES / 8);
    }
    d[i] = sum;
  }
  return make_float4(d[0], d[1], d[2], d[3]);
}
