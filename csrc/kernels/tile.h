// The one inner loop behind every matrix product and both halves of attention.
//
// A Dot says how a line of a panel meets the activations: in how many passes, what each pass takes
// from the line, and which instruction multiplies and adds it.

constexpr int kBoundedRun = 16;  // int8 inputs whose products fit two 16-bit sums

struct WholeLine {
  static constexpr int kPasses = 1;
  static constexpr int kRegisters = kAccumulators;
  static constexpr int kHeight = 6;  // of a tile, if the registers allow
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

// Where sums have 16 bits, products are added up in chains, and each is folded into a wider total.
// The quantisers see to it that a chain's true sum fits, so wrapping around on the way is harmless.
struct ByteDot : WholeLine {
  using Sum = Ints;
  static constexpr int kRegisters = kByteAccumulators;
  static constexpr int kChain = kShortSums ? kBoundedRun : kGroup;
  static constexpr int kBias = kByteBias;
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return dot_bytes(sum, x, w); }
  static CHAIRLIFT_INLINE Ints fold(Ints total, Sum sum) {
    return dot_shorts(total, sum, splat(0x00010001));
  }
};

// Narrow values are small enough for a chain to take a whole rotation.
struct NarrowDot : ByteDot {
  static constexpr int kChain = kShortSums ? kRotation : kGroup;
};

// Winograd's pairing (1968). For inputs a and b, (xa + wb)(xb + wa) holds both of their products,
// besides a term of the row alone and one of the column alone, which the sum starts without. So one
// multiplication and two additions do the work of two multiplications, and give the same integer.
// On AMD's cores the additions go to pipes that are otherwise idle. Of every three lines, two are
// paired and the third is plain, which fills all the pipes.
struct PairedDot : NarrowDot {
  static constexpr int kRegisters = 20;
  static constexpr int kHeight = 10;  // two panels wide: 5% faster on Zen 5 than five rows by four
};

// Whether this line of a group is the `a` of a pair. The next one is its `b`.
constexpr bool leads_pair(int line, int lines) { return line % 3 == 0 && line + 2 < lines; }

// Any bytes at all, as coded weights are once they are expanded.
#ifdef CHAIRLIFT_DOT_SIGNED
struct CodeDot : WholeLine {
  using Sum = Ints;
  static constexpr int kRegisters = 8;
  static constexpr int kBias = 0;
  static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return dot_signed(sum, x, w); }
};

// Levels within 32 of zero, which most types have, can be added up in chains instead.
struct SmallCodeDot : ByteDot {
  static constexpr int kBias = 32;
};
#else
using CodeDot = ByteDot;
#endif

// Bytes in the cache, met by int16 queries and weights.
struct WidenedDot : ShortDot {
  static constexpr int kPasses = 2;
  static CHAIRLIFT_INLINE Ints take(Ints line, int pass) {
    return Ints(Shorts(pass ? Halves(line) : Halves(line) << 8) >> 8);
  }
};

// Equally spaced runs of bytes: the rows of the activations, or neighbouring panels.
struct Runs {
  const char* first;
  size_t stride;

  CHAIRLIFT_INLINE const char* operator[](int index) const { return first + index * stride; }
  CHAIRLIFT_INLINE Runs operator+(size_t bytes) const { return {first + bytes, stride}; }
  CHAIRLIFT_INLINE Runs from(int index) const { return {(*this)[index], stride}; }

  // The register at `column` of the panels' first lines, counting across them all.
  CHAIRLIFT_INLINE const char* at(int column) const {
    return (*this)[column / kParts] + column % kParts * sizeof(Ints);
  }
  CHAIRLIFT_INLINE Ints column(int column) const { return load<Ints>(at(column)); }
};

// Memory to ask for while multiplying: each `fetch` moves on `rounds` times by `pace` bytes. The
// address is an integer, since it may pass the end. It goes to the L2 cache, which can wait for
// more lines at once: 8 rows ran a quarter faster so.
struct Lookahead {
  uintptr_t address;
  size_t pace, stride;
  int rounds = 1;

  template <int kPanels>
  CHAIRLIFT_INLINE void fetch() {
    int left = rounds;
    do {
      CHAIRLIFT_UNROLL
      for (int p = 0; p < kPanels; ++p)
        __builtin_prefetch(reinterpret_cast<const void*>(address + p * stride), 0, 2);
      address += pace;
    } while (--left);
  }
};

// Quantised products fetch once in so many steps, or fetching would take a fifth of the
// instructions.
constexpr int kStepsPerFetch = 4;

template <class Dot, int kRows, int kPanels>
struct Tile {
  static constexpr int kColumns = kPanels * kParts;
  typename Dot::Sum sums[kRows][kColumns] = {};

  CHAIRLIFT_INLINE void step(Runs rows, Runs panels) {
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

  // `steps` is a multiple of kUnrolled.
  template <int kUnrolled = 1>
  CHAIRLIFT_INLINE void accumulate(Runs rows, Runs panels, int steps, Lookahead* ahead = nullptr) {
    CHAIRLIFT_ROLLED
    for (int first = 0; first < steps; first += kUnrolled) {
      if (ahead) ahead->fetch<kPanels>();
      CHAIRLIFT_UNROLL
      for (int s = 0; s < kUnrolled; ++s) {
        step(rows, panels);
        rows = rows + 4 * Dot::kPasses;
        panels = panels + kLine;
      }
    }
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
constexpr int kTallest =
    Dot::kRegisters / kParts < Dot::kHeight ? Dot::kRegisters / kParts : Dot::kHeight;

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
