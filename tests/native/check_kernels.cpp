// Runs one random model on every instruction set that this build can run, against the portable
// kernels and against itself in other chunks. It needs no Python, so it also runs under an
// emulator and under the sanitizers. Its arguments name instruction sets that have to be there.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>

#include "program.h"
#include "statistics.h"

using namespace chairlift;

// clang-format off
namespace chairlift::avx512 { extern const Kernels kKernels, kPairedKernels; }
namespace chairlift::avx512_bf16 { extern const Kernels kKernels; }
namespace chairlift::avx_vnni { extern const Kernels kKernels; }
// clang-format on

namespace {

constexpr int kVocabulary = 150, kHidden = 136, kInner = 96, kHeads = 6, kKvHeads = 2, kDim = 40;
constexpr int kTokens = 290, kBlocks = 10, kExperts = 5, kTopK = 2, kTaps = 4, kKeyDim = 18;

// Integers from a fixed generator, so that every platform builds the same model.
Floats noise(std::mt19937& rng, size_t count, float scale, float mean = 0) {
  Floats values(count);
  for (float& value : values) value = mean + scale * (int(rng() % 2001) - 1000) / 1000;
  return values;
}

std::unique_ptr<Program> build(const Kernels& kernels, int threads, Format format) {
  std::mt19937 rng(1);
  const auto device = std::make_shared<Device>(kernels, threads);
  const auto gain = [&](int width) { return noise(rng, width, 0.3f, 1); };
  const auto matrix = [&](int outputs, int inputs, int parts = 1) {
    if (format < Format::kInt8) parts = 0;
    const auto arena = std::make_shared<Arena>(Matrix::bytes(format, outputs, inputs, {}, parts));
    const auto made =
        std::make_shared<Matrix>(device, arena, format, outputs, inputs, Coding{}, parts);
    made->balance(gain(parts * inputs).data());
    std::optional<Feedback> feedback;
    if (format == Format::kInt4) feedback.emplace(*made, noise(rng, 9 * inputs, 1).data(), 9, 1);
    const Floats values = noise(rng, outputs * inputs, 2 / std::sqrt(float(inputs)));
    made->fill(Source::kFloat32, reinterpret_cast<const char*>(values.data()), 0, outputs, false,
               feedback ? &*feedback : nullptr);
    return made;
  };
  const auto norm = [&](int width) { return NormWeights{gain(width), 1e-5f}; };

  const KvFormat kv = format == Format::kFloat32 ? KvFormat::kFloat32
                      : format == Format::kInt4  ? KvFormat::kInt8
                                                 : KvFormat::kInt16;
  const size_t layer_bytes = kKvHeads * head_block_bytes(kDim, kv);
  const size_t conv_bytes = conv_state_bytes(kHidden, kTaps);
  const size_t state_bytes = conv_bytes + delta_state_bytes(2, kKeyDim, kInner / 2);
  auto program = std::make_unique<Program>(device, kVocabulary,
                                           std::vector<Pool>{{kBlocks, layer_bytes, 0, false},
                                                             {kBlocks, layer_bytes, 50, false},
                                                             {2, state_bytes, 0, true}});
  Workspace& space = program->workspace;
  constexpr int kQkv = (kHeads + 2 * kKvHeads) * kDim;
  constexpr auto kNone = Activation::kNone, kSilu = Activation::kSilu, kGelu = Activation::kGelu;
  const int x = space.add_buffer(kHidden), branch = space.add_buffer(kHidden);
  const int qkv = space.add_buffer(kQkv), attended = space.add_buffer(kHeads * kDim);
  const int inner = space.add_buffer(kInner), routes = space.add_buffer(2 * kTopK);
  const int rope = space.add_rope(noise(rng, 15, 0.5f, 0.5f), 1);
  const auto table = matrix(kVocabulary, kHidden);
  const auto product = [&](Input in, int outputs, Floats bias, Activation gate, Output out) {
    const auto weights = matrix(outputs, space.buffer(in.buffer).width);
    program->record(linear(space, in, weights, bias, gate, out));
  };

  program->record(embed(space, table, 0, 4, x));
  // First, so that the floating formats, which differ a little by instruction set, route alike.
  const Router router{noise(rng, kExperts * kHidden, 0.1f),
                      true,
                      true,
                      gain(kExperts),
                      gain(kExperts),
                      gain(kExperts)};
  program->record(route(space, {x}, router, routes));
  static Floats stored;  // it has to outlive the programs
  const Floats values = noise(rng, kVocabulary * kHidden, 1);
  if (stored.empty()) stored = values;
  const StoredTable rows{Source::kFloat32, reinterpret_cast<const char*>(stored.data()),
                         kVocabulary, 4 * kHidden};
  program->record(lookup(space, rows, true, 1, branch));
  program->record(convolution(space, {branch}, noise(rng, kHidden * kTaps, 0.5f), gain(kHidden),
                              kSilu, {2, 0}, branch));
  const auto columns = [&](int first, int width, int size = 0) {
    return Input{branch, size ? NormWeights{Floats(size, 0.2f), 1e-5f} : NormWeights{}, first,
                 width};
  };
  program->record(delta_rule(space, columns(0, kKeyDim, kKeyDim),
                             columns(kKeyDim, kKeyDim, kKeyDim), columns(2 * kKeyDim, kInner),
                             columns(kHidden - 4, 2), columns(kHidden - 2, 2), {0.01f, 1}, gain(2),
                             false, {2, conv_bytes}, inner));
  product({inner, norm(kInner / 4)}, kHidden, {}, kNone, {x, x});
  for (int layer = 0; layer < 2; ++layer) {
    product({x, norm(kHidden)}, kQkv, gain(kQkv), kNone, {qkv});
    const auto heads = [&](int first, int count) {
      return Input{qkv, norm(kDim), first * kDim, count * kDim};
    };
    const Input q = heads(0, kHeads), k = heads(kHeads, kKvHeads),
                v = heads(kHeads + kKvHeads, kKvHeads);
    const KvLayer own{{layer, 0}, kv, kKvHeads, kDim, rope};
    program->record(attention(space, q, {{k, v}}, own, 0.2f, {}, attended));
    if (layer == 1) {
      program->record(keep_output_rows(space, {x, qkv, routes}));
      program->record(attention(space, q, {}, own, 0.2f, gain(kHeads), attended));
    }
    product({attended}, kHidden, {}, kNone, {x, x, 0.9f});
    product({x, norm(kHidden)}, 2 * kInner, {}, layer ? kGelu : kSilu, {inner});
    product({inner}, kHidden, {}, kNone, {branch});
    program->record(elementwise(space, {branch, norm(kHidden)}, layer ? kNone : kSilu, {}, {x, x}));
  }
  const Stacked gate_up{matrix(kExperts * 2 * kInner, kHidden), gain(kExperts * 2 * kInner)};
  const Stacked down{matrix(kExperts * round_up(kHidden, kStrip), kInner, kExperts)};
  program->record(experts(space, {x, norm(kHidden)}, routes, kExperts, gate_up,
                          Activation::kClamped, down, {x, x, 0.5f}));
  program->record(logits(space, {x, norm(kHidden)}, table, 0.9f, 5));
  return program;
}

// What the decoder lacks: a coded table and matrix, an adapter, and an encoder's ops.
std::unique_ptr<Program> build_encoder(const Kernels& kernels, int threads, Coding coding) {
  std::mt19937 rng(3);
  const auto device = std::make_shared<Device>(kernels, threads);
  const auto arena = std::make_shared<Arena>(1 << 20);
  constexpr int kWide = 2 * kHeads * 24, kWidth = 3 * kKvHeads * kDim, kRank = 5;
  const auto coded = [&](int outputs) {
    const auto made =
        std::make_shared<Matrix>(device, arena, Format::kCoded, outputs, kWide, coding);
    // Small and positive as a float, as two halves, and as four bytes.
    std::vector<uint32_t> words(outputs * made->row_bytes(Source::kPacked) / 4);
    for (uint32_t& word : words) word = (rng() & 0x007f03ff) | 0x3b003800;
    made->fill(Source::kPacked, reinterpret_cast<const char*>(words.data()), 0, outputs);
    return made;
  };
  const auto down = std::make_shared<Matrix>(device, arena, Format::kInt8, kRank, kWide);
  const Floats downs = noise(rng, kRank * kWide, 0.1f), ups = noise(rng, 256 * kRank, 0.1f);
  down->fill(Source::kFloat32, reinterpret_cast<const char*>(downs.data()), 0, kRank);
  Adapters::Up up{std::vector<Line>(16 * kRank), Ids(16), false};
  std::memcpy(up.lines.data(), ups.data(), ups.size() * sizeof(float));

  const size_t bytes = kKvHeads * head_block_bytes(kDim, KvFormat::kInt16);
  auto program = std::make_unique<Program>(device, kVocabulary,
                                           std::vector<Pool>{{2 * kBlocks, bytes, 0, false}});
  Workspace& space = program->workspace;
  const int x = space.add_buffer(kWide), part = space.add_buffer(kWide);
  const int qkv = space.add_buffer(kWidth), out = space.add_buffer(kKvHeads * kDim);
  const auto third = [&](int which) { return Input{qkv, {}, which * kWidth / 3, kWidth / 3}; };
  const NormWeights layer_norm{noise(rng, kWide, 0.01f, 0.05f), 1e-12f, noise(rng, kWide, 0.01f)};
  program->record(embed(space, coded(kVocabulary), 0, 1, x));
  program->record(embed(space, coded(2), 0, 1, part, Index::kPart));
  program->record(elementwise(space, {part}, Activation::kTanh, {}, {x, x}));
  program->record(elementwise(space, {x, layer_norm}, Activation::kNone, {}, {x}));
  program->record(linear(space, {x, {}, 0, 0, Activation::kErfGelu}, coded(kWidth), {},
                         Activation::kNone, {qkv},
                         std::make_shared<Adapters>(Adapters{{0}, down, kRank, {up}})));
  program->record(attention(space, third(0), {{third(1), third(2)}},
                            {{0, 0}, KvFormat::kInt16, kKvHeads, kDim, -1, false}, 0.2f, {}, out));
  program->record(pool_rows(space, {out}, Pooling::kMean, true));
  program->record(vectors(space, {out}));
  return program;
}

// Every other text takes the adapter.
Floats embed_texts(Program& program, bool together) {
  Floats all;
  Batch batch;
  int blocks = 0;
  for (const int length : {1, 2, 7, 33, kTokens}) {
    const int slot = length % 5 + 5 * (length > 5);
    program.slots.open(slot, {}, 0, {}, length % 2 - 1, 3);
    for (int i = 0; i < length; ++i) batch.tokens.push_back(i * 37 % kVocabulary);
    for (int i = 0; i * kBlock < length; ++i)
      batch.edits.insert(batch.edits.end(), {slot, 0, i, blocks++});
    for (const auto& [list, value] : {std::pair{&batch.lengths, length},
                                      {&batch.starts, 0},
                                      {&batch.slots, slot},
                                      {&batch.scored, 0},
                                      {&batch.sampled, 1}})
      list->push_back(value);
    if (together && length < kTokens) continue;
    program.begin(std::exchange(batch, {}));
    std::optional<Outcome> outcome;
    while (!outcome) outcome = program.resume(0);  // an op at a time
    all.insert(all.end(), outcome->floats.begin(), outcome->floats.end());
  }
  return all;
}

const Sampling kSampling = {0.8f, 0.9f, 0.01f, 40, 0, 0, 1, {{5, 1.f}}, 0, 3, 0};

Batch chunk(int start, int count) {
  Batch made{Ids(count), {count}, {start}, {0}, {0}, {count}, {}, {}};
  for (int i = 0; i < count; ++i) made.tokens[i] = (start + i) * 37 % kVocabulary;
  const auto edit = [&](int group, int index, int block) {
    made.edits.insert(made.edits.end(), {0, group, index, block});
  };
  for (int i = 0; i < 2 * kBlocks; ++i) edit(i % 2, i / 2, kBlocks - 1 - i / 2);
  if (start) edit(2, start - 1, 0);
  edit(2, start, 1);  // a snapshot
  edit(2, start + count - 1, 0);
  return made;
}

struct Answer {
  Floats logits, logprobs;
  bool operator==(const Answer& o) const { return logits == o.logits && logprobs == o.logprobs; }
};

// In chunks of 1, 2, 3, ... tokens, which reaches every height of tile; or else in one.
Answer run(Program& program, bool chunked) {
  Answer output;
  program.slots.open(0, kSampling, 7, {});
  for (int start = 0, size = chunked ? 1 : kTokens; start < kTokens; start += size++) {
    const Outcome outcome = program.step(chunk(start, std::min(size, kTokens - start)), true);
    output.logits.insert(output.logits.end(), outcome.floats.begin(), outcome.floats.end());
    for (const Pick& pick : outcome.picks) output.logprobs.push_back(pick.logprob);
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
    Batch b = chunk(rng() % 300, 1 + rng() % 5);
    Sampling s = kSampling;
    Ids history(b.starts[0], 3);
    const int32_t edge = edges[rng() % std::size(edges)];
    const float value = odd[rng() % std::size(odd)];
    s.frequency_penalty = trial % 2;
    const std::function<void()> changes[] = {
        [&] { b.starts[0] = edge; },
        [&] { b.lengths[0] = edge; },
        [&] { b.slots[0] = edge; },
        [&] { b.tokens[0] = edge; },
        [&] { b.tokens.resize(rng() % 3); },
        [&] { b.edits[rng() % b.edits.size()] = edge; },
        [&] { b.edits.resize(rng() % b.edits.size()); },
        [&] { b.scored[0] = edge, b.sampled[0] = rng() % 2; },
        [&] { b.sampled.resize(rng() % 3, edge); },
        [&] { history.assign(history.size() + rng() % 2, edge); },
        [&] { b.masks = {{rng() % 2 ? edge : 0, std::string(17 + rng() % 3, char(edge))}}; },
        [&] { s.logit_bias = {{edge, value}}; },
        [&] { s.temperature = value; },
        [&] { s.top_p = s.min_p = value; },
        [&] { s.repetition_penalty = value; },
        [&] { s.top_k = s.logprobs = s.prompt_length = edge; },
    };
    changes[rng() % std::size(changes)]();
    try {
      program.slots.open(0, s, trial, history);
      const Outcome outcome = program.step(b);
      for (const Pick& pick : outcome.picks)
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
  for (const auto& name : supported_isas()) sets[name] = &Device(name, 1, false).kernels;
  if (sets.count("avx512")) sets["paired"] = &Device("avx512", 1, true).kernels;
#ifdef CHAIRLIFT_EMULATE
  sets["avx512"] = &avx512::kKernels;
  sets["paired"] = &avx512::kPairedKernels;
  sets["avx512_bf16"] = &avx512_bf16::kKernels;
  sets["avx-vnni"] = &avx_vnni::kKernels;
#endif
  int failures = 0;
  const auto expect = [&](bool holds, const std::string& what) {
    std::printf("%s: %s\n", holds ? "ok" : "FAILED", what.c_str());
    failures += !holds;
  };
  for (int i = 1; i < argc; ++i) expect(sets.count(argv[i]), std::string(argv[i]) + " is there");

  const std::tuple<const char*, Format, float> formats[] = {
      {"float32", Format::kFloat32, 1e-3f}, {"bf16", Format::kBf16, 0.1f},
      {"int8", Format::kInt8, 0.f},         {"int7", Format::kInt7, 0.f},
      {"int5", Format::kInt5, 0.f},         {"int4", Format::kInt4, 0.f}};
  for (const auto& [precision, format, tolerance] : formats) {
    const Answer portable = run(*build(*sets["portable"], 1, format), false);
    for (const auto& [isa, kernels] : sets) {
      const Answer whole = run(*build(*kernels, 1, format), false);
      const auto program = build(*kernels, 3, format);
      const std::string name = isa + " " + precision;
      expect(tolerance ? distance(whole.logits, portable.logits) < tolerance : whole == portable,
             name + " agrees with the portable kernels");
      expect(run(*program, true) == whole, name + " is the same in chunks on three threads");
      if (format == Format::kInt8) expect(survives_nonsense(*program), name + " survives nonsense");
    }
  }
  for (Coding coding : {Coding{8, 32}, {4, 32, true, true}, {6, 16, false, true}, {3, 16}}) {
    for (int code = 0; code < 16; ++code) coding.levels[code] = code - (1 << (coding.bits - 1));
    const Floats portable = embed_texts(*build_encoder(*sets["portable"], 1, coding), false);
    for (const auto& [isa, kernels] : sets)
      expect(portable[0] != 0 && embed_texts(*build_encoder(*kernels, 3, coding), true) == portable,
             isa + " encodes as the portable kernels do with " + std::to_string(coding.bits) +
                 " bits");
  }
  return failures != 0;
}
