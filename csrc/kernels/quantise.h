// A row of activations as bytes, in the form that each integer format multiplies.

// The sum over each kCount neighbouring words, in all of them.
template <int kCount, class Lanes>
CHAIRLIFT_INLINE Lanes sum_of_neighbours(Lanes x) {
  if constexpr (kCount == 1)
    return x;
  else
    return sum_of_neighbours<kCount / 2>(x + Lanes(exchange<kCount / 2>(Floats(x))));
}

// Word i of a rotation holds inputs i, i + 16, i + 32 and i + 48. That takes no shuffles, and the
// weights are packed in the same order. Returns each word's sum, in the form of a chain's.
CHAIRLIFT_INLINE Ints round_words(const float* rotated, int word, float gain, int8_t* bytes) {
  const float* inputs = rotated + word / kPanel * kRotation + word % kPanel;
  Ints q[4];
  CHAIRLIFT_UNROLL
  for (int b = 0; b < 4; ++b) q[b] = to_bytes(load<Floats>(inputs + b * kPanel) * gain);
  store(bytes + 4 * word, join_bytes(q[0], q[1], q[2], q[3]));
  return kShortSums ? join_shorts(q[0] + q[1], q[2] + q[3]) : q[0] + q[1] + q[2] + q[3];
}

// Each chain starts from minus what the weights' bias is going to add.
template <class Dot, class Group>
CHAIRLIFT_INLINE void round_group(const float* rotated, int count, float gain, int bias,
                                  Group& out) {
  using Lanes = std::conditional_t<kShortSums, Halves, Words>;
  constexpr int kWords = Dot::kChain / 4, kWithin = kWords < kLanes ? kWords : kLanes;
  CHAIRLIFT_UNROLL
  for (int word = 0; word < kGroup / 4; word += kWords < kLanes ? kLanes : kWords) {
    Lanes total = {};
    CHAIRLIFT_UNROLL
    for (int i = word; i < word + kWords; i += kLanes)
      if (4 * i < count) total += Lanes(round_words(rotated, i, gain, out.bytes));
    const Ints starts = Ints(-sum_of_neighbours<kWithin>(total) * uint16_t(bias));
    CHAIRLIFT_UNROLL
    for (int lane = 0; lane < kLanes; lane += kWords)
      out.starts[(word + lane) / kWords] = starts[lane];
  }
}

// In a chain, the first two bytes of each word go into one 16-bit sum and the last two into
// another. Such a sum is at most the product of two lengths, of its activations and of its weights.
// The limits on those keep it below 32,768 after rounding, and seldom bind.
constexpr float kActivationLength = 162.f, kWeightLength = 199.f;  // of eight int8 values
constexpr float kNarrowLength = 2.8f;  // of 32 narrow activations, over their range

struct ByteQuantiser {
  using Group = ByteActivations;
  const float range = 127;

  // The square of what is to become `range`. AVX2 adds two products and saturates, so each pair of
  // activations has to add up to a byte too.
  CHAIRLIFT_INLINE Floats squared_extent(const float* half) const {
    constexpr float kShare = 127.f / kActivationLength;
    Floats widest = {};
    CHAIRLIFT_UNROLL
    for (int i = 0; i < kPanel; i += kLanes) {
      const Floats a = load<Floats>(half + i), b = load<Floats>(half + kPanel + i);
      const Floats length = sum_of_neighbours<4>(a * a + b * b) * (kShare * kShare);
      widest = larger(larger(larger(a * a, b * b), larger((a + b) * (a + b), length)), widest);
    }
    return widest;
  }

  CHAIRLIFT_INLINE void round(const float* rotated, int count, float gain, Group& out) const {
    round_group<ByteDot>(rotated, count, gain, ByteDot::kBias, out);
  }
};

// Each lane gets the one before it, and the first gets the last of `earlier`.
template <int... kLane>
CHAIRLIFT_INLINE Ints lanes_before(Ints earlier, Ints x, std::integer_sequence<int, kLane...>) {
  return Ints{(kLane ? x : earlier)[(kLane + kLanes - 1) % kLanes]...};
}

template <class Dot>
struct NarrowQuantiser {
  using Group = NarrowActivations;
  const int bias;
  const float range = 128 - bias;

  CHAIRLIFT_INLINE Floats squared_extent(const float* half) const {
    Floats widest = {};
    const float length = sum_of(kPanel, [&](int i) {
      const Floats a = load<Floats>(half + i), b = load<Floats>(half + kPanel + i);
      widest = larger(larger(a * a, b * b), widest);
      return a * a + b * b;
    });
    return larger(splat(length * (1 / (kNarrowLength * kNarrowLength))), widest);
  }

  CHAIRLIFT_INLINE void round(const float* rotated, int count, float gain, Group& out) const {
    if constexpr (std::is_same_v<Dot, PairedDot>)
      round_pairs(rotated, count, gain, out);
    else
      round_group<Dot>(rotated, count, gain, bias, out);
  }

  // Stored weights have `bias` added. A pair's activations take that out again, and its `a` adds
  // the 128 that makes one side unsigned. The row's term is then (xa + 128) xb.
  CHAIRLIFT_INLINE void round_pairs(const float* rotated, int count, float gain, Group& out) const {
    const int words = count / 4;
    Ints lanes, earlier = {}, term = {};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    const Ints biases = splat(bias * 0x01010101), halfway = splat(0) - 0x7f7f7f80;
    CHAIRLIFT_UNROLL
    for (int word = 0; word < kGroup / 4; word += kLanes) {
      if (word >= words) break;
      round_words(rotated, word, gain, out.bytes);
      const Ints x = load<Ints>(out.bytes + 4 * word), line = lanes + word;
      const Ints before = lanes_before(earlier, x, std::make_integer_sequence<int, kLanes>{});
      const Ints is_a = (line % 3 == 0) & (line + 2 < words);
      const Ints is_b = (line % 3 == 1) & (line + 1 < words);
      term = dot_bytes(term, x, is_b ? before ^ halfway : biases & ~is_a);
      store(out.bytes + 4 * word, Bytes(x ^ (halfway & is_a)) - Bytes(biases & (is_a | is_b)));
      earlier = x;
    }
    out.starts[0] = -sum_of_neighbours<kLanes>(term)[0];
  }
};

// Several groups go through each stage together, which hides the wait for their scales.
template <class Quantiser>
void quantise(Quantiser quantiser, const float* row, const float* gains, int padded, Prepared out) {
  constexpr int kTogether = 8 * kGroup;
  for (int origin = 0; origin < padded; origin += kTogether) {
    const int count = smaller(kTogether, padded - origin), groups = ceil_div(count, kGroup);
    alignas(kLine) float rotated[kTogether];
    float sizes[kTogether / kGroup];
    balance_and_rotate(row + origin, gains ? gains + origin : nullptr, count, rotated);
    for (int g = 0; g < groups; ++g) {
      Floats widest = {};
      for (int i = g * kGroup; i < smaller(count, (g + 1) * kGroup); i += kRotation / 2)
        widest = larger(quantiser.squared_extent(rotated + i), widest);
      sizes[g] = __builtin_sqrtf(fold(widest, [](Floats a, Floats b) { return larger(a, b); }));
    }
    for (int g = 0; g < groups; ++g, out.first += out.run_stride) {
      auto& group = *reinterpret_cast<typename Quantiser::Group*>(out.first);
      group.scale = sizes[g] / quantiser.range;
      const float gain = sizes[g] > 1e-18f ? quantiser.range / sizes[g] : 0.f;
      if (const int left = count - g * kGroup; left < kGroup)
        quantiser.round(rotated + g * kGroup, left, gain, group);
      else  // with a constant count, its masks and bounds fold away
        quantiser.round(rotated + g * kGroup, kGroup, gain, group);
    }
  }
}

// Coded weights are not rotated, so these groups are short instead.
//
// A sum starts from the bits of kRounder, so that it ends as the float kRounder + sum. One FMA with
// `scale` and `shift` then gives the scaled sum, with no conversion.
struct CodedActivations {
  int8_t bytes[kCodedGroup];
  float scale, shift;
  int32_t starts[3];  // for each half, and for the whole: less what the weights' bias adds
  float sums[3];      // likewise, for the weights' offsets
};

inline void quantise_unrotated(const float* row, int padded, Prepared out) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  for (unsigned first = 0; int(first) < padded; first += kCodedGroup, row += kCodedGroup) {
    char* line = out.first + first / kRun * out.run_stride + first % kRun / kCodedGroup * kLine;
    auto& group = *reinterpret_cast<CodedActivations*>(line);
    const float peak = max_of(kCodedGroup, [&](int i) { return magnitude(load<Floats>(row + i)); });
    const float gain = peak > 1e-30f ? 127.f / peak : 0.f;
    Ints halves = {};  // the sum of the first half, and 65,536 times that of the second
    CHAIRLIFT_UNROLL
    for (int i = 0; i < kCodedGroup; i += kLanes) {
      const Ints bytes = to_bytes(load<Floats>(row + i) * gain);
      store(group.bytes + i, __builtin_convertvector(bytes, Narrow));
      halves += shifted(bytes, i / kPanel * 16);
    }
    const int32_t both = sum_of_neighbours<kLanes>(halves)[0], low = int16_t(both);
    const int32_t high = (both - low) >> 16, sums[] = {low, high, low + high};
    group.scale = Floats(Ints(splat(peak / 127.f)) & -4)[0];  // so that `shift` is exact
    group.shift = -kRounder * group.scale;
    for (int i = 0; i < 3; ++i) {
      group.starts[i] = Ints(splat(kRounder))[0] - CodeDot::kBias * sums[i];
      group.sums[i] = sums[i] * group.scale;
    }
#ifdef CHAIRLIFT_DOT_SIGNED  // only the chains have a bias here, and each half is a chain
    const Ints biased =
        dot_bytes(Ints{}, load<Ints>(group.bytes), splat(SmallCodeDot::kBias * 0x01010101));
    const Ints starts = Ints(-sum_of_neighbours<4>(Halves(biased)));
    group.starts[0] = starts[0], group.starts[1] = starts[4];
#endif
  }
}

template <class Narrow>
void prepare(Format format, const float* row, const float* gains, int inputs, Prepared out) {
  const int padded = round_up(inputs, kStrip);
  if (format == Format::kCoded) return quantise_unrotated(row, padded, out);
  if (format == Format::kInt8) return quantise(ByteQuantiser{}, row, gains, padded, out);
  if (is_narrow(format))
    return quantise(NarrowQuantiser<Narrow>{level_bias(format)}, row, gains, padded, out);
#ifdef CHAIRLIFT_DOT_BF16
  if (format == Format::kBf16) {
    for (int i = 0; i < padded; ++i) store(out.first + 2 * i, to_bf16(row[i]));
    return;
  }
#endif
  __builtin_memcpy(out.first, row, padded * sizeof(float));
}
