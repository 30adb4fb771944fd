// The one inner loop behind every matrix product and both halves of attention.
//
// A Dot says how a line of a panel meets the activations: in how many passes, what each pass takes
// from the line, and which instruction multiplies and adds it.

struct WholeLine {
  static constexpr int kPasses = 1;
  static constexpr int kRegisters = kAccumulators;
  static CHAIRLIFT_INLINE Ints take(Ints line, int) { return line; }
};

struct FloatDot : WholeLine {
  using Sum = Floats;
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) {
    return fused(Floats(x), Floats(w), sum);
  }
};

#ifdef CHAIRLIFT_DOT_BF16
struct Bf16Dot : WholeLine {
  using Sum = Floats;
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return dot_bf16(sum, x, w); }
};
#else
struct Bf16Dot : FloatDot {
  static constexpr int kPasses = 2;
  static CHAIRLIFT_INLINE Ints take(Ints line, int pass) {
    return Ints(pass ? high_bf16(line) : low_bf16(line));
  }
};
#endif

struct ShortDot : WholeLine {
  using Sum = Ints;
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return dot_shorts(sum, x, w); }
};

struct ByteDot : WholeLine {
  using Sum = Ints;
  static constexpr int kRegisters = kByteAccumulators;
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return dot_bytes(sum, x, w); }
};

struct NibbleDot {
  using Sum = Ints;
  static constexpr int kPasses = 2;
  static constexpr int kRegisters = kByteAccumulators;
  static CHAIRLIFT_INLINE Ints take(Ints line, int pass) { return (line >> 4 * pass) & 0x0f0f0f0f; }
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return dot_nibbles(sum, x, w); }
};

// Equally spaced runs of bytes: the rows of the activations, or neighbouring panels.
struct Runs {
  const char* first;
  size_t stride;

  CHAIRLIFT_INLINE const char* operator[](int index) const { return first + index * stride; }
  CHAIRLIFT_INLINE Runs operator+(size_t bytes) const { return {first + bytes, stride}; }
  CHAIRLIFT_INLINE Runs from(int index) const { return {(*this)[index], stride}; }

  // The register at `column` of the panels' first lines, counting across them all.
  CHAIRLIFT_INLINE Ints column(int column) const {
    return load<Ints>((*this)[column / kParts] + column % kParts * sizeof(Ints));
  }
};

// Memory to ask for while multiplying, `pace` bytes a step. An integer, since it may pass the end.
struct Lookahead {
  uintptr_t address;
  size_t pace;
};

template <class Dot, int kRows, int kPanels>
struct Tile {
  static constexpr int kColumns = kPanels * kParts;
  typename Dot::Sum sums[kRows][kColumns] = {};

  CHAIRLIFT_INLINE void step(Runs rows, Runs panels, Lookahead& ahead) {
    CHAIRLIFT_UNROLL
    for (int p = 0; p < kPanels; ++p)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + p * panels.stride));
    ahead.address += ahead.pace;
    CHAIRLIFT_UNROLL
    for (int pass = 0; pass < Dot::kPasses; ++pass) {
      Ints weights[kColumns];
      CHAIRLIFT_UNROLL
      for (int c = 0; c < kColumns; ++c) weights[c] = Dot::take(panels.column(c), pass);
      CHAIRLIFT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints x = splat(load<int32_t>(rows[r] + 4 * pass));
        CHAIRLIFT_UNROLL
        for (int c = 0; c < kColumns; ++c) sums[r][c] = Dot::add(sums[r][c], x, weights[c]);
      }
    }
  }

  CHAIRLIFT_INLINE void accumulate(Runs rows, Runs panels, int steps, Lookahead& ahead) {
    CHAIRLIFT_ROLLED
    for (int s = 0; s < steps; ++s)
      step(rows + s * size_t{4} * Dot::kPasses, panels + s * size_t{kLine}, ahead);
  }

  template <class Visit>
  CHAIRLIFT_INLINE void each(Visit visit) {
    CHAIRLIFT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      CHAIRLIFT_UNROLL
      for (int c = 0; c < kColumns; ++c) visit(r, c, sums[r][c]);
    }
  }
};

template <class Dot>
constexpr int kTallest = Dot::kRegisters / kParts < 6 ? Dot::kRegisters / kParts : 6;

// A short tile spends its spare registers on more panels, which are also more streams from memory.
template <class Dot>
constexpr int widest(int rows, int panels) {
  while (panels > 1 && rows * panels * kParts > Dot::kRegisters) panels /= 2;
  return panels;
}

template <int kHeight, class Run>
CHAIRLIFT_INLINE void with_height(int height, Run run) {
  if (height == kHeight) return run(std::integral_constant<int, kHeight>{});
  if constexpr (kHeight > 1) with_height<kHeight - 1>(height, run);
}

// Cuts `rows` into tiles of nearly equal height, and calls run(height, first row, tile, tiles).
template <class Dot, class Run>
CHAIRLIFT_INLINE void for_each_tile(int rows, Run run) {
  const int tiles = ceil_div(rows, kTallest<Dot>);
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int height = ceil_div(rows - first, tiles - tile);
    with_height<kTallest<Dot>>(height, [&](auto constant) { run(constant, first, tile, tiles); });
    first += height;
  }
}
