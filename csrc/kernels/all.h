// The kernels, written once. Each file in isa/ includes this inside a namespace of its own, after
// it has defined:
//
//   Floats, Ints      one register of float32 or int32 lanes
//   kAccumulators     registers that a tile may fill with sums; for bytes, kByteAccumulators
//   fused             a * b + c
//   fused_exactly     the same, rounded once on every processor
//   dot_shorts        adds two int16 products to each lane
//   dot_bytes         adds four byte products; int8 weights are stored with kByteBias added
//   kShortSums        whether dot_bytes keeps two 16-bit sums in a lane, which may wrap around
//   dot_signed        adds four products of any signed bytes; only where CHAIRLIFT_DOT_SIGNED is
//   dot_pairs         dot_bytes of xb + wa and xa + wb; only where CHAIRLIFT_DOT_PAIRS is defined
//   look_up           each byte from a table of 16, which fills the register
//   dot_bf16          only where CHAIRLIFT_DOT_BF16 is defined
//
// Nothing here calls the standard library: its inline functions are shared between object files,
// and baseline code could end up with this instruction set's copy.

// clang-format off
#include "vector.h"
#include "tile.h"
#include "activations.h"
#include "quantise.h"
#include "planes.h"
#include "rounding.h"
#include "weights.h"
#include "epilogue.h"
#include "integer.h"
#include "coded.h"
#include "matmul.h"
#include "logits.h"
#include "kv.h"
#include "attention.h"
#include "recurrent.h"
#include "rates.h"
// clang-format on

template <class Narrow>
constexpr Kernels kernels_with() {
  return {pack,         unpack,          decode,
          widen,        normalise,       activate,
          combine,      prepare<Narrow>, multiply_strip<Narrow>,
          store_kv,     attend,          merge,
          convolve,     delta_rule,      balance_and_rotate,
          correlate,    decay,           soft_cap,
          dot,          maximum,         exponentiate,
          mass_from,    count_from,      read_through,
          multiply_only};
}

extern const Kernels kKernels;
const Kernels kKernels = kernels_with<NarrowDot>();
#ifdef CHAIRLIFT_DOT_PAIRS
extern const Kernels kPairedKernels;
const Kernels kPairedKernels = kernels_with<PairedDot>();
#endif
