// NEON with the dot-product instructions: thirty-two registers of four lanes.
#include <arm_neon.h>

#include "../kernels.h"

namespace chairlift::neon {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr int kAccumulators = 20;
constexpr int kByteAccumulators = 24;
constexpr int kByteBias = 0;
constexpr bool kShortSums = false;

inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats fused_exactly(Floats a, Floats b, Floats c) { return fused(a, b, c); }

inline Ints dot_shorts(Ints sum, Ints x, Ints w) {
  const int16x8_t a = int16x8_t(x), b = int16x8_t(w);
  return vaddq_s32(sum,
                   vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

inline Ints dot_bytes(Ints sum, Ints x, Ints w) {
  return vdotq_s32(sum, int8x16_t(x), int8x16_t(w));
}

inline Ints look_up(Ints table, Ints indices) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

#include "../kernels/all.h"

}  // namespace chairlift::neon
