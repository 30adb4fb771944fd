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

// AVX2 adds two neighbouring products in 16 bits and saturates. Keeping each pair's sum within a
// byte rules that out for half a bit of precision; moving signs around instead costs a fourth
// instruction in every three. The header holds the scale as bf16, and minus the weights' sum.
inline void pack_bytes(const Floats* w, int count, char* out) {
  Floats peak = {};
  for (int i = 0; i < count; i += 2)
    peak = larger(larger(peak, magnitude(w[i] + w[i + 1])),
                  larger(magnitude(w[i]), magnitude(w[i + 1])));
  const Floats scale = high_bf16(Ints(Words(peak / 127.f) + 0xffff));
  const Floats gain = inverse_or_zero(scale);
  Words total = {};
  for (int i = 0; i < count; i += 4) {
    Ints q[4];
    for (int b = 0; b < 4; ++b) total += Words(q[b] = to_ints(w[i + b] * gain));
    store(out + (1 + i / 4) * kLine, join_bytes(q[0], q[1], q[2], q[3]));
  }
  store(out, Ints(scale) | (Ints(-total) & 0xffff));
}

CHAIRLIFT_INLINE Floats nibble(Floats x) {
  return nearest(smaller(larger(x, splat(-8.f)), splat(7.f)));
}

// Tries the largest weight at several levels near -8, and keeps the best least-squares fit.
inline Floats nibble_scale(const Floats* w) {
  Floats extreme = {}, best = {}, best_fit = {};
  for (int i = 0; i < kNibbleGroup; ++i)
    extreme = magnitude(w[i]) > magnitude(extreme) ? w[i] : extreme;
  for (float level = -9.f; level < -6.9f; level += 0.25f) {
    const Floats gain = level * inverse_or_zero(extreme);
    Floats cross = {}, squares = {};
    for (int i = 0; i < kNibbleGroup; ++i) {
      const Floats q = nibble(w[i] * gain);
      cross += q * w[i];
      squares += q * q;
    }
    const Floats scale = cross * inverse_or_zero(squares), fit = scale * cross;
    best = fit > best_fit ? scale : best;
    best_fit = larger(fit, best_fit);
  }
  return high_bf16(Ints(Words(best) + 0x8000));
}

constexpr int kNibbleLines = kNibbleGroup / 8;

// One rotation: a header with two bf16 scales, then both groups at eight inputs a line.
inline void pack_nibbles(const Floats* w, char* out) {
  const Floats scales[2] = {nibble_scale(w), nibble_scale(w + kNibbleGroup)};
  store(out, join_shorts(Ints(scales[0]) >> 16, Ints(scales[1]) >> 16));
  for (int line = 0; line < 2 * kNibbleLines; ++line) {
    const Floats gain = inverse_or_zero(scales[line / kNibbleLines]);
    Ints word = {};
    for (int i = 0; i < 8; ++i)
      word |= shifted(to_ints(nibble(w[8 * line + i] * gain)) + 8, i % 4 * 8 + i / 4 * 4);
    store(out + (1 + line) * kLine, word);
  }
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
      if (format == Format::kInt8) pack_bytes(w, count, out + 4 * lane);
      for (int i = 0; format == Format::kInt4 && i < count; i += kRotation)
        pack_nibbles(w + i, out + panel_bytes(format, i) + 4 * lane);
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
      const float scale = widen_bf16(load<uint32_t>(header) >> 16);
      for (int i = 0; i < kRotation; ++i)
        out[first + i] = scale * load<int8_t>(lines + i % kPanel * kLine + i / kPanel);
      rotate(out + first, out + first);
    }
  }
}
