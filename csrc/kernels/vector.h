// Arithmetic on one register, giving the same bits at every register width.

#define CHAIRLIFT_INLINE inline __attribute__((always_inline))
#define CHAIRLIFT_UNROLL _Pragma("GCC unroll 16")
#define CHAIRLIFT_ROLLED _Pragma("GCC unroll 1")

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kParts = kPanel / kLanes;  // registers across a panel
constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;
using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));

template <class T>
CHAIRLIFT_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
CHAIRLIFT_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
CHAIRLIFT_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
CHAIRLIFT_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

CHAIRLIFT_INLINE Floats splat(float value) { return value - Floats{}; }
CHAIRLIFT_INLINE Ints splat(int32_t value) { return value - Ints{}; }
CHAIRLIFT_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
CHAIRLIFT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
CHAIRLIFT_INLINE Ints shifted(Ints x, int bits) { return Ints(Words(x) << bits); }
CHAIRLIFT_INLINE Floats low_bf16(Ints x) { return Floats(shifted(x, 16)); }
CHAIRLIFT_INLINE Floats high_bf16(Ints x) { return Floats(x & -65536); }
CHAIRLIFT_INLINE Ints join_shorts(Ints low, Ints high) {
  return (low & 0xffff) | shifted(high, 16);
}

CHAIRLIFT_INLINE Ints join_bytes(Ints a, Ints b, Ints c, Ints d) {
  return (a & 0xff) | shifted(b & 0xff, 8) | shifted(c & 0xff, 16) | shifted(d, 24);
}

// Adding this pushes the fraction out of a float's mantissa, and leaves the integer in its low
// bits.
constexpr float kRounder = 0x1.8p23f;
CHAIRLIFT_INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }
CHAIRLIFT_INLINE Ints to_ints(Floats x) {
  return Ints(Words(x + kRounder) - Words(splat(kRounder)));
}

// Even NaN gives a byte, so that no sum of them can overflow.
CHAIRLIFT_INLINE Ints to_bytes(Floats x) { return shifted(Ints(x + kRounder), 24) >> 24; }

CHAIRLIFT_INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = load<uint32_t>(&value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int kDistance, int... kLane>
CHAIRLIFT_INLINE Floats exchange(Floats x, std::integer_sequence<int, kLane...>) {
  return Floats{x[kLane ^ kDistance]...};
}

template <int kDistance>
CHAIRLIFT_INLINE Floats exchange(Floats x) {
  return exchange<kDistance>(x, std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance = kLanes / 2, class Combine>
CHAIRLIFT_INLINE float fold(Floats x, Combine combine) {
  x = combine(x, exchange<kDistance>(x));
  if constexpr (kDistance > 1) return fold<kDistance / 2>(x, combine);
  return x[0];
}

// Combines term(0), term(kLanes), ... in 16 lanes whatever the register holds, then halves those.
template <class Term, class Combine>
CHAIRLIFT_INLINE float reduce(int count, float start, Term term, Combine combine) {
  Floats parts[kParts];
  for (Floats& part : parts) part = splat(start);
  for (int i = 0; i < count; i += kPanel) {
    CHAIRLIFT_UNROLL
    for (int p = 0; p < kParts; ++p) parts[p] = combine(parts[p], term(i + p * kLanes));
  }
  for (int half = kParts / 2; half > 0; half /= 2)
    for (int p = 0; p < half; ++p) parts[p] = combine(parts[p], parts[p + half]);
  return fold(parts[0], combine);
}

template <class Term>
CHAIRLIFT_INLINE float sum_of(int count, Term term) {
  return reduce(count, 0.f, term, [](Floats a, Floats b) { return a + b; });
}

template <class Term>
CHAIRLIFT_INLINE float max_of(int count, Term term) {
  return reduce(count, -kInfinity, term, [](Floats a, Floats b) { return larger(b, a); });
}

CHAIRLIFT_INLINE float sum_of_squares(const float* values, int count) {
  return sum_of(count, [&](int i) { return load<Floats>(values + i) * load<Floats>(values + i); });
}

// 2^x for x up to 127: within 3e-6, or 1e-4 if rough. Below 2^-60 it gives exactly zero, which
// masks attention and keeps slow denormals out of later products. Unfused, so that a processor
// without FMA agrees.
template <bool kRough = false>
CHAIRLIFT_INLINE Floats power_of_two(Floats x) {
  const Floats whole = x + kRounder;
  const Floats f = x - (whole - kRounder);
  Floats series;
  if constexpr (kRough) {
    series = ((f * 5.5008930e-2f + 2.4221096e-1f) * f + 6.9328293e-1f) * f + 1.f;
  } else {
    series = (f * 1.3333558e-3f + 9.6181291e-3f) * f + 5.5504109e-2f;
    series = ((series * f + 2.4022651e-1f) * f + 6.9314718e-1f) * f + 1.f;
  }
  return Floats(x > -60.f ? Words(series) + (Words(whole) << 23) : Words{});
}

CHAIRLIFT_INLINE Floats sigmoid(Floats x) {
  return 1.f / (1.f + power_of_two(smaller(x * -kLog2E, splat(60.f))));
}
