// Some rows of activations times one strip of a packed matrix.

// These add one tile to `out`, whose rows are kStrip apart.
template <class Dot, int kRows, int kPanels>
CHAIRLIFT_INLINE void float_product(Runs rows, Runs panels, int padded, Lookahead ahead,
                                    float* out) {
  constexpr int kInputsPerLine = std::is_same_v<Dot, FloatDot> ? 1 : 2;
  Tile<Dot, kRows, kPanels> tile;
  tile.accumulate(rows, panels, padded / kInputsPerLine, &ahead);
  tile.each([&](int r, int c, Floats sum) { store(out + r * kStrip + c * kLanes, sum); });
}

// One group's integer sums, in three ways. `panels` are at the group's header.
template <class Sums>
CHAIRLIFT_INLINE void start_from_offsets(Sums& tile, Runs rows, int chain) {
  tile.each(
      [&](int r, int, Ints& sum) { sum = splat(load<int32_t>(rows[r] + kOffsetsAt + 4 * chain)); });
}

template <class Sums>
CHAIRLIFT_INLINE void sum_bytes(Sums& totals, Runs rows, Runs panels, int count, Lookahead& ahead) {
  start_from_offsets(totals, rows, 0);
  totals.accumulate(rows, panels + kLine, count / 4, &ahead);
}

template <class Dot, class Sums>
CHAIRLIFT_INLINE void sum_chains(Sums& totals, Runs rows, Runs panels, int count,
                                 Lookahead& ahead) {
  constexpr int kSteps = Dot::kChain / 4 / Dot::kPasses;
  const int chains = count / Dot::kChain;
  CHAIRLIFT_ROLLED
  for (int chain = 0; chain < chains; ++chain) {
    Sums tile;
    start_from_offsets(tile, rows, chain);
    tile.template accumulate<kSteps>(rows + chain * Dot::kChain,
                                     panels + (1 + chain * kSteps) * kLine, kSteps, &ahead);
    tile.each([&](int r, int c, Ints sum) {
      totals.sums[r][c] = Dot::fold(totals.sums[r][c], sum, panels.column(c), chain);
    });
    // Without registers for both, it is the totals that should stay in memory.
    if constexpr (2 * sizeof totals > Dot::kRegisters * sizeof(Ints)) asm("" : "+m"(totals));
  }
}

// A level times its multiplier fits a byte, so one 16-bit multiplication expands two weights. With
// kKeeps, the group is also written to `copy` as int8.
template <bool kKeeps, class Sums>
CHAIRLIFT_INLINE void sum_expanded(Sums& totals, Runs rows, Runs panels, int count,
                                   Lookahead& ahead, Runs copy) {
  const auto keep = [&](int column, int line, Ints bytes) {
    if constexpr (kKeeps) store(const_cast<char*>(copy.at(column)) + line * kLine, bytes);
    return bytes;
  };
  start_from_offsets(totals, rows, 0);
  const Runs header = panels;
  for (int c = 0; c < Sums::kColumns; ++c) keep(c, 0, Ints(NibbleDot::scale(header.column(c))));
  const int chains = count / kNibbleGroup;
  CHAIRLIFT_ROLLED
  for (int chain = 0; chain < chains; ++chain) {
    Halves times[Sums::kColumns], plus[Sums::kColumns];
    CHAIRLIFT_UNROLL
    for (int c = 0; c < Sums::kColumns; ++c) {
      const Ints factor = NibbleDot::multiplier(header.column(c), chain);
      times[c] = Halves(join_shorts(factor, factor));
      plus[c] = (128 - 8 * times[c]) * 257;
    }
    CHAIRLIFT_ROLLED
    for (int line = 0; line < kNibbleGroup / 8; ++line, rows = rows + 8, copy = copy + 2 * kLine) {
      ahead.fetch<Sums::kColumns / kParts>();
      totals.step(rows, panels = panels + kLine, [&](Ints levels, int c, int pass) {
        const Halves biased = Halves(levels) * times[c] + plus[c];
        return keep(c, 1 + pass, Ints(kByteBias ? biased : biased ^ 0x8080));
      });
    }
  }
}

template <class Dot, int kRows, int kPanels>
CHAIRLIFT_INLINE void integer_product(Runs rows, Runs panels, int padded, Lookahead ahead,
                                      Runs copy, float* out) {
  for (int first = 0; first < padded; first += kGroup, rows = rows + kQuantisedGroup) {
    const int count = smaller(kGroup, padded - first);
    Tile<Dot, kRows, kPanels> totals;
    ahead.address += ahead.pace;
    if constexpr (kShortSums)
      sum_chains<Dot>(totals, rows, panels, count, ahead);
    else if constexpr (Dot::kPasses == 1)
      sum_bytes(totals, rows, panels, count, ahead);
    else if (kRows == kTallest<Dot> && copy.first)
      sum_expanded<true>(totals, rows, panels, count, ahead,
                         copy + panel_bytes(Format::kInt8, first));
    else
      sum_expanded<false>(totals, rows, panels, count, ahead, copy);
    totals.each([&](int r, int c, Ints total) {
      const Floats scale = Dot::scale(panels.column(c)) * load<float>(rows[r] + kScaleAt);
      add_to(out + r * kStrip + c * kLanes, to_floats(total) * scale);
    });
    asm("" ::: "memory");  // or the compiler copies `out` to the stack, and back
    panels = panels + (1 + count / 4 / Dot::kPasses) * kLine;
  }
}

// Which of a task's rows a tile takes, and which of its tiles that is.
struct Share {
  int first, tile, tiles;
};

// The tiles share the work of fetching the next strip, so that memory is read evenly meanwhile.
template <class Dot>
CHAIRLIFT_INLINE Lookahead lookahead(const StripTask& task, int panel, Share share) {
  const size_t stride = task.panel_bytes;
  const bool reads_copy = task.format == Format::kInt4 && Dot::kPasses == 1;
  return {reinterpret_cast<uintptr_t>(task.upcoming) + panel * stride +
              stride * share.tile / share.tiles,
          size_t(ceil_div(reads_copy ? kLine / 2 : kLine, share.tiles)), stride};
}

template <class Dot, int kRows, int kPanels>
__attribute__((noinline)) void multiply_rows(const StripTask& task, Runs weights, Runs copy,
                                             Share share) {
  const Runs rows = Runs{task.activations, task.activation_stride}.from(share.first);
  alignas(kLine) float sums[kRows * kStrip];
  for (int i = 0; i < kRows * kStrip; i += kLanes) store(sums + i, Floats{});
  for (int r = 0; r < kRows; ++r) fetch_output(task, share.first + r);
  const int panels = task.narrow ? 1 : kStripPanels, padded = round_up(task.inputs, kStrip);
  CHAIRLIFT_ROLLED
  for (int p = 0; p < panels; p += kPanels) {
    const Lookahead ahead = lookahead<Dot>(task, p, share);
    float* out = sums + p * kPanel;
    if constexpr (std::is_base_of_v<ByteDot, Dot>)
      integer_product<Dot, kRows, kPanels>(rows, weights.from(p), padded, ahead,
                                           copy.first ? copy.from(p) : copy, out);
    else
      float_product<Dot, kRows, kPanels>(rows, weights.from(p), padded, ahead, out);
  }
  for (int r = 0; r < kRows; ++r) finish_row(task, sums + r * kStrip, share.first + r);
}

template <class Dot, int kRows>
CHAIRLIFT_INLINE void multiply_tile(const StripTask& task, Runs weights, Runs copy, Share share) {
  if (task.narrow) return multiply_rows<Dot, kRows, 1>(task, weights, copy, share);
  multiply_rows<Dot, kRows, widest<Dot>(kRows, kStripPanels)>(task, weights, copy, share);
}

// From row `done` on. Any rows before it were one tile.
template <class Dot>
void multiply_with(const StripTask& task, Runs weights, int done = 0) {
  for_each_tile<Dot>(task.rows - done, [&](auto height, int first, int tile, int tiles) {
    const int before = done > 0;
    multiply_tile<Dot, height.value>(task, weights, {},
                                     {done + first, before + tile, before + tiles});
  });
}

template <bool kExpands>
void multiply_nibbles(const StripTask& task, Runs weights) {
  if constexpr (kExpands) {
    constexpr int kFirst = kTallest<ExpandingDot>;
    if (task.rows <= kFirst) return multiply_with<ExpandingDot>(task, weights);
    const Runs copy{task.scratch, panel_bytes(Format::kInt8, task.inputs)};
    const int tiles = 1 + ceil_div(task.rows - kFirst, kTallest<ByteDot>);
    multiply_tile<ExpandingDot, kFirst>(task, weights, copy, {0, 0, tiles});
    multiply_with<ByteDot>(task, copy, kFirst);
  } else {
    multiply_with<NibbleDot>(task, weights);
  }
}

void multiply_strip(const StripTask& task) {
  const Runs weights{task.weights, task.panel_bytes};
  switch (task.format) {
    case Format::kFloat32:
      return multiply_with<FloatDot>(task, weights);
    case Format::kBf16:
      return multiply_with<Bf16Dot>(task, weights);
    case Format::kInt8:
      return multiply_with<ByteDot>(task, weights);
    case Format::kInt4:
      return multiply_nibbles<!kShortSums>(task, weights);
    case Format::kCoded:
      return multiply_coded(task, weights);
  }
}
