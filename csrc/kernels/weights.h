// Packing a checkpoint's rows into panels at load, and reading one row back for the embedding.

// Up to a group of one panel's weights, as [input][channel].
using Slab = float[kGroup][kPanel];

CHAIRLIFT_INLINE float widen_bf16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  return load<float>(&bits);
}

CHAIRLIFT_INLINE float widen_float16(uint16_t half) {
  const uint32_t bits = (half & 0x7fffu) << 13;
  const float size = (half & 0x7c00) == 0x7c00 ? kInfinity : load<float>(&bits) * 0x1p112f;
  return half & 0x8000 ? -size : size;
}

void widen(Source source, const char* values, int count, float scale, float* out) {
  const auto half = [&](int i) { return load<uint16_t>(values + 2 * i); };
  if (source == Source::kFloat32)
    for (int i = 0; i < count; ++i) out[i] = load<float>(values + 4 * i) * scale;
  else if (source == Source::kBf16)
    for (int i = 0; i < count; ++i) out[i] = widen_bf16(half(i)) * scale;
  else
    for (int i = 0; i < count; ++i) out[i] = widen_float16(half(i)) * scale;
}

template <class Stored, class Widen>
CHAIRLIFT_INLINE void transpose(const char* rows, int count, int inputs, int first, Slab& slab,
                                Widen widen) {
  const int width = smaller(kGroup, inputs - first);
  if (count < kPanel || width < kGroup) __builtin_memset(slab, 0, sizeof slab);
  for (int channel = 0; channel < count; ++channel) {
    const char* row = rows + (size_t(channel) * inputs + first) * sizeof(Stored);
    for (int i = 0; i < width; ++i)
      slab[i][channel] = widen(load<Stored>(row + i * sizeof(Stored)));
  }
}

// Rotates one register's worth of channels, and orders the inputs as `quantise` does.
inline void rotate_channels(const Slab& slab, int count, int lane, Floats* out) {
  for (int first = 0; first < count; first += kRotation) {
    Floats x[kRotation];
    for (int i = 0; i < kRotation; ++i) x[i] = load<Floats>(&slab[first + i][lane]);
    butterflies<kRotation>(x);
    for (int i = 0; i < kRotation; ++i)
      out[first + i] = x[i % 4 * kPanel + i / 4] * (1.f / kRotation);
  }
}

CHAIRLIFT_INLINE Floats inverse_or_zero(Floats x) {
  return magnitude(x) > 1e-30f ? 1.f / x : Floats{};
}

CHAIRLIFT_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// A line of scales, and then four inputs a line.
inline void pack_bytes(const Floats* w, int count, char* out) {
  Floats peak = {}, squares = {};
  for (int i = 0; i < count; ++i) peak = larger(peak, magnitude(w[i]));
  for (int run = 0; run < count; run += kBoundedRun) {
    for (int half = 0; half < 4; half += 2) {
      Floats sum = {};
      for (int i = run + half; i < run + kBoundedRun; i += 4)
        sum += w[i] * w[i] + w[i + 1] * w[i + 1];
      squares = larger(squares, sum);
    }
  }
  const Floats scale = larger(peak / 127.f, square_root(squares) / kWeightLength);
  const Floats gain = inverse_or_zero(scale);
  store(out, scale);
  for (int i = 0; i < count; i += 4) {
    const auto byte = [&](int b) { return to_ints(w[i + b] * gain) ^ kByteBias; };
    store(out + (1 + i / 4) * kLine, join_bytes(byte(0), byte(1), byte(2), byte(3)));
  }
}

CHAIRLIFT_INLINE Floats level(Floats x) {
  return nearest(smaller(larger(x, splat(-8.f)), splat(7.f)));
}

// Tries the multipliers near the one that puts the extreme weight at -8.
inline Floats best_multiplier(const Floats* w, Floats extreme, Floats scale) {
  const Floats centre = nearest(magnitude(extreme) * inverse_or_zero(scale) / 8.f);
  Floats best = splat(1.f), least = splat(kInfinity);
  for (float change = -2; change <= 2; ++change) {
    const Floats size = smaller(larger(centre + change, splat(1.f)), splat(15.f));
    const Floats multiplier = extreme > 0.f ? -size : size;
    const Floats step = multiplier * scale, gain = inverse_or_zero(step);
    Floats error = {};
    for (int i = 0; i < kNibbleGroup; ++i) {
      const Floats miss = level(w[i] * gain) * step - w[i];
      error += miss * miss;
    }
    best = error < least ? multiplier : best;
    least = smaller(error, least);
  }
  return best;
}

// A line of headers, as NibbleDot reads them, and then eight inputs a line.
inline void pack_nibbles(const Floats* w, int count, char* out) {
  Floats extremes[kGroup / kNibbleGroup] = {}, peak = {};
  for (int i = 0; i < count; ++i) {
    Floats& extreme = extremes[i / kNibbleGroup];
    extreme = magnitude(w[i]) > magnitude(extreme) ? w[i] : extreme;
    peak = larger(peak, magnitude(w[i]));
  }
  const Floats scale = NibbleDot::scale(Ints(Words(peak / (8 * 15.f)) + 0x80000));
  Ints header = Ints(scale);
  for (int chain = 0; chain < count / kNibbleGroup; ++chain, w += kNibbleGroup) {
    const Floats multiplier = best_multiplier(w, extremes[chain], scale);
    const Floats gain = inverse_or_zero(multiplier * scale);
    header |= shifted(to_ints(multiplier) & 31, 5 * chain);
    for (int line = 0; line < kNibbleGroup / 8; ++line) {
      Ints word = {};
      for (int i = 0; i < 8; ++i)
        word |= shifted(to_ints(level(w[8 * line + i] * gain)) + 8, i % 4 * 8 + i / 4 * 4);
      store(out + (1 + chain * kNibbleGroup / 8 + line) * kLine, word);
    }
  }
  store(out, header);
}

inline void pack_slab(Format format, const Slab& slab, int count, char* out) {
  if (format == Format::kFloat32) {
    __builtin_memcpy(out, slab, count * kLine);
  } else if (format == Format::kBf16) {
    for (int i = 0; i < count; i += 2)
      for (int c = 0; c < kPanel; ++c)
        store(out + i / 2 * kLine + 4 * c,
              to_bf16(slab[i][c]) | uint32_t{to_bf16(slab[i + 1][c])} << 16);
  } else {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Floats w[kGroup];
      rotate_channels(slab, count, lane, w);
      (format == Format::kInt8 ? pack_bytes : pack_nibbles)(w, count, out + 4 * lane);
    }
  }
}

void pack(Format format, Source source, const char* rows, int count, int inputs, char* panel) {
  for (int first = 0; first < inputs; first += kGroup) {
    Slab slab;
    if (source == Source::kFloat32)
      transpose<float>(rows, count, inputs, first, slab, [](float x) { return x; });
    else if (source == Source::kBf16)
      transpose<uint16_t>(rows, count, inputs, first, slab, [](auto x) { return widen_bf16(x); });
    else
      transpose<uint16_t>(rows, count, inputs, first, slab,
                          [](auto x) { return widen_float16(x); });
    const int width = smaller(kGroup, round_up(inputs, kStrip) - first);
    pack_slab(format, slab, width, panel + panel_bytes(format, first));
  }
}

// Embeddings are never int4, so that format is not read back.
void unpack(Format format, const char* panel, int lane, int inputs, float* out) {
  const char* channel = panel + 4 * lane;
  const int padded = round_up(inputs, kStrip);
  if (format == Format::kFloat32) {
    for (int i = 0; i < padded; ++i) out[i] = load<float>(channel + size_t(i) * kLine);
  } else if (format == Format::kBf16) {
    for (int i = 0; i < padded; ++i)
      out[i] = widen_bf16(load<uint16_t>(channel + size_t(i / 2) * kLine + i % 2 * 2));
  } else {
    for (int first = 0; first < padded; first += kRotation) {
      const char* header = channel + panel_bytes(format, first / kGroup * kGroup);
      const char* lines = header + (1 + first % kGroup / 4) * kLine;
      const float scale = load<float>(header);
      for (int i = 0; i < kRotation; ++i)
        out[first + i] = scale * int8_t(lines[i % kPanel * kLine + i / kPanel] ^ kByteBias);
      rotate(out + first, out + first);
    }
  }
}
