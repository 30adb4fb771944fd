#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace chairlift {
namespace {

constexpr int kSearchRun = 256;  // values that a search skips with one vector pass
constexpr float kTiny = std::numeric_limits<float>::min();

// The highest threshold from `low` to 1 that is `enough`. Positive floats order as their bits do,
// so some twenty vector passes find it, however flat the distribution. A sort takes far longer.
template <class Enough>
float highest(float low, Enough enough) {
  uint32_t lower, upper = 0x3f800001;
  std::memcpy(&lower, &low, sizeof low);
  while (upper - lower > 1) {
    const uint32_t middle = lower + (upper - lower) / 2;
    float threshold;
    std::memcpy(&threshold, &middle, sizeof middle);
    if (enough(threshold)) {
      lower = middle;
      low = threshold;
    } else {
      upper = middle;
    }
  }
  return low;
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      padded_(round_up(vocabulary, kStrip)),
      weights_(padded_),
      counts_(vocabulary) {}

Pick Sampler::score(const float* logits, int32_t token, int alternatives) {
  if (alternatives < 0 || token < 0) return {token, 0.f, {}};
  const float peak = kernels_.maximum(logits, padded_);
  const float total = kernels_.exponentiate(logits, padded_, peak, 1.f, weights_.data());
  const auto logprob = [&, log_total = float(std::log(double(total)))](float logit) {
    return logit - peak - log_total;
  };
  if (!std::isfinite(logprob(logits[token]))) return {};

  Pick pick{token, logprob(logits[token]), {}};
  auto& top = pick.top;
  float floor = -std::numeric_limits<float>::infinity();
  for (int32_t id = 0; alternatives > 0 && id < vocabulary_; ++id) {
    if (!(logits[id] > floor)) continue;
    const auto below = [&](const auto& entry) { return entry.second < logits[id]; };
    top.emplace(std::find_if(top.begin(), top.end(), below), id, logits[id]);
    if (int(top.size()) > alternatives) top.pop_back();
    if (int(top.size()) == alternatives) floor = top.back().second;
  }
  for (auto& entry : top) entry.second = logprob(entry.second);
  return pick;
}

Pick Sampler::sample(const float* logits, const Sampling& sampling, const Draw& draw) {
  const float* adjusted = adjust(logits, sampling, draw);
  const float peak = kernels_.maximum(adjusted, padded_);
  if (!std::isfinite(peak)) return {};
  if (sampling.temperature == 0.f)
    return score(logits, first_at(adjusted, peak), sampling.logprobs);
  kernels_.exponentiate(adjusted, padded_, peak, 1.f / sampling.temperature, weights_.data());
  return score(logits, draw_from(cutoff(sampling), draw.uniform), sampling.logprobs);
}

const float* Sampler::adjust(const float* logits, const Sampling& sampling, const Draw& draw) {
  const int penalised = sampling.penalises() ? draw.history_length : 0;
  const bool biased = !sampling.logit_bias.empty() || !sampling.sequence_bias.empty();
  if (!biased && !penalised && draw.mask.empty()) return logits;
  std::copy_n(logits, padded_, weights_.begin());
  for (const auto& [token, bias] : sampling.logit_bias) weights_[token] += bias;
  for (const auto& [run, bias] : sampling.sequence_bias) {
    const int start = draw.history_length + 1 - int(run.size());
    if (start >= 0 && std::equal(run.begin(), run.end() - 1, draw.history + start))
      weights_[run.back()] += bias;
  }
  // The lowest bit marks a token as seen, and the rest count it in the output.
  for (int i = 0; i < penalised; ++i) {
    int32_t& count = counts_[draw.history[i]];
    count = (count | 1) + (i >= sampling.prompt_length ? 2 : 0);
  }
  for (int i = 0; i < penalised; ++i) {
    const int32_t count = std::exchange(counts_[draw.history[i]], 0);
    if (count == 0) continue;
    float& logit = weights_[draw.history[i]];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (count > 1) logit -= count / 2 * sampling.frequency_penalty + sampling.presence_penalty;
  }
  for (int first = 0; !draw.mask.empty() && first < vocabulary_; first += 8) {
    const unsigned allowed = uint8_t(draw.mask[first / 8]);
    for (int bit = 0; allowed != 0xff && bit < 8; ++bit)
      if (!(allowed >> bit & 1)) weights_[first + bit] = -std::numeric_limits<float>::infinity();
  }
  return weights_.data();
}

int32_t Sampler::first_at(const float* values, float peak) const {
  int first = 0;
  while (kernels_.maximum(values + first, std::min(kSearchRun, padded_ - first)) < peak)
    first += kSearchRun;
  return std::find(values + first, values + padded_, peak) - values;
}

// min-p, top-k and top-p each come down to a least weight, given that the largest weight is 1.
float Sampler::cutoff(const Sampling& sampling) const {
  const auto mass = [&](float least) {
    return kernels_.mass_from(weights_.data(), padded_, least);
  };
  float least = std::max(sampling.min_p, kTiny);
  if (sampling.top_k > 0 && sampling.top_k < vocabulary_)
    least = highest(least, [&](float threshold) {
      return kernels_.count_from(weights_.data(), padded_, threshold) >= sampling.top_k;
    });
  if (sampling.top_p < 1.f) {
    const float goal = sampling.top_p * mass(least);
    least = highest(least, [&](float threshold) { return mass(threshold) >= goal; });
  }
  return least;
}

int32_t Sampler::draw_from(float least, float uniform) const {
  const auto mass = [&](int first) {
    return kernels_.mass_from(weights_.data() + first, std::min(kSearchRun, padded_ - first),
                              least);
  };
  double total = 0, passed = 0;
  for (int first = 0; first < padded_; first += kSearchRun) total += mass(first);
  const double goal = total * uniform;
  int first = 0;
  for (; first < padded_ && passed + mass(first) <= goal; first += kSearchRun)
    passed += mass(first);
  int32_t token = -1;
  for (int id = first; id < std::min(first + kSearchRun, vocabulary_) && passed <= goal; ++id) {
    if (weights_[id] < least) continue;
    token = id;
    passed += weights_[id];
  }
  return token;
}

}  // namespace chairlift
