// One group of a strip of int8 or narrow weights, as `multiply_by_runs` takes it.

// The integer sums of a group, in three ways. `lines` follow the header.
template <class Group, class Sums>
CHAIRLIFT_INLINE void start_chain(Sums& tile, Runs rows, int chain) {
  tile.each([&](int r, int, Ints& sum) {
    sum = splat(reinterpret_cast<const Group*>(rows[r])->starts[chain]);
  });
}

template <class Group, class Sums>
CHAIRLIFT_INLINE void sum_plainly(Sums& totals, Runs rows, Runs lines, int count,
                                  Lookahead& ahead) {
  start_chain<Group>(totals, rows, 0);
  totals.template accumulate<kStepsPerFetch>(rows, lines, count / 4, &ahead);
}

template <class Dot, class Group, class Sums>
CHAIRLIFT_INLINE void sum_chains(Sums& totals, Runs rows, Runs lines, int count, Lookahead& ahead) {
  constexpr int kSteps = Dot::kChain / 4;
  CHAIRLIFT_ROLLED
  for (int chain = 0; chain < count / Dot::kChain; ++chain) {
    Sums tile;
    start_chain<Group>(tile, rows, chain);
    tile.template accumulate<kStepsPerFetch>(rows + chain * Dot::kChain,
                                             lines + chain * kSteps * kLine, kSteps, &ahead);
    tile.each(
        [&](int r, int c, Ints sum) { totals.sums[r][c] = Dot::fold(totals.sums[r][c], sum); });
    // Without registers for both, it is the totals that should stay in memory.
    if constexpr (2 * sizeof totals > Dot::kRegisters * sizeof(Ints)) asm("" : "+m"(totals));
  }
}

#ifdef CHAIRLIFT_DOT_PAIRS
template <int kRows, int kPanels>
CHAIRLIFT_INLINE void sum_pairs(Tile<PairedDot, kRows, kPanels>& totals, Runs rows, Runs header,
                                int count, Lookahead& ahead) {
  start_chain<NarrowActivations>(totals, rows, 0);
  totals.each([&](int, int c, Ints& sum) { sum += NarrowHeader::start(header.column(c)); });
  Runs lines = header + kLine;
  int left = count / 4;
  CHAIRLIFT_ROLLED
  for (; left >= 3; left -= 3, rows = rows + 12, lines = lines + 3 * kLine) {
    Ints wa[kPanels], wb[kPanels];
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kPanels; ++c) wa[c] = lines.column(c), wb[c] = (lines + kLine).column(c);
    CHAIRLIFT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints xa = splat(load<int32_t>(rows[r])), xb = splat(load<int32_t>(rows[r] + 4));
      CHAIRLIFT_UNROLL
      for (int c = 0; c < kPanels; ++c)
        totals.sums[r][c] = dot_pairs(totals.sums[r][c], xa, wb[c], xb, wa[c]);
    }
    totals.step(rows + 8, lines + 2 * kLine);
    if (left % 12 != 3) ahead.fetch<kPanels>();  // in three turns of four
  }
  totals.accumulate(rows, lines, left);
}
#endif

template <class Multiplier>
class IntegerRun {
  static constexpr bool kNarrow = std::is_base_of_v<NarrowDot, Multiplier>;
  using Group = std::conditional_t<kNarrow, NarrowActivations, ByteActivations>;

 public:
  using Dot = Multiplier;
  static constexpr int kInputs = kGroup, kPrepared = sizeof(Group), kHeaders = 1;

  explicit IntegerRun(const StripTask& task) : format_(task.format) {}

  size_t bytes(int inputs) const { return panel_bytes(format_, inputs); }

  void take(Runs weights, int panels, int inputs, ptrdiff_t ahead) {
    panels_ = weights;
    if (stored_bits(format_) == 8) return;
    for (int p = 0; p < panels; ++p)
      expand_narrow(format_, weights[p], inputs, ahead, expanded_[p]);
    panels_ = {expanded_[0], sizeof expanded_[0]};
  }

  template <int kRows, int kPanels>
  CHAIRLIFT_INLINE void add_product(Runs rows, int panel, int inputs, Lookahead ahead,
                                    float* out) const {
    const Runs header = panels_.from(panel);
    Tile<Dot, kRows, kPanels> totals;
    ahead.fetch<kPanels>();
    if constexpr (kShortSums)
      sum_chains<Dot, Group>(totals, rows, header + kLine, inputs, ahead);
    else if constexpr (std::is_same_v<Dot, PairedDot>)
      sum_pairs(totals, rows, header, inputs, ahead);
    else
      sum_plainly<Group>(totals, rows, header + kLine, inputs, ahead);
    Floats scales[kPanels * kParts];
    CHAIRLIFT_UNROLL
    for (int c = 0; c < kPanels * kParts; ++c)
      scales[c] = kNarrow ? NarrowHeader::scale(header.column(c)) : Floats(header.column(c));
    totals.each([&](int r, int c, Ints total) {
      float* sum = out + r * kStrip + c * kLanes;
      const Floats scale = scales[c] * reinterpret_cast<const Group*>(rows[r])->scale;
      store(sum, fused_exactly(to_floats(total), scale, load<Floats>(sum)));
    });
  }

 private:
  const Format format_;
  Runs panels_;
  alignas(kLine) char expanded_[kStripPanels][panel_bytes(Format::kInt7, kGroup)];
};
