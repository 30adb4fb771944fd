// Runs one random model on every instruction set that this build can run, against the portable
// kernels and against itself in other chunks. It needs no Python, so it also runs under an
// emulator and under the sanitizers. Its arguments name instruction sets that have to be there.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>
#include <random>

#include "program.h"

using namespace chairlift;

// clang-format off
namespace chairlift::avx512 { extern const Kernels kKernels; }
namespace chairlift::avx512_bf16 { extern const Kernels kKernels; }
// clang-format on

namespace {

constexpr int kVocabulary = 150, kHidden = 136, kInner = 96, kHeads = 6, kKvHeads = 2, kDim = 40;
constexpr int kTokens = 290, kBlocks = 10;

using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;

// Integers from a fixed generator, so that every platform builds the same model.
Floats noise(std::mt19937& rng, size_t count, float scale, float mean = 0) {
  Floats values(count);
  for (float& value : values) value = mean + scale * (int(rng() % 2001) - 1000) / 1000;
  return values;
}

std::unique_ptr<Program> build(const Kernels& kernels, int threads, Format format) {
  std::mt19937 rng(1);
  const auto device = std::make_shared<Device>(kernels, threads);
  const auto matrix = [&](int outputs, int inputs, Format as) {
    const auto arena = std::make_shared<Arena>(Matrix::bytes(as, outputs, inputs));
    const auto made = std::make_shared<Matrix>(device, arena, as, outputs, inputs);
    const Floats values = noise(rng, outputs * inputs, 2 / std::sqrt(float(inputs)));
    made->fill(Source::kFloat32, reinterpret_cast<const char*>(values.data()), 0, outputs);
    return made;
  };
  const auto gain = [&](int width) { return noise(rng, width, 0.3f, 1); };

  const Shape shape{2, kHeads, kKvHeads, kDim, 1e-5f, format != Format::kFloat32};
  auto program = std::make_unique<Program>(device, shape, kBlocks);
  constexpr int kQkv = (kHeads + 2 * kKvHeads) * kDim;
  const int x = program->buffer(kHidden), branch = program->buffer(kHidden);
  const int qkv = program->buffer(kQkv), heard = program->buffer(kHeads * kDim);
  const int inner = program->buffer(kInner), rope = program->rope(noise(rng, 15, 0.5f, 0.5f), 1);
  const auto table = matrix(kVocabulary, kHidden, format == Format::kInt4 ? Format::kInt8 : format);
  program->embed(table, 4, x);
  for (int layer = 0; layer < 2; ++layer) {
    program->linear({matrix(kQkv, kHidden, format), gain(kHidden), gain(kQkv), Epilogue::kStore}, x,
                    qkv);
    program->attention({rope, gain(kDim), gain(kDim), layer * 50, 0.2f}, qkv, heard);
    if (layer == 1) program->keep_output_rows({x, heard});
    program->linear({matrix(kHidden, kHeads * kDim, format), {}, {}, Epilogue::kAdd}, heard, x);
    const Epilogue gate = layer ? Epilogue::kGeluGate : Epilogue::kSiluGate;
    program->linear({matrix(2 * kInner, kHidden, format), gain(kHidden), {}, gate}, x, inner);
    program->linear({matrix(kHidden, kInner, format), {}, {}, Epilogue::kStore}, inner, branch);
    program->add_normalised(gain(kHidden), branch, x);
  }
  program->head({table, gain(kHidden), {}, Epilogue::kStore}, x);
  return program;
}

Segment segment(int start, int count) {
  Segment made{Ids(count), start, Ids(kBlocks), {}, {}, Floats(count), Ids(start, 3), {}};
  for (int i = 0; i < count; ++i) {
    made.tokens[i] = (start + i) * 37 % kVocabulary;
    made.uniforms[i] = (start + i) % 97 / 97.f;
  }
  std::iota(made.blocks.rbegin(), made.blocks.rend(), 0);
  made.sampling = {0.8f, 0.9f, 0.01f, 40, 0, 0, 1, {{5, 1.f}}, 0, 3, 0};
  return made;
}

struct Output {
  Floats logits, logprobs;
  bool operator==(const Output& o) const { return logits == o.logits && logprobs == o.logprobs; }
};

// In chunks of 1, 2, 3, ... tokens, which reaches every height of tile; or else in one.
Output run(Program& program, bool chunked) {
  Output output;
  for (int start = 0, size = chunked ? 1 : kTokens; start < kTokens; start += size++) {
    const auto picks =
        program.step({segment(start, std::min(size, kTokens - start))}, &output.logits);
    for (const Pick& pick : picks[0]) output.logprobs.push_back(pick.logprob);
  }
  return output;
}

float distance(const Floats& a, const Floats& b) {
  float worst = 0;
  for (size_t i = 0; i < a.size(); ++i)
    if (!(std::abs(a[i] - b[i]) <= worst))
      worst = std::isnan(a[i] - b[i]) ? INFINITY : std::abs(a[i] - b[i]);
  return worst;
}

// Whatever a step is given, it either runs within its memory or throws.
bool survives_nonsense(Program& program) {
  std::mt19937 rng(2);
  const int32_t edges[] = {INT32_MIN, -1,  0,   1,   9,   10,      31,
                           32,        149, 150, 319, 320, 1 << 24, INT32_MAX};
  const float odd[] = {NAN, INFINITY, -INFINITY, -1, 0, 1e-40f, 1, 2, 1e38f};
  int ran = 0, refused = 0;
  for (int trial = 0; trial < 600; ++trial) {
    Segment s = segment(rng() % 300, 1 + rng() % 5);
    const int32_t edge = edges[rng() % std::size(edges)];
    const float value = odd[rng() % std::size(odd)];
    s.sampling.frequency_penalty = trial % 2;
    const std::function<void()> changes[] = {
        [&] { s.start = edge, s.earlier.clear(); },
        [&] { s.tokens[0] = edge; },
        [&] { s.tokens.resize(rng() % 3); },
        [&] { s.blocks[rng() % kBlocks] = edge; },
        [&] { s.blocks.resize(rng() % kBlocks); },
        [&] { s.targets = {edge}, s.uniforms.resize(rng() % 2); },
        [&] { s.earlier.assign(s.start + rng() % 2, edge); },
        [&] { s.masks.assign(s.uniforms.size(), std::string(17 + rng() % 3, char(edge))); },
        [&] { s.uniforms[0] = value; },
        [&] { s.sampling.logit_bias = {{edge, value}}; },
        [&] { s.sampling.temperature = value; },
        [&] { s.sampling.top_p = s.sampling.min_p = value; },
        [&] { s.sampling.repetition_penalty = value; },
        [&] { s.sampling.top_k = s.sampling.logprobs = s.sampling.prompt_length = edge; },
    };
    changes[rng() % std::size(changes)]();
    try {
      const auto picks = program.step({s});
      for (const Pick& pick : picks[0])
        if (pick.token < -1 || pick.token >= kVocabulary) return false;
      ++ran;
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  return ran && refused;
}

}  // namespace

int main(int argc, char** argv) {
  std::map<std::string, const Kernels*> sets;
  for (const auto& name : supported_isas()) sets[name] = &Device(name, 1).kernels;
#ifdef CHAIRLIFT_EMULATE_AVX512
  sets["avx512"] = &avx512::kKernels;
  sets["avx512_bf16"] = &avx512_bf16::kKernels;
#endif
  int failures = 0;
  const auto expect = [&](bool holds, const std::string& what) {
    std::printf("%s: %s\n", holds ? "ok" : "FAILED", what.c_str());
    failures += !holds;
  };
  for (int i = 1; i < argc; ++i) expect(sets.count(argv[i]), std::string(argv[i]) + " is there");

  const std::tuple<const char*, Format, float> formats[] = {{"float32", Format::kFloat32, 1e-3f},
                                                            {"bf16", Format::kBf16, 0.1f},
                                                            {"int8", Format::kInt8, 0.f},
                                                            {"int4", Format::kInt4, 0.f}};
  for (const auto& [precision, format, tolerance] : formats) {
    const Output portable = run(*build(*sets["portable"], 1, format), false);
    for (const auto& [isa, kernels] : sets) {
      const Output whole = run(*build(*kernels, 1, format), false);
      const auto program = build(*kernels, 3, format);
      const std::string name = isa + " " + precision;
      expect(tolerance ? distance(whole.logits, portable.logits) < tolerance : whole == portable,
             name + " agrees with the portable kernels");
      expect(run(*program, true) == whole, name + " is the same in chunks on three threads");
      if (format == Format::kInt8) expect(survives_nonsense(*program), name + " survives nonsense");
    }
  }
  return failures != 0;
}
