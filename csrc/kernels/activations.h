// One row of activations on its way into a matrix product: normalised, activated and rotated.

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

// `count` is a multiple of kRotation, and `gains` may be null.
inline void balance_and_rotate(const float* row, const float* gains, int count, float* out) {
  for (int first = 0; first < count; first += kRotation) {
    float x[kRotation];
    CHAIRLIFT_UNROLL
    for (int i = 0; i < kRotation; i += kLanes) {
      const Floats given = load<Floats>(row + first + i);
      store(x + i, gains ? given * load<Floats>(gains + first + i) : given);
    }
    rotate(x, out + first);
  }
}
