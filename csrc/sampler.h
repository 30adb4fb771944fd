// From a row of logits to a token and its logprobs.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels.h"

namespace chairlift {

struct Sampling {
  float temperature = 0.f, top_p = 1.f, min_p = 0.f;
  int top_k = 0;
  float presence_penalty = 0.f, frequency_penalty = 0.f, repetition_penalty = 1.f;
  std::vector<std::pair<int32_t, float>> logit_bias;
  int prompt_length = 0;
  int logprobs = -1, prompt_logprobs = -1;  // how many alternatives to report; -1 for no logprobs
  // Runs of tokens. Once all but the last have been said, the last one gets the bias.
  std::vector<std::pair<std::vector<int32_t>, float>> sequence_bias = {};

  bool penalises() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

struct Pick {
  int32_t token = -1;  // stays -1 when the logits are not finite
  float logprob = 0.f;
  std::vector<std::pair<int32_t, float>> top;
};

struct Draw {
  const int32_t* history;  // the tokens so far
  int history_length;
  float uniform;
  std::string_view mask;  // a bit for each allowed token, or empty
};

// One thread's scratch space. Logits are padded with minus infinity to a whole strip.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary);

  Pick score(const float* logits, int32_t token, int alternatives);
  Pick sample(const float* logits, const Sampling& sampling, const Draw& draw);

 private:
  const float* adjust(const float* logits, const Sampling& sampling, const Draw& draw);
  int32_t first_at(const float* values, float peak) const;
  float cutoff(const Sampling& sampling) const;
  int32_t draw_from(float least, float uniform) const;

  const Kernels& kernels_;
  int vocabulary_, padded_;
  std::vector<float> weights_;
  std::vector<int32_t> counts_;
};

}  // namespace chairlift
