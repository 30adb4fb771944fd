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

// Rounded twice, unlike a real FMA, whose emulation is a hundred times slower.
inline Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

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
