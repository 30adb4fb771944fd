// The end of a step: from the rows that give output to their tokens and logprobs.
#include <limits>

#include "../require.h"
#include "product.h"

namespace chairlift {
namespace {

constexpr int kLogitRows = 64;  // logits are made in batches: a row can be a megabyte

// SplitMix64's output number `index`, as a float from [0, 1).
float uniform(uint64_t seed, uint64_t index) {
  uint64_t x = seed + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return float((x ^ x >> 31) >> 40) * 0x1p-24f;
}

Pick pick(Sampler& sampler, const Row& row, const float* logits) {
  const auto& [sampling, seed, adapter, boundary, tokens, tables] = *row.slot;
  const int next = row.position + 1;
  if (!row.sampled) return sampler.score(logits, tokens[next], sampling.prompt_logprobs);
  return sampler.sample(logits, sampling, {tokens.data(), next, uniform(seed, next), row.mask});
}

}  // namespace

Op keep_output_rows(Workspace& space, std::vector<int> ids) {
  std::vector<const Buffer*> buffers;
  for (int id : ids) buffers.push_back(&space.buffer(id));
  space.rows_dropped = true;
  return [=, &space] {
    std::vector<Row> kept;
    int dropped = 0;  // of the latest chunk, whose outputs are its last rows
    for (size_t r = 0; r < space.rows.size(); ++r) {
      Row row = space.rows[r];
      dropped = (row.index ? dropped : 0) + (row.output < 0);
      if (row.output < 0) continue;
      for (const Buffer* buffer : buffers)
        if (kept.size() != r) std::copy_n(buffer->row(r), buffer->width, buffer->row(kept.size()));
      row.index -= dropped, row.length -= dropped;
      kept.push_back(row);
    }
    if (kept.size() < space.rows.size()) space.set_rows(std::move(kept));
  };
}

Op logits(Workspace& space, Input input, Weights table, float scale, float cap) {
  const Reader in(space, input);
  check_matrix(space, table, in.width);
  const int vocabulary = space.vocabulary;
  require(space.rows_dropped && table->outputs == vocabulary,
          "the logits follow keep_output_rows, and have a row for each token");
  std::vector<Sampler> samplers(space.threads.size(), {space.kernels, vocabulary});
  return [=, &space]() mutable {
    const int rows = space.rows.size();
    const size_t stride = Buffer(vocabulary).stride;
    Outcome& outcome = space.outcome;
    outcome.picks.resize(rows);
    for (int first = 0; first < rows; first += kLogitRows) {
      space.check_interrupt();
      const int count = std::min(kLogitRows, rows - first);
      space.temporary.reserve(count * stride * sizeof(float));
      float* scores = reinterpret_cast<float*>(space.temporary.data());
      prepare_rows(in, *table, first, count);
      multiply(space,
               {*table, vocabulary, nullptr, Activation::kNone, scale, nullptr, scores, stride},
               {{0, 0, count}});
      space.threads.run(count, [&](int r, int thread) {
        float* row = scores + r * stride;
        if (cap) space.kernels.soft_cap(row, round_up(vocabulary, kPanel), cap);
        std::fill(row + vocabulary, row + stride, -std::numeric_limits<float>::infinity());
        outcome.picks[first + r] = pick(samplers[thread], space.rows[first + r], row);
      });
      for (int r = 0; outcome.keep_logits && r < count; ++r)
        std::copy_n(scores + r * stride, vocabulary, std::back_inserter(outcome.floats));
    }
  };
}

}  // namespace chairlift
