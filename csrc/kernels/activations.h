// One row of activations on its way into a matrix product: normalised, rotated and quantised.

// `row` holds zeros from `width` up to a whole panel, and so does the gain.
void normalise(const float* row, int width, Norm norm, float* out) {
  const int padded = round_up(width, kPanel);
  const float scale = 1.f / __builtin_sqrtf(sum_of_squares(row, padded) / width + norm.epsilon);
  for (int i = 0; i < padded; i += kLanes)
    store(out + i, load<Floats>(row + i) * scale * load<Floats>(norm.gain + i));
}

CHAIRLIFT_INLINE Floats activated(Activation kind, Floats x) {
  if (kind == Activation::kSilu) return x * sigmoid(x);
  return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x));  // GELU's tanh form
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
  Ints signs;
  CHAIRLIFT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? INT32_MIN : 0;
  x = exchange<kDistance>(x) + Floats(Ints(x) ^ signs);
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

// A quantised row is its bytes, then a scale for each group, then an offset for each int4 group.
CHAIRLIFT_INLINE size_t scale_at(int padded, int input) { return padded + input / kGroup * 4; }
CHAIRLIFT_INLINE size_t offset_at(int padded, int input) {
  return padded + (padded + input) / kNibbleGroup * 4;
}

// Word i of a rotation holds inputs i, i + 16, i + 32 and i + 48. That takes no shuffles, and the
// weights are packed in the same order.
inline void quantise(const float* row, int padded, bool nibbles, char* out) {
  const int32_t bias = nibbles ? 0 : kByteBias * 0x01010101u;
  for (int first = 0; first < padded; first += kGroup) {
    const int count = smaller(kGroup, padded - first);
    float rotated[kGroup];
    for (int i = 0; i < count; i += kRotation) rotate(row + first + i, rotated + i);
    const float peak = max_of(count, [&](int i) { return magnitude(load<Floats>(rotated + i)); });
    const float gain = peak > 1e-30f ? 127.f / peak : 0.f;
    store(out + scale_at(padded, first), peak / 127.f);
    for (int i = 0; i < count; i += kRotation) {
      int32_t totals[kPanel];
      for (int word = 0; word < kPanel; word += kLanes) {
        Ints q[4];
        CHAIRLIFT_UNROLL
        for (int b = 0; b < 4; ++b)
          q[b] = to_ints(load<Floats>(rotated + i + b * kPanel + word) * gain);
        store(out + first + i + 4 * word, join_bytes(q[0], q[1], q[2], q[3]) ^ bias);
        store(totals + word, Words(q[0]) + Words(q[1]) + Words(q[2]) + Words(q[3]));
      }
      for (int half = 0; nibbles && half < 2; ++half) {
        uint32_t total = 0;
        for (int word = 0; word < kPanel / 2; ++word) total += totals[half * kPanel / 2 + word];
        // An int4 weight is stored as itself plus 8.
        store(out + offset_at(padded, first + i + half * kNibbleGroup), 8 * total);
      }
    }
  }
}

void prepare(Format format, const float* row, int inputs, char* out) {
  const int padded = round_up(inputs, kStrip);
  if (format == Format::kInt8 || format == Format::kInt4)
    return quantise(row, padded, format == Format::kInt4, out);
#ifdef CHAIRLIFT_DOT_BF16
  if (format == Format::kBf16) {
    for (int i = 0; i < padded; ++i) store(out + 2 * i, to_bf16(row[i]));
    return;
  }
#endif
  __builtin_memcpy(out, row, padded * sizeof(float));
}
