// One row of activations on its way into a matrix product: normalised, rotated and quantised.

// `row` holds zeros from `width` up to a whole panel, and so do the gain and the bias.
void normalise(const float* row, int width, Norm norm, float* out) {
  const int padded = round_up(width, kPanel);
  if (norm.bias) {
    const float mean = sum_of(padded, [&](int i) { return load<Floats>(row + i); }) / width;
    for (int i = 0; i < padded; i += kLanes) store(out + i, load<Floats>(row + i) - mean);
    for (int i = width; i < padded; ++i) out[i] = 0;
    row = out;
  }
  const float scale = 1.f / __builtin_sqrtf(sum_of_squares(row, padded) / width + norm.epsilon);
  for (int i = 0; i < padded; i += kLanes)
    store(out + i, load<Floats>(row + i) * scale * load<Floats>(norm.gain + i));
  for (int i = 0; norm.bias && i < padded; i += kLanes)
    store(out + i, load<Floats>(out + i) + load<Floats>(norm.bias + i));
}

// The logit of the normal distribution's integral, fitted so that GELU is within 4e-6.
CHAIRLIFT_INLINE Floats normal_logit(Floats x) {
  const Floats s = x * x;
  return x *
         ((((2.2382406e-06f * s - 6.1163274e-05f) * s - 0.00024971727f) * s + 0.072937574f) * s +
          1.5956563f);
}

CHAIRLIFT_INLINE Floats activated(Activation kind, Floats x) {
  if (kind == Activation::kNone) return x;
  if (kind == Activation::kSilu) return x * sigmoid(x);
  if (kind == Activation::kSigmoid) return sigmoid(x);
  if (kind == Activation::kTanh) return 2.f * sigmoid(2.f * x) - 1.f;
  if (kind == Activation::kErfGelu) return x * sigmoid(normal_logit(x));
  return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x));  // GELU's tanh form
}

CHAIRLIFT_INLINE Floats gated(Activation kind, Floats gate, Floats value) {
  if (kind != Activation::kClamped) return activated(kind, gate) * value;
  gate = smaller(splat(7.f), gate);
  return gate * sigmoid(1.702f * gate) * (larger(splat(-7.f), smaller(splat(7.f), value)) + 1.f);
}

// Makes the kind a constant, so that a loop's registers go through it side by side.
template <class Work>
CHAIRLIFT_INLINE void with_activation(Activation kind, Work work) {
  using Kind = Activation;
  if (kind == Kind::kNone) return work(std::integral_constant<Kind, Kind::kNone>{});
  if (kind == Kind::kSilu) return work(std::integral_constant<Kind, Kind::kSilu>{});
  if (kind == Kind::kErfGelu) return work(std::integral_constant<Kind, Kind::kErfGelu>{});
  work(kind);
}

void combine(const RowTask& given) {
  const RowTask task = given;
  with_activation(task.activation, [&](auto kind) {
    for (int i = 0; i < task.width; i += kLanes) {
      Floats x = activated(kind, load<Floats>(task.x + i));
      if (task.factor) x *= load<Floats>(task.factor + i);
      store(task.out + i,
            task.base ? load<Floats>(task.base + i) + x * task.scale : x * task.scale);
    }
  });
}

void activate(Activation kind, float* row, int width) {
  for (int i = 0; i < width; i += kLanes) store(row + i, activated(kind, load<Floats>(row + i)));
}

// The stages of a Hadamard transform that pair whole registers.
template <int kCount>
CHAIRLIFT_INLINE void butterflies(Floats* x) {
  CHAIRLIFT_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    CHAIRLIFT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const Floats a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

template <int kDistance = 1>
CHAIRLIFT_INLINE Floats lane_butterflies(Floats x) {
  Floats signs;
  CHAIRLIFT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1 : 1;
  x = fused(x, signs, exchange<kDistance>(x));  // the product is exact, fused or not
  if constexpr (2 * kDistance < kLanes) return lane_butterflies<2 * kDistance>(x);
  return x;
}

// Spreads an outlier over 64 inputs, so that it no longer sets the scale alone. The weights take
// the same transform divided by 64, which leaves every product as it was.
CHAIRLIFT_INLINE void rotate(const float* in, float* out) {
  constexpr int kCount = kRotation / kLanes;
  Floats x[kCount];
  CHAIRLIFT_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = lane_butterflies(load<Floats>(in + i * kLanes));
  butterflies<kCount>(x);
  CHAIRLIFT_UNROLL
  for (int i = 0; i < kCount; ++i) store(out + i * kLanes, x[i]);
}

// In a run of kBoundedRun int8 inputs, the first two bytes of each word go into one 16-bit sum and
// the last two into another. Such a sum is at most the product of two lengths, of eight activations
// and of eight weights. These limits keep that below 32,768 after rounding, and seldom bind.
constexpr float kActivationLength = 162.f, kWeightLength = 199.f;

// The sum over each kCount neighbouring words, in all of them.
template <int kCount, class Lanes>
CHAIRLIFT_INLINE Lanes sum_of_neighbours(Lanes x) {
  if constexpr (kCount == 1)
    return x;
  else
    return sum_of_neighbours<kCount / 2>(x + Lanes(exchange<kCount / 2>(Floats(x))));
}

// The square of what is to become 127. With int8 weights, AVX2 adds two products and saturates, so
// each pair of activations has to add up to a byte too.
template <bool kNibbles>
CHAIRLIFT_INLINE Floats squared_extent(const float* rotated, Floats widest) {
  CHAIRLIFT_UNROLL
  for (int i = 0; i < kRotation / 2; i += kLanes) {
    const float* pair = rotated + i / kPanel * 2 * kPanel + i % kPanel;
    const Floats a = load<Floats>(pair), b = load<Floats>(pair + kPanel);
    Floats own = larger(a * a, b * b);
    if constexpr (!kNibbles) {
      constexpr float kShare = 127.f / kActivationLength;
      const Floats length = sum_of_neighbours<4>(a * a + b * b) * (kShare * kShare);
      own = larger(own, larger((a + b) * (a + b), length));
    }
    widest = larger(own, widest);
  }
  return widest;
}

// Each chain starts from minus what the weights' bias is going to add. `sums` has each word's.
template <class Dot>
CHAIRLIFT_INLINE void store_offsets(const Ints* sums, char* out) {
  using Lanes = std::conditional_t<kShortSums, Halves, Words>;
  constexpr int kWords = Dot::kChain / 4, kWithin = kWords < kLanes ? kWords : kLanes;
  CHAIRLIFT_UNROLL
  for (int word = 0; word < kGroup / 4; word += kWords < kLanes ? kLanes : kWords) {
    Lanes total = {};
    for (int i = 0; i < kWords; i += kLanes) total += Lanes(sums[(word + i) / kLanes]);
    const Ints offsets = Ints(-sum_of_neighbours<kWithin>(total) * Dot::kBias);
    CHAIRLIFT_UNROLL
    for (int lane = 0; lane < kLanes; lane += kWords)
      store(out + (word + lane) / kWords * 4, offsets[lane]);
  }
}

// Word i of a rotation holds inputs i, i + 16, i + 32 and i + 48. That takes no shuffles, and the
// weights are packed in the same order.
template <class Dot>
CHAIRLIFT_INLINE void round_group(const float* rotated, int count, float gain, char* out) {
  Ints sums[kGroup / 4 / kLanes] = {};
  CHAIRLIFT_UNROLL
  for (int word = 0; word < kGroup / 4; word += kLanes) {
    if (4 * word >= count) break;
    const float* inputs = rotated + word / kPanel * kRotation + word % kPanel;
    Ints q[4];
    CHAIRLIFT_UNROLL
    for (int b = 0; b < 4; ++b) q[b] = to_bytes(load<Floats>(inputs + b * kPanel) * gain);
    store(out + 4 * word, join_bytes(q[0], q[1], q[2], q[3]));
    sums[word / kLanes] =
        kShortSums ? join_shorts(q[0] + q[1], q[2] + q[3]) : q[0] + q[1] + q[2] + q[3];
  }
  store_offsets<std::conditional_t<kShortSums, Dot, ByteDot>>(sums, out + kOffsetsAt);
}

// Several groups go through each stage together, which hides the wait for their scales.
template <class Dot>
inline void quantise(const float* row, int padded, char* out) {
  constexpr int kTogether = 8 * kGroup;
  for (int origin = 0; origin < padded; origin += kTogether) {
    const int count = smaller(kTogether, padded - origin), groups = ceil_div(count, kGroup);
    alignas(kLine) float rotated[kTogether];
    float sizes[kTogether / kGroup];
    for (int i = 0; i < count; i += kRotation) rotate(row + origin + i, rotated + i);
    for (int g = 0; g < groups; ++g) {
      Floats widest = {};
      for (int i = g * kGroup; i < smaller(count, (g + 1) * kGroup); i += kRotation)
        widest = squared_extent<Dot::kPasses == 2>(rotated + i, widest);
      sizes[g] = __builtin_sqrtf(fold(widest, [](Floats a, Floats b) { return larger(a, b); }));
    }
    for (int g = 0; g < groups; ++g, out += kQuantisedGroup) {
      store(out + kScaleAt, sizes[g] / 127.f);
      const float gain = sizes[g] > 1e-18f ? 127.f / sizes[g] : 0.f;
      round_group<Dot>(rotated + g * kGroup, count - g * kGroup, gain, out);
    }
  }
}

// Coded weights are not rotated, so these groups are short instead.
struct CodedActivations {
  int8_t bytes[kCodedGroup];
  float scale;
  int32_t starts[3];  // minus what the weights' bias adds to each half, and to the whole
  float sums[3];      // likewise, for the weights' offsets
};

inline void quantise_unrotated(const float* row, int padded, char* out) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  for (int first = 0; first < padded; first += kCodedGroup, row += kCodedGroup, out += kLine) {
    auto& group = *reinterpret_cast<CodedActivations*>(out);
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
    group.scale = peak / 127.f;
    for (int i = 0; i < 3; ++i) {
      group.starts[i] = -CodeDot::kBias * sums[i];
      group.sums[i] = sums[i] * group.scale;
    }
  }
}

void prepare(Format format, const float* row, int inputs, char* out) {
  const int padded = round_up(inputs, kStrip);
  if (format == Format::kCoded) return quantise_unrotated(row, padded, out);
  if (format == Format::kInt8) return quantise<ByteDot>(row, padded, out);
  if (format == Format::kInt4) return quantise<NibbleDot>(row, padded, out);
#ifdef CHAIRLIFT_DOT_BF16
  if (format == Format::kBf16) {
    for (int i = 0; i < padded; ++i) store(out + 2 * i, to_bf16(row[i]));
    return;
  }
#endif
  __builtin_memcpy(out, row, padded * sizeof(float));
}
