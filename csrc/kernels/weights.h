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

// `count` inputs from `first` on, with zeros where the checkpoint has no rows or columns.
template <class Stored, class Widen>
CHAIRLIFT_INLINE void transpose(const PackTask& task, int first, int count, Slab& slab,
                                Widen widen) {
  const int width = smaller(count, task.inputs - first);
  if (task.count < kPanel || width < count) __builtin_memset(slab, 0, sizeof slab);
  for (int channel = 0; channel < task.count; ++channel) {
    const char* row = task.rows + (size_t(channel) * task.inputs + first) * sizeof(Stored);
    for (int i = 0; i < width; ++i)
      slab[i][channel] = widen(load<Stored>(row + i * sizeof(Stored)));
  }
}

// Balances and rotates one register's worth of channels.
inline void rotate_channels(const Slab& slab, const float* gains, int count, int lane,
                            Floats* out) {
  for (int i = 0; i < count; ++i)
    out[i] = load<Floats>(&slab[i][lane]) * (1.f / kRotation / (gains ? gains[i] : 1.f));
  for (int first = 0; first < count; first += kRotation) butterflies<kRotation>(out + first);
}

inline void pack_integers(Format format, const Floats* w, int count, Carry carry, char* out) {
  switch (format) {
    case Format::kInt7:
      return NarrowGroup<Format::kInt7>(w, count).pack(carry, out);
    case Format::kInt6:
      return NarrowGroup<Format::kInt6>(w, count).pack(carry, out);
    case Format::kInt5:
      return NarrowGroup<Format::kInt5>(w, count).pack(carry, out);
    case Format::kInt4:
      return NarrowGroup<Format::kInt4>(w, count).pack(carry, out);
    default:
      return pack_bytes(w, count, out);
  }
}

void pack(const PackTask& task) {
  const int padded = round_up(task.inputs, kStrip);
  Floats errors[kParts][kFeedback];
  for (int first = 0; first < padded; first += kGroup) {
    const int count = smaller(kGroup, padded - first);
    char* out = task.panel + panel_bytes(task.format, first);
    Slab slab;
    if (task.source == Source::kFloat32)
      transpose<float>(task, first, count, slab, [](float x) { return x; });
    else if (task.source == Source::kBf16)
      transpose<uint16_t>(task, first, count, slab, [](auto x) { return widen_bf16(x); });
    else
      transpose<uint16_t>(task, first, count, slab, [](auto x) { return widen_float16(x); });

    if (task.format == Format::kFloat32) {
      __builtin_memcpy(out, slab, count * kLine);
    } else if (task.format == Format::kBf16) {
      for (int i = 0; i < count; i += 2)
        for (int c = 0; c < kPanel; ++c)
          store(out + i / 2 * kLine + 4 * c,
                to_bf16(slab[i][c]) | uint32_t{to_bf16(slab[i + 1][c])} << 16);
    } else {
      const float* feedback = task.feedback ? task.feedback + size_t(first) * kFeedback : nullptr;
      for (int part = 0; part < kParts; ++part) {
        Floats w[kGroup];
        rotate_channels(slab, task.gains ? task.gains + first : nullptr, count, part * kLanes, w);
        pack_integers(task.format, w, count, {feedback, errors[part], first % kFeedback},
                      out + part * sizeof(Ints));
      }
    }
  }
}

// A narrow group of one panel as int7 stores it: its header, and then each level plus the bias.
inline void expand_narrow(Format format, const char* group, int count, ptrdiff_t ahead, char* out) {
  const auto as_it_is = [](Ints codes) { return codes; };
  fetch_at(group, ahead);
  __builtin_memcpy(out, group, kLine);
  group += kLine, out += kLine;
  if (format == Format::kInt7) return expand_planes<8>(group, count, ahead, out, as_it_is);
  if (format == Format::kInt6) return expand_planes<6>(group, count, ahead, out, as_it_is);
  if (format == Format::kInt5) return expand_planes<5>(group, count, ahead, out, as_it_is);
  const Ints table = Ints(table_of(kNibbleLevels, level_bias(Format::kInt4)));
  expand_planes<4>(group, count, ahead, out, [&](Ints codes) { return look_up(table, codes); });
}

inline void unpack_integers(Format format, const char* group, int lane, int count, float* out) {
  alignas(kLine) char expanded[panel_bytes(Format::kInt7, kGroup)];
  if (is_narrow(format)) expand_narrow(format, group, count, 0, expanded);
  const char* channel = (is_narrow(format) ? expanded : group) + 4 * lane;
  const Ints header = splat(load<int32_t>(channel));
  const float scale = (is_narrow(format) ? NarrowHeader::scale(header) : Floats(header))[0];
  const int bias = is_narrow(format) ? level_bias(format) : kByteBias;
  for (int line = 0; line < count / 4; ++line)
    for (int b = 0; b < 4; ++b)
      out[input_at(line, b)] = scale * int8_t(channel[(1 + line) * kLine + b] - bias);
  for (int first = 0; first < count; first += kRotation) rotate(out + first, out + first);
}

// The row is still balanced.
void unpack(Format format, const char* panel, int lane, int inputs, float* out) {
  const char* channel = panel + 4 * lane;
  const int padded = round_up(inputs, kStrip);
  if (format == Format::kFloat32) {
    for (int i = 0; i < padded; ++i) out[i] = load<float>(channel + size_t(i) * kLine);
  } else if (format == Format::kBf16) {
    for (int i = 0; i < padded; ++i)
      out[i] = widen_bf16(load<uint16_t>(channel + size_t(i / 2) * kLine + i % 2 * 2));
  } else {
    for (int first = 0; first < padded; first += kGroup)
      unpack_integers(format, panel + panel_bytes(format, first), lane,
                      smaller(kGroup, padded - first), out + first);
  }
}
