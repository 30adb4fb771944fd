// No special instructions. It runs anywhere, and the other instruction sets are tested against it.
#include "../kernels.h"

namespace chairlift::portable {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(16)));

constexpr int kAccumulators = 8;
constexpr int kByteAccumulators = 8;
constexpr int kByteBias = 0;
constexpr bool kShortSums = false;

// Rounded twice, unlike a real FMA, whose emulation is many times slower.
inline Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

// A double holds the product exactly. An inexact sum is moved to its odd neighbour, from which
// rounding to float gives what rounding once would (Boldo and Melquiond, 2008).
inline Floats fused_exactly(Floats a, Floats b, Floats c) {
  using Doubles = double __attribute__((vector_size(32)));
  using Longs = int64_t __attribute__((vector_size(32)));
  const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  const Doubles addend = __builtin_convertvector(c, Doubles), sum = product + addend;
  const Doubles added = sum - product, error = (product - (sum - added)) + (addend - added);
  const Longs too_far = error * sum < 0, inexact = too_far | (error * sum > 0);
  return __builtin_convertvector(Doubles((Longs(sum) + too_far) | (inexact & 1)), Floats);
}

inline Ints low_short(Ints x) { return Ints(Bits(x) << 16) >> 16; }
inline Shorts low_byte(Ints x) { return Shorts(Halves(x) << 8) >> 8; }

inline Ints dot_shorts(Ints sum, Ints x, Ints w) {
  return Ints(Bits(sum) + Bits(low_short(x) * low_short(w)) + Bits((x >> 16) * (w >> 16)));
}

inline Ints dot_bytes(Ints sum, Ints x, Ints w) {
  const Ints pairs =
      Ints(Halves(low_byte(x) * low_byte(w)) + Halves((Shorts(x) >> 8) * (Shorts(w) >> 8)));
  return sum + low_short(pairs) + (pairs >> 16);
}

inline Ints look_up(Ints table, Ints indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = Bytes(table)[Bytes(indices)[i]];
  return Ints(found);
}

#include "../kernels/all.h"

}  // namespace chairlift::portable
