// AVX2 with FMA: sixteen registers of eight lanes.
#include <immintrin.h>

#include "../kernels.h"

namespace chairlift::avx2 {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kAccumulators = 12;
constexpr int kByteAccumulators = 8;
constexpr int kByteBias = 128;

// Hides a sum from the optimiser, which would regroup the additions and run out of registers.
inline Ints in_order(__m256i sum) {
  Ints lanes = Ints(sum);
  asm("" : "+x"(lanes));
  return lanes;
}

inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Ints dot_shorts(Ints sum, Ints x, Ints w) {
  return in_order(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(x), __m256i(w))));
}

inline Ints dot_bytes(Ints sum, Ints x, Ints w) {
  return dot_shorts(sum, Ints(_mm256_maddubs_epi16(__m256i(x), __m256i(w))),
                    Ints(_mm256_set1_epi16(1)));
}

// A whole int4 group fits in 16 bits, so it is widened only once.
inline Ints dot_nibbles(Ints sum, Ints x, Ints w) {
  return in_order(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}

inline Ints nibble_total(Ints sum) {
  return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}

#include "../kernels/all.h"

}  // namespace chairlift::avx2
