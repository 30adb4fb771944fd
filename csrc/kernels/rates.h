// Loops that do nothing but read or multiply, to measure what the real kernels could reach.

void read_through(const char* data, size_t bytes) {
  constexpr int kStreams = 4;
  const size_t part = bytes / kStreams;
  uint64_t sum = 0;
  for (size_t at = 0; at + 17 * kLine <= part; at += kLine) {
    CHAIRLIFT_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(data + stream * part + at + 16 * kLine);
      sum += load<uint64_t>(data + stream * part + at);
    }
  }
  asm volatile("" : : "r"(sum));
}

// Returns the multiply-adds done. The operands are loaded afresh, so that no product is hoisted.
template <class Dot>
double spin(int rounds, int depth) {
  constexpr int kRows = Dot::kRegisters / 2;
  volatile Ints source = {};
  typename Dot::Sum sums[kRows][2] = {};
  for (int round = 0; round < rounds; ++round) {
    const Ints weights[2] = {source, source};
    CHAIRLIFT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints x = source;
      for (int c = 0; c < 2; ++c) sums[r][c] = Dot::add(sums[r][c], x, weights[c]);
    }
  }
  CHAIRLIFT_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) source = Ints(sums[i / 2][i % 2]);
  return 2.0 * rounds * kRows * kLanes * depth;
}

// The peak counts products that reach a 32-bit sum, as a dot-product instruction's do.
struct WideByteDot : ByteDot {
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) {
    return kShortSums ? fold(sum, dot_bytes(Ints{}, x, w)) : dot_bytes(sum, x, w);
  }
};

double multiply_only(Format format, int rounds) {
  if (format == Format::kFloat32) return spin<FloatDot>(rounds, 1);
  if (format == Format::kBf16) return spin<Bf16Dot>(rounds, 2 / Bf16Dot::kPasses);
  return spin<WideByteDot>(rounds, 4);
}
