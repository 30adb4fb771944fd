// AVX-512 with VNNI: thirty-two registers of sixteen lanes. This file is built twice, the second
// time with CHAIRLIFT_DOT_BF16, for the processors that can also multiply bf16.
#ifdef CHAIRLIFT_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#include "../kernels.h"

#ifdef CHAIRLIFT_DOT_BF16
namespace chairlift::avx512_bf16 {
#else
namespace chairlift::avx512 {
#endif

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

constexpr int kAccumulators = 24;
constexpr int kByteAccumulators = 24;
constexpr int kByteBias = 128;
constexpr bool kShortSums = false;

inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats fused_exactly(Floats a, Floats b, Floats c) { return fused(a, b, c); }

inline Ints dot_shorts(Ints sum, Ints x, Ints w) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

inline Ints dot_bytes(Ints sum, Ints x, Ints w) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

// As one statement, or the compiler would make many sums of bytes ahead, and run out of registers.
#define CHAIRLIFT_DOT_PAIRS
inline Ints dot_pairs(Ints sum, Ints xa, Ints wb, Ints xb, Ints wa) {
#ifdef CHAIRLIFT_EMULATE
  return dot_bytes(sum, Ints(_mm512_add_epi8(__m512i(xb), __m512i(wa))),
                   Ints(_mm512_add_epi8(__m512i(xa), __m512i(wb))));
#else
  Ints left, right;
  asm("vpaddb %4, %3, %1\n vpaddb %6, %5, %2\n vpdpbusd %2, %1, %0"
      : "+v"(sum), "=&v"(left), "=&v"(right)
      : "v"(xa), "v"(wb), "v"(xb), "v"(wa));
  return sum;
#endif
}

inline Ints look_up(Ints table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

#ifdef CHAIRLIFT_DOT_BF16
inline Floats dot_bf16(Floats sum, Ints x, Ints w) {
  return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x));
}
#endif

#include "../kernels/all.h"

}  // namespace
