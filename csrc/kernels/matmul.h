// Some rows of activations times one strip of a packed matrix.

constexpr int kStripPanels = kStrip / kPanel;

// Each `product` writes one tile into `out`, whose rows are kStrip apart.
template <class Dot, int kRows, int kPanels>
CHAIRLIFT_INLINE void product(Dot, Runs rows, Runs panels, int padded, Lookahead ahead,
                              float* out) {
  constexpr int kInputsPerLine = __is_same(Dot, FloatDot) ? 1 : 2;
  Tile<Dot, kRows, kPanels> tile;
  tile.accumulate(rows, panels, padded / kInputsPerLine, ahead);
  tile.each([&](int r, int c, Floats sum) { store(out + r * kStrip + c * kLanes, sum); });
}

CHAIRLIFT_INLINE void add_to(float* out, Floats term) { store(out, load<Floats>(out) + term); }

template <class, int kRows, int kPanels>
CHAIRLIFT_INLINE void product(ByteDot, Runs rows, Runs panels, int padded, Lookahead ahead,
                              float* out) {
  for (int first = 0; first < padded; first += kGroup) {
    const int steps = smaller(kGroup, padded - first) / 4;
    Tile<ByteDot, kRows, kPanels> tile;
    // Start at minus what the activations' bias is going to add.
    tile.each(
        [&](int, int c, Ints& sum) { sum = (shifted(panels.column(c), 16) >> 16) * kByteBias; });
    ahead.address += ahead.pace;
    tile.accumulate(rows + first, panels + kLine, steps, ahead);
    tile.each([&](int r, int c, Ints sum) {
      const Floats scale =
          high_bf16(panels.column(c)) * load<float>(rows[r] + scale_at(padded, first));
      add_to(out + r * kStrip + c * kLanes, to_floats(sum) * scale);
    });
    panels = panels + (1 + steps) * kLine;
  }
}

template <class, int kRows, int kPanels>
CHAIRLIFT_INLINE void product(NibbleDot, Runs rows, Runs panels, int padded, Lookahead ahead,
                              float* out) {
  for (int rotation = 0; rotation < padded; rotation += kRotation) {
    ahead.address += ahead.pace;
    CHAIRLIFT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int first = rotation + half * kNibbleGroup;
      Tile<NibbleDot, kRows, kPanels> tile;
      tile.accumulate(rows + first, panels + (1 + half * kNibbleLines) * kLine, kNibbleLines,
                      ahead);
      tile.each([&](int r, int c, Ints sum) {
        const Floats scale = (half ? high_bf16(panels.column(c)) : low_bf16(panels.column(c))) *
                             load<float>(rows[r] + scale_at(padded, rotation));
        const Words total =
            Words(nibble_total(sum)) - load<uint32_t>(rows[r] + offset_at(padded, first));
        add_to(out + r * kStrip + c * kLanes, to_floats(Ints(total)) * scale);
      });
    }
    panels = panels + (1 + 2 * kNibbleLines) * kLine;
  }
}

inline void finish_row(const StripTask& task, float* sums, size_t offset) {
  for (int i = 0; task.bias && i < kStrip; i += kLanes)
    add_to(sums + i, load<Floats>(task.bias + i));
  const bool gated = task.gate != Activation::kNone;
  const float *base = task.base, scale = task.scale;
  float* out = task.out + offset;
  for (int i = 0; i < (gated ? kStrip / 2 : kStrip); i += kLanes) {
    Floats x = load<Floats>(sums + i);
    if (gated) x = activated(task.gate, x) * load<Floats>(sums + kStrip / 2 + i);
    store(out + i, base ? load<Floats>(base + offset + i) + x * scale : x * scale);
  }
}

// A lone tile is limited by memory, and fetches just ahead of itself. Several tiles share the work
// of fetching the next strip, so that memory is read evenly while they compute.
CHAIRLIFT_INLINE Lookahead lookahead(Runs panels, int tile, int tiles) {
  const auto here = reinterpret_cast<uintptr_t>(panels.first);
  if (tiles == 1) return {here + 12 * kLine, kLine};
  return {here + kStripPanels * panels.stride + panels.stride * tile / tiles,
          size_t(ceil_div(kLine, tiles))};
}

template <class Dot, int kRows>
__attribute__((noinline)) void multiply_rows(const StripTask& task, int first, int tile,
                                             int tiles) {
  constexpr int kPanels = widest<Dot>(kRows, kStripPanels);
  const Runs rows = Runs{task.activations, task.activation_stride}.from(first);
  alignas(kLine) float sums[kRows * kStrip];
  for (int i = 0; i < kRows * kStrip; i += kLanes) store(sums + i, Floats{});
  CHAIRLIFT_ROLLED
  for (int p = 0; p < kStripPanels; p += kPanels) {
    const Runs panels = Runs{task.weights, task.panel_bytes}.from(p);
    product<Dot, kRows, kPanels>(Dot{}, rows, panels, round_up(task.inputs, kStrip),
                                 lookahead(panels, tile, tiles), sums + p * kPanel);
  }
  for (int r = 0; r < kRows; ++r)
    finish_row(task, sums + r * kStrip, (first + r) * task.out_stride);
}

template <class Dot>
void multiply_with(const StripTask& task) {
  for_each_tile<Dot>(task.rows, [&](auto height, int first, int tile, int tiles) {
    multiply_rows<Dot, height.value>(task, first, tile, tiles);
  });
}

void multiply_strip(const StripTask& task) {
  switch (task.format) {
    case Format::kFloat32:
      return multiply_with<FloatDot>(task);
    case Format::kBf16:
      return multiply_with<Bf16Dot>(task);
    case Format::kInt8:
      return multiply_with<ByteDot>(task);
    case Format::kInt4:
      return multiply_with<NibbleDot>(task);
  }
}
