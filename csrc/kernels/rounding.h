// Rounding rotated weights to the integer formats: one group, for a register's worth of channels.

CHAIRLIFT_INLINE Floats inverse_or_zero(Floats x) {
  return magnitude(x) > 1e-30f ? 1.f / x : Floats{};
}

CHAIRLIFT_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// The input that a byte of a line belongs to, in the order of `round_words`.
constexpr int input_at(int line, int byte) {
  return line / kPanel * kRotation + line % kPanel + byte * kPanel;
}

// A line of scales, and then four inputs a line.
inline void pack_bytes(const Floats* w, int count, char* out) {
  Floats peak = {}, squares = {};
  for (int i = 0; i < count; ++i) peak = larger(peak, magnitude(w[i]));
  for (int chain = 0; chain < count / 4; chain += kBoundedRun / 4) {
    for (int half = 0; half < 4; half += 2) {
      Floats sum = {};
      for (int line = chain; line < chain + kBoundedRun / 4; ++line) {
        const Floats a = w[input_at(line, half)], b = w[input_at(line, half + 1)];
        sum += a * a + b * b;
      }
      squares = larger(squares, sum);
    }
  }
  const Floats scale = larger(peak / 127.f, square_root(squares) / kWeightLength);
  const Floats gain = inverse_or_zero(scale);
  store(out, scale);
  for (int line = 0; line < count / 4; ++line) {
    const auto byte = [&](int b) { return to_ints(w[input_at(line, b)] * gain) ^ kByteBias; };
    store(out + (1 + line) * kLine, join_bytes(byte(0), byte(1), byte(2), byte(3)));
  }
}

// A narrow group's header: 20 bits with minus the column's term in Winograd's pairing, and then a
// scale from 2^-31 to 2, as a float with five bits of exponent and seven of fraction.
struct NarrowHeader {
  static constexpr int32_t kExponent = 0x30000000;

  static CHAIRLIFT_INLINE Ints start(Ints header) { return header >> 12; }
  static CHAIRLIFT_INLINE Floats scale(Ints header) {
    return Floats((shifted(header, 16) & 0x0fff0000) | kExponent);
  }
  static CHAIRLIFT_INLINE Ints of(Ints start, Floats scale) {
    return shifted(start, 12) | (Ints(scale) >> 16 & 0xfff);
  }
  static CHAIRLIFT_INLINE Floats rounded_up(Floats scale) {
    const Floats within = smaller(larger(scale, splat(0x1p-31f)), splat(0x1.fep0f));
    return Floats((Ints(within) + 0xffff) & -0x10000);
  }
};

// Rotated weights are close to normal, so int4's levels lie closer together near zero.
constexpr int8_t kNibbleLevels[16] = {-32, -24, -19, -15, -11, -8, -5, -2,
                                      1,   4,   7,   10,  14,  18, 23, 31};

// Error feedback (GPTQ, in the form of LDLQ): a weight is rounded with some of the errors of those
// before it added, so that they cancel on the inputs that the matrix really gets.
struct Carry {
  const float* coefficients;  // a row of kFeedback for each of the group's inputs, or null
  Floats* errors;             // of the run of kFeedback inputs that the group lies in
  int before;                 // how many of them come before the group
};

template <Format kFormat>
class NarrowGroup {
 public:
  NarrowGroup(const Floats* w, int count) : w_(w), count_(count) {}

  void pack(Carry carry, char* out) {
    Floats scale = best_scale();
    while (true) {
      if (carry.coefficients)
        round_with(carry, scale);
      else
        round(scale);
      const Ints too_long = longest() > kLongest * kLongest;
      if (!fold(to_floats(too_long), [](Floats a, Floats b) { return a + b; })) break;
      scale = too_long ? scale_up(scale) : scale;
    }
    store(out, NarrowHeader::of(to_ints(-column_term()), scale));
    for (int first = 0; first < count_ / 4; first += 8) {
      Ints codes[8];
      for (int line = 0; line < 8; ++line) {
        const auto code = [&](int b) { return code_of(levels_[input_at(first + line, b)]); };
        codes[line] = join_bytes(code(0), code(1), code(2), code(3));
      }
      store_planes(codes, kBits, out + (1 + first / 8 * kBits) * kLine);
    }
  }

 private:
  static constexpr int kBias = level_bias(kFormat), kBits = stored_bits(kFormat);
  static constexpr bool kTable = kFormat == Format::kInt4;
  // Rounding adds less than 3 to the length of 32 activations.
  static constexpr float kLongest = 32767 / (kNarrowLength * (128 - kBias) + 3);

  // NaN has to give a small level too, or no scale would make its group short enough.
  static CHAIRLIFT_INLINE Floats level_of(Floats x) {
    x = x == x ? x : Floats{};
    if constexpr (!kTable)
      return nearest(smaller(larger(x, splat(0.f - kBias)), splat(kBias - 1.f)));
    Floats level = splat(float(kNibbleLevels[0]));
    CHAIRLIFT_UNROLL
    for (int i = 1; i < 16; ++i)
      level = x > (kNibbleLevels[i - 1] + kNibbleLevels[i]) / 2.f ? splat(float(kNibbleLevels[i]))
                                                                  : level;
    return level;
  }

  static CHAIRLIFT_INLINE Ints code_of(Floats level) {
    if constexpr (!kTable) return to_ints(level) + kBias;
    Ints code = {};
    CHAIRLIFT_UNROLL
    for (int i = 0; i < 15; ++i) code -= level > float(kNibbleLevels[i]);
    return code;
  }

  // Past the largest scale the levels still shrink, so that no sum can overflow.
  static CHAIRLIFT_INLINE Floats scale_up(Floats scale) {
    return Floats((Ints(scale * 1.05f) + 0xffff) & -0x10000);
  }

  // The fewer the levels, the more it pays to clip the largest weights.
  Floats best_scale() const {
    constexpr int kTries = kBits == 8 ? 1 : 28 - 4 * kBits;
    Floats low = {}, high = {};
    for (int i = 0; i < count_; ++i) low = smaller(low, w_[i]), high = larger(high, w_[i]);
    const Floats whole =
        larger(low / (-0.4f - kBias), high / (kBias - 0.6f)) * (kTable ? 1.1f : 1.f);
    Floats best = NarrowHeader::rounded_up(whole), least = splat(kInfinity);
    for (int attempt = 0; kTries > 1 && attempt < kTries; ++attempt) {
      const Floats scale = NarrowHeader::rounded_up(whole * (1 - 0.027f * attempt));
      const Floats gain = 1.f / scale;
      Floats error = {};
      for (int i = 0; i < count_; ++i) {
        const Floats miss = level_of(w_[i] * gain) * scale - w_[i];
        error += miss * miss;
      }
      best = error < least ? scale : best;
      least = smaller(error, least);
    }
    return best;
  }

  void round(Floats scale) {
    const Floats gain = 1.f / scale;
    for (int i = 0; i < count_; ++i) levels_[i] = level_of(w_[i] * gain);
  }

  // A few inputs at a time, which share the loads of the earlier errors.
  void round_with(Carry carry, Floats scale) {
    constexpr int kTogether = 8;
    const Floats gain = 1.f / scale;
    for (int first = 0; first < count_; first += kTogether) {
      const float* rows = carry.coefficients + first * kFeedback;
      Floats targets[kTogether];
      const auto add_error = [&](int j, int from) {
        CHAIRLIFT_UNROLL
        for (int i = from; i < kTogether; ++i)
          targets[i] += carry.errors[j] * rows[i * kFeedback + j];
      };
      CHAIRLIFT_UNROLL
      for (int i = 0; i < kTogether; ++i) targets[i] = w_[first + i];
      for (int j = 0; j < carry.before + first; ++j) add_error(j, 0);
      CHAIRLIFT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        levels_[first + i] = level_of(targets[i] * gain);
        carry.errors[carry.before + first + i] = w_[first + i] - levels_[first + i] * scale;
        add_error(carry.before + first + i, i + 1);
      }
    }
  }

  // The greatest squared length of the levels that go into one 16-bit sum.
  Floats longest() const {
    Floats most = {};
    for (int first = 0; first < count_; first += kRotation / 2) {
      Floats sum = {};
      for (int i = first; i < first + kRotation / 2; ++i) sum += levels_[i] * levels_[i];
      most = larger(most, sum);
    }
    return most;
  }

  Floats column_term() const {
    Floats term = {};
    for (int line = 0; leads_pair(line, count_ / 4); line += 3)
      for (int b = 0; b < 4; ++b)
        term += levels_[input_at(line, b)] * (levels_[input_at(line + 1, b)] + 128.f);
    return term;
  }

  const Floats* w_;
  const int count_;
  Floats levels_[kGroup];
};

// The sums of products of each channel of `panel` with each of `other`. Unfused, so that every
// processor finds the same feedback.
void correlate(const char* panel, const char* other, int steps, float* out, size_t stride) {
  struct UnfusedDot : FloatDot {
    static CHAIRLIFT_INLINE Sum add(Sum sum, Ints x, Ints w) { return sum + Floats(x) * Floats(w); }
  };
  constexpr int kRows = 8 / kParts;
  for (int top = 0; top < kPanel; top += kRows) {
    Tile<UnfusedDot, kRows, 1> tile;
    for (size_t at = 0; at < size_t(steps) * kLine; at += kLine)
      tile.step({panel + at + top * sizeof(float), sizeof(float)}, {other + at, 0});
    tile.each([&](int r, int c, Floats sum) { store(out + (top + r) * stride + c * kLanes, sum); });
  }
}
