// Weights with a Coding. A run of a strip is expanded to bytes and float scales in the L1 cache,
// and one tile multiplies that, whatever the type was.

struct ExpandedPanel {
  alignas(kLine) char bytes[kRun / 4 * kLine];
  float scales[kRun / kPanel][kPanel], offsets[kRun / kPanel][kPanel];
};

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

template <int kBits>
void expand_codes(const Coding& coding, const char* codes, int inputs, int bias, ptrdiff_t ahead,
                  char* out) {
  const Ints table = Ints(table_of(coding.levels, bias));
  const uint8_t lowest = coding.levels[0] + bias;
  expand_planes<kBits>(codes, inputs, ahead, out, [&](Ints code) {
    return kBits <= 4 ? look_up(table, code) : Ints(Bytes(code) + lowest);
  });
}

// It also asks for the memory that lies `ahead` of what it reads.
inline void expand(const Coding& coding, const char* run, int inputs, int bias, ptrdiff_t ahead,
                   ExpandedPanel& out) {
  const int groups = inputs / coding.group, lines = factor_lines(coding, inputs);
  const char* codes = run + (1 + coding.has_offsets) * lines * kLine;
  for (const char* line = run; line < codes; line += kLine) fetch_at(line, ahead);
  expand_factors(coding, run, groups, out.scales);
  if (coding.has_offsets) expand_factors(coding, run + lines * kLine, groups, out.offsets);
  with_height<8>(coding.bits, [&](auto bits) {
    expand_codes<bits.value>(coding, codes, inputs, bias, ahead, out.bytes);
  });
}

void decode(const Coding& coding, const char* run, int lane, int inputs, float* out) {
  ExpandedPanel panel;
  expand(coding, run, inputs, 0, 0, panel);
  for (int i = 0; i < inputs; ++i) {
    const int8_t level = panel.bytes[i / 4 * kLine + 4 * lane + i % 4];
    const int g = i / coding.group;
    out[i] = level * panel.scales[g][lane] + (coding.has_offsets ? panel.offsets[g][lane] : 0);
  }
}

inline bool levels_within(const Coding& coding, int limit) {
  const auto within = [&](int level) { return -limit <= level && level <= limit; };
  if (coding.bits > 4)
    return within(coding.levels[0]) && within(coding.levels[0] + (1 << coding.bits) - 1);
  bool all = true;
  for (int level : coding.levels) all &= within(level);
  return all;
}

// One run of a strip, as `multiply_by_runs` takes it. A scale serves kSize inputs.
template <class Multiplier, int kSize>
class CodedRun {
 public:
  using Dot = Multiplier;
  static constexpr int kInputs = kRun, kPrepared = prepared_bytes(Format::kCoded, kRun),
                       kHeaders = 0;

  explicit CodedRun(const StripTask& task) : coding_(*task.coding) {}

  size_t bytes(int inputs) const { return coded_bytes(coding_, inputs); }

  void take(Runs weights, int panels, int inputs, ptrdiff_t ahead) {
    for (int p = 0; p < panels; ++p)
      expand(coding_, weights[p], inputs, Dot::kBias, ahead, panels_[p]);
  }

  template <int kRows, int kPanels>
  CHAIRLIFT_INLINE void add_product(Runs rows, int panel, int inputs, Lookahead ahead,
                                    float* out) const {
    constexpr int kColumns = kPanels * kParts;
    const ExpandedPanel& first_panel = panels_[panel];
    const auto across = [](const void* first) {
      return Runs{static_cast<const char*>(first), sizeof(ExpandedPanel)};
    };
    const bool has_offsets = coding_.has_offsets;
    CHAIRLIFT_ROLLED
    for (unsigned g = 0; g < unsigned(inputs) / kSize; ++g) {
      const Runs group = rows + g * kSize / kCodedGroup * kLine;
      const int part = kSize == kCodedGroup ? 2 : g % 2;
      Tile<Dot, kRows, kPanels> tile;
      sum_group(tile, group, part, across(first_panel.bytes + g * kSize / 4 * kLine), ahead);
      Floats scales[kColumns];
      CHAIRLIFT_UNROLL
      for (int c = 0; c < kColumns; ++c)
        scales[c] = Floats(across(first_panel.scales[g]).column(c));
      const auto add_terms = [&](auto with_offsets) {
        CHAIRLIFT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const CodedActivations& x = activations(group, r);
          const Floats scale = splat(x.scale), shift = splat(x.shift), x_sum = splat(x.sums[part]);
          CHAIRLIFT_UNROLL
          for (int c = 0; c < kColumns; ++c) {
            float* total = out + r * kStrip + c * kLanes;
            const Floats scaled = fused_exactly(Floats(tile.sums[r][c]), scale, shift);
            Floats sum = fused_exactly(scaled, scales[c], load<Floats>(total));
            if (with_offsets)
              sum = fused_exactly(Floats(across(first_panel.offsets[g]).column(c)), x_sum, sum);
            store(total, sum);
          }
        }
      };
      has_offsets ? add_terms(std::true_type{}) : add_terms(std::false_type{});
      asm("" ::: "memory");  // or the compiler copies `out` to the stack, and back
    }
  }

 private:
  static CHAIRLIFT_INLINE const CodedActivations& activations(Runs group, int row) {
    return *reinterpret_cast<const CodedActivations*>(group[row]);
  }

  template <class Sums>
  static CHAIRLIFT_INLINE void sum_group(Sums& totals, Runs group, int part, Runs lines,
                                         Lookahead& ahead) {
    const int half = part % 2;
    if constexpr (kShortSums && Dot::kBias) {
      CHAIRLIFT_UNROLL
      for (int i = 0; i < kSize / Dot::kChain; ++i) {
        Sums chain;
        chain.each(
            [&](int r, int, Ints& sum) { sum = splat(activations(group, r).starts[half + i]); });
        chain.template accumulate<kStepsPerFetch>(group + (half + i) * Dot::kChain,
                                                  lines + i * 4 * kLine, 4, &ahead);
        chain.each([&](int r, int c, Ints sum) {
          totals.sums[r][c] = Dot::fold(i ? totals.sums[r][c] : Ints(splat(kRounder)), sum);
        });
      }
    } else {
      totals.each([&](int r, int, Ints& sum) {
        sum = splat(activations(group, r).starts[kShortSums ? 2 : part]);
      });
      totals.template accumulate<kStepsPerFetch>(group + half * kSize, lines, kSize / 4, &ahead);
    }
  }

  const Coding coding_;
  ExpandedPanel panels_[kStripPanels];
};
