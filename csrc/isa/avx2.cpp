// AVX2 with FMA: sixteen registers of eight lanes. This file is built twice, the second time with
// CHAIRLIFT_AVX_VNNI, for the processors that have dot products without AVX-512.
#ifdef CHAIRLIFT_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#include "../kernels.h"

#ifdef CHAIRLIFT_AVX_VNNI
namespace chairlift::avx_vnni {
#else
namespace chairlift::avx2 {
#endif

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kAccumulators = 12;
constexpr int kByteAccumulators = 12;
constexpr int kByteBias = 128;

inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats fused_exactly(Floats a, Floats b, Floats c) { return fused(a, b, c); }

inline Ints look_up(Ints table, Ints indices) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

#ifdef CHAIRLIFT_AVX_VNNI
constexpr bool kShortSums = false;

inline Ints dot_shorts(Ints sum, Ints x, Ints w) {
  return Ints(_mm256_dpwssd_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}

inline Ints dot_bytes(Ints sum, Ints x, Ints w) {
  return Ints(_mm256_dpbusd_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
#else
// Widening every product would double the multiplications, which only half of the ports can do.
constexpr bool kShortSums = true;

// Hides a sum from the optimiser, which would regroup the additions and run out of registers.
inline Ints in_order(__m256i sum) {
  Ints lanes = Ints(sum);
  asm("" : "+x"(lanes));
  return lanes;
}

inline Ints dot_shorts(Ints sum, Ints x, Ints w) {
  return in_order(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(x), __m256i(w))));
}

inline Ints dot_bytes(Ints sum, Ints x, Ints w) {
  return in_order(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}

// With the weights' signs moved to the activations, two products cannot saturate.
#define CHAIRLIFT_DOT_SIGNED
inline Ints dot_signed(Ints sum, Ints x, Ints w) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(x), __m256i(w)));
  return dot_shorts(sum, Ints(pairs), Ints(_mm256_set1_epi16(1)));
}
#endif

#include "../kernels/all.h"

}  // namespace
