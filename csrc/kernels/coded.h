// Weights with a Coding. A run of a strip is expanded to bytes and float scales in the L1 cache,
// and one tile multiplies that, whatever the type was.

struct ExpandedPanel {
  alignas(kLine) char bytes[kRun / 4 * kLine];
  float scales[kRun / kPanel][kPanel], offsets[kRun / kPanel][kPanel];
};

CHAIRLIFT_INLINE void fetch_at(const char* line, ptrdiff_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + ahead), 0,
                     2);
}

CHAIRLIFT_INLINE Floats widen_halves(Ints halves) {
  const Ints size = halves & 0x7fff;
  const Floats unsigned_value =
      size < 0x400 ? to_floats(size) * 0x1p-24f : Floats(shifted(size, 13) + (112 << 23));
  return Floats(Ints(unsigned_value) | shifted(halves & 0x8000, 16));
}

CHAIRLIFT_INLINE void expand_factors(const Coding& coding, const char* lines, int groups,
                                     float (*out)[kPanel]) {
  for (int part = 0; part < kParts; ++part, lines += sizeof(Ints)) {
    const Floats common = load<Floats>(lines);
    const auto put = [&](int g, Floats own) { store(&out[g][part * kLanes], own * common); };
    for (int g = 0; g < groups; g += 2) {
      if (coding.whole_factors) {
        const Ints word = load<Ints>(lines + (1 + g / 4) * kLine) >> g % 4 * 8;
        put(g, to_floats(shifted(word, 24) >> 24));
        put(g + 1, to_floats(shifted(word, 16) >> 24));
      } else {
        const Ints word = load<Ints>(lines + (1 + g / 2) * kLine);
        put(g, widen_halves(word));
        put(g + 1, widen_halves(word >> 16));
      }
    }
  }
}

// Four codes in each lane, for one of the eight lines that 32 inputs become.
template <int kBits, int kWidth = 8>
CHAIRLIFT_INLINE Ints codes_of(const char* planes, int line) {
  if constexpr (kBits == 0) {
    return Ints{};
  } else if constexpr (kBits < kWidth) {
    return codes_of<kBits, kWidth / 2>(planes, line);
  } else {
    const Words word = load<Words>(planes + line * kWidth / 8 * kLine) >> line * kWidth % 8;
    const Ints higher = codes_of<kBits - kWidth, kWidth>(planes + kWidth * kLine, line);
    return Ints(word & 0x01010101u * ((1u << kWidth) - 1)) | shifted(higher, kWidth);
  }
}

template <int kBits>
void expand_codes(const Coding& coding, const char* codes, int inputs, ptrdiff_t ahead, char* out) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
  Bytes table;
  for (size_t i = 0; i < sizeof table; i += 16)
    __builtin_memcpy(reinterpret_cast<char*>(&table) + i, coding.levels, 16);
  table += uint8_t(CodeDot::kBias);
  const uint8_t lowest = coding.levels[0] + CodeDot::kBias;
  for (int first = 0; first < inputs; first += 32, codes += kBits * kLine, out += 8 * kLine) {
    CHAIRLIFT_UNROLL
    for (int line = 0; line < kBits; ++line) fetch_at(codes + line * kLine, ahead);
    for (int at = 0; at < kLine; at += sizeof(Ints)) {
      Ints lines[8];
      CHAIRLIFT_UNROLL
      for (int line = 0; line < 8; ++line) {
        const Ints code = codes_of<kBits>(codes + at, line);
        lines[line] = kBits <= 4 ? look_up(Ints(table), code) : Ints(Bytes(code) + lowest);
      }
      CHAIRLIFT_UNROLL
      for (int line = 0; line < 8; ++line) store(out + line * kLine + at, lines[line]);
    }
  }
}

// It also asks for the memory that lies `ahead` of what it reads.
inline void expand(const Coding& coding, const char* run, int inputs, ptrdiff_t ahead,
                   ExpandedPanel& out) {
  const int groups = inputs / coding.group, lines = factor_lines(coding, inputs);
  const char* codes = run + (1 + coding.has_offsets) * lines * kLine;
  for (const char* line = run; line < codes; line += kLine) fetch_at(line, ahead);
  expand_factors(coding, run, groups, out.scales);
  if (coding.has_offsets) expand_factors(coding, run + lines * kLine, groups, out.offsets);
  with_height<8>(coding.bits, [&](auto bits) {
    expand_codes<bits.value>(coding, codes, inputs, ahead, out.bytes);
  });
}

void decode(const Coding& coding, const char* run, int lane, int inputs, float* out) {
  ExpandedPanel panel;
  expand(coding, run, inputs, 0, panel);
  for (int i = 0; i < inputs; ++i) {
    const int8_t level = panel.bytes[i / 4 * kLine + 4 * lane + i % 4] ^ CodeDot::kBias;
    const int g = i / coding.group;
    out[i] = level * panel.scales[g][lane] + (coding.has_offsets ? panel.offsets[g][lane] : 0);
  }
}

// Adds one run to a tile of `out`, whose rows are kStrip apart.
template <int kRows, int kPanels>
__attribute__((noinline)) void coded_product(const Coding& coding, Runs rows,
                                             const ExpandedPanel* panels, int inputs,
                                             Lookahead ahead, float* out) {
  const int size = coding.group;
  const bool has_offsets = coding.has_offsets;
  for (int first = 0, g = 0; first < inputs; first += size, ++g) {
    const Runs own = rows + first / kCodedGroup * kLine;
    const int part = size == kCodedGroup ? 2 : g % 2;
    const auto x = [&](int r) { return reinterpret_cast<const CodedActivations*>(own[r]); };
    const auto at = [&](int r, int c) { return out + r * kStrip + c * kLanes; };
    const auto factor = [&](const float* first_panel, int c) {
      return Floats(Runs{reinterpret_cast<const char*>(first_panel), sizeof *panels}.column(c));
    };
    Tile<CodeDot, kRows, kPanels> tile;
    tile.each([&](int r, int, Ints& sum) { sum = splat(x(r)->starts[part]); });
    tile.accumulate(own + first % kCodedGroup, {panels->bytes + first / 4 * kLine, sizeof *panels},
                    size / 4, &ahead);
    const auto term = [&](int r, int c, Ints sum) {
      return to_floats(sum) * (factor(panels->scales[g], c) * splat(x(r)->scale));
    };
    if (has_offsets)
      tile.each([&](int r, int c, Ints sum) {
        add_to(at(r, c), term(r, c, sum) + factor(panels->offsets[g], c) * splat(x(r)->sums[part]));
      });
    else
      tile.each([&](int r, int c, Ints sum) { add_to(at(r, c), term(r, c, sum)); });
    asm("" ::: "memory");  // or the compiler copies `out` to the stack, and back
  }
}

// The tiles fetch the next strip. A few rows leave them too little time, so the expansion asks
// too. Asking twice for every line ran Q8_0 a fifth faster than asking for half of them.
inline void multiply_coded(const StripTask& task, Runs weights) {
  const Coding& coding = *task.coding;
  const int panels = task.narrow ? 1 : kStripPanels, padded = round_up(task.inputs, kStrip);
  const ptrdiff_t ahead =
      reinterpret_cast<uintptr_t>(task.upcoming) - reinterpret_cast<uintptr_t>(task.weights);
  const bool few = task.rows <= 6;
  float* sums = reinterpret_cast<float*>(task.scratch);
  for (int i = 0; i < task.rows * kStrip; i += kLanes) store(sums + i, Floats{});
  ExpandedPanel expanded[kStripPanels];
  for (int first = 0; first < padded; first += kRun) {
    const int inputs = smaller(kRun, padded - first);
    const bool last = first + inputs == padded;
    const size_t bytes = coded_bytes(coding, inputs);
    for (int p = 0; p < panels; ++p)
      expand(coding, weights[p], inputs, few ? ahead : 0, expanded[p]);
    for_each_tile<CodeDot>(task.rows, [&](auto height, int top, int tile, int tiles) {
      const Runs rows =
          Runs{task.activations, task.activation_stride}.from(top) + first / kCodedGroup * kLine;
      const auto multiply = [&](auto width) {
        for (int p = 0; p < panels; p += width) {
          const Lookahead next{
              reinterpret_cast<uintptr_t>(weights[p]) + ahead + bytes * tile / tiles,
              size_t(ceil_div(bytes, tiles * inputs / 4)), weights.stride};
          coded_product<height.value, width.value>(coding, rows, expanded + p, inputs, next,
                                                   sums + top * kStrip + p * kPanel);
        }
      };
      for (int r = top; last && r < top + height; ++r) fetch_output(task, r);
      if (task.narrow)
        multiply(std::integral_constant<int, 1>{});
      else
        multiply(std::integral_constant<int, widest<CodeDot>(height.value, kStripPanels)>{});
      for (int r = top; last && r < top + height; ++r) finish_row(task, sums + r * kStrip, r);
    });
    weights = weights + bytes;
  }
}
