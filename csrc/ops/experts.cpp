// Mixtures of experts. Rows are grouped by expert, so that a step reads each expert at most once.
//
// Activations are quantised row by row, and a row adds up its experts in ascending order, so the
// company that it keeps in a group cannot change a bit of its result.
#include <cstring>
#include <limits>
#include <numeric>

#include "../require.h"
#include "product.h"

namespace chairlift {
namespace {

constexpr int kMaxExperts = 1024;
constexpr int kMaxPairs = 8192;  // of a row and an expert at one time, which bounds the memory

// Ties go to the lower index. Scores that are NaN still give k distinct experts.
void choose(const Kernels& kernels, const Router& router, float* scores, int count, int k,
            float* out) {
  const int whole = round_up(count, kPanel);
  for (int e = 0; !router.bias.empty() && e < count; ++e) scores[e] += router.bias[e];
  std::fill(scores + count, scores + whole, -std::numeric_limits<float>::infinity());
  if (router.sigmoid) kernels.activate(Activation::kSigmoid, scores, count);
  const auto merit = [&](int e) {
    return scores[e] + (router.preference.empty() ? 0 : router.preference[e]);
  };
  int chosen[kMaxExperts], found = 0;
  for (int expert = 0; expert < count; ++expert) {
    int place = found;
    for (; place > 0 && merit(expert) > merit(chosen[place - 1]); --place)
      chosen[place] = chosen[place - 1];
    chosen[place] = expert;
    found = std::min(found + 1, k);
  }
  float total =
      router.sigmoid ? 1 : kernels.exponentiate(scores, whole, scores[chosen[0]], 1.f, scores);
  std::sort(chosen, chosen + k);
  if (router.renormalise)
    total = std::accumulate(chosen, chosen + k, router.sigmoid ? 1e-6f : 0.f,
                            [&](float sum, int expert) { return sum + scores[expert]; });
  for (int i = 0; i < k; ++i) {
    out[i] = chosen[i];
    out[k + i] = scores[chosen[i]] / total * (router.scales.empty() ? 1 : router.scales[chosen[i]]);
  }
}

// The first half of a mixture: each pair of a row and one of its experts, up to its gated values.
struct Gating {
  Workspace& space;
  Reader in;
  const Buffer& routes;
  int count;
  Weights gate_up;
  Floats bias;
  Activation gate;

  // A counting sort of the pairs of some rows, by expert.
  struct Sorted {
    int first;
    std::vector<Group> groups;
    std::vector<int> experts, places;  // for each pair
  };

  Gating(Workspace& space, Input input, int routes, int count, Stacked stacked, Activation gate)
      : space(space),
        in(space, input),
        routes(space.buffer(routes)),
        count(count),
        gate_up(stacked.matrix),
        gate(gate) {
    check_matrix(space, gate_up, in.width);
    require(
        count > 0 && count <= kMaxExperts && this->routes.width > 1 && gate != Activation::kNone,
        "a mixture has routes, an activation, and 1,024 experts at most");
    require(gate_up->outputs % (count * kStrip) == 0, "the matrices do not fit the experts");
    bias = padded(stacked.bias, gate_up->outputs);
  }

  int top_k() const { return routes.width / 2; }

  // Calls work(sorted) for as many rows at a time as memory allows.
  template <class Work>
  void each_band(Work work) const {
    const int rows = space.rows.size(), most = std::max(kMaxPairs / top_k(), 1);
    for (int first = 0; first < rows; first += most)
      work(sort(first, std::min(most, rows - first)));
  }

  Sorted sort(int first, int rows) const {
    Sorted sorted{first, std::vector<Group>(count), {}, {}};
    auto& [top, groups, experts, places] = sorted;
    for (int r = first; r < first + rows; ++r) {
      for (int i = 0; i < top_k(); ++i) {
        const float expert = routes.row(r)[i];
        require(expert >= 0 && expert < count, "a route names no expert");
        experts.push_back(expert);
        places.push_back(groups[experts.back()].rows++);
      }
    }
    for (int e = 1; e < count; ++e)
      groups[e].first_row = groups[e - 1].first_row + groups[e - 1].rows;
    for (size_t pair = 0; pair < places.size(); ++pair)
      places[pair] += groups[experts[pair]].first_row;
    return sorted;
  }

  void multiply_groups(const Matrix& matrix, const Floats& biases, Activation activation,
                       std::vector<Group> groups, float* results, size_t stride) const {
    const int outputs = round_up(matrix.outputs, kStrip) / count;
    for (int e = 0; e < count; ++e) groups[e].first_output = e * outputs;
    multiply(space, {matrix, outputs, or_null(biases), activation, 1, nullptr, results, stride},
             groups);
  }

  // Returns a row for each pair, in the order of their places.
  float* run(const Sorted& sorted, size_t stride) const {
    const std::vector<int>& places = sorted.places;
    const int pairs = places.size(), k = top_k();
    space.temporary.reserve(pairs * stride * sizeof(float));
    float* results = reinterpret_cast<float*>(space.temporary.data());
    const Prepared prepared = reserve_prepared(space, *gate_up, pairs);
    const int runs = prepared_runs(gate_up->format, gate_up->inputs);
    space.each_row(pairs / k, [&](int r, int thread) {
      const Prepared row = from_row(prepared, places[r * k]);
      gate_up->prepare(in.row(sorted.first + r, thread), row);
      for (int i = 1; i < k; ++i) {
        char* copy = from_row(prepared, places[r * k + i]).first;
        for (size_t at = 0; at < runs * row.run_stride; at += row.run_stride)
          std::memcpy(copy + at, row.first + at, row.row_stride);
      }
    });
    multiply_groups(*gate_up, bias, gate, sorted.groups, results, stride);
    return results;
  }
};

struct Experts {
  Workspace& space;
  Gating gating;
  Weights down;
  Floats bias;
  Writer out;

  void operator()() const {
    std::vector<bool> touched(gating.count);
    gating.each_band([&](const Gating::Sorted& sorted) {
      for (int expert : sorted.experts) touched[expert] = true;
      run(sorted);
    });
    space.outcome.experts_touched += std::count(touched.begin(), touched.end(), true);
  }

  void run(const Gating::Sorted& sorted) const {
    const std::vector<int>& places = sorted.places;
    const int pairs = places.size(), k = gating.top_k(), inner = down->inputs;
    const int width = out.buffer.width;
    const size_t stride = Buffer(std::max(inner, width)).stride;
    float* results = gating.run(sorted, stride);

    const Prepared prepared = reserve_prepared(space, *down, pairs);
    std::vector<int> experts(pairs);
    for (int pair = 0; pair < pairs; ++pair) experts[places[pair]] = sorted.experts[pair];
    space.each_row(pairs, [&](int place, int) {
      float* row = results + place * stride;
      std::fill(row + inner, row + round_up(inner, kStrip), 0.f);
      down->prepare(row, from_row(prepared, place), experts[place] * round_up(width, kStrip));
    });
    gating.multiply_groups(*down, bias, Activation::kNone, sorted.groups, results, stride);

    space.each_row(pairs / k, [&](int r, int thread) {
      float* sum = space.scratch(thread);
      std::fill_n(sum, width, 0.f);
      for (int i = 0; i < k; ++i) {
        const float* result = results + places[r * k + i] * stride;
        const float weight = gating.routes.row(sorted.first + r)[k + i];
        for (int column = 0; column < width; ++column) sum[column] += result[column] * weight;
      }
      out.write(sorted.first + r, sum);
    });
  }
};

}  // namespace

Op route(Workspace& space, Input input, Router router, int out) {
  const Reader in(space, input);
  const Buffer& routes = space.buffer(out);
  const Floats given = std::move(router.weights);
  const size_t width = in.width, whole = round_up(width, kStrip);
  require(given.size() % width == 0 && given.size() / width <= kMaxExperts,
          "a router has a row for each expert, 1,024 at most");
  const int count = given.size() / width, k = routes.width / 2;
  require(routes.width == 2 * k && k <= count, "a route holds k of the experts, and k weights");
  require(router.sigmoid || router.preference.empty(), "only a sigmoid router has preferences");
  for (Floats* each : {&router.bias, &router.preference, &router.scales})
    *each = padded(*each, count);
  const auto weights = std::make_shared<Floats>(count * whole);
  for (int e = 0; e < count; ++e) std::copy_n(&given[e * width], width, &(*weights)[e * whole]);
  return [=, &space, &routes] {
    const int rows = space.rows.size(),
              each = std::clamp(rows * count / space.threads.size(), 1, 16);
    const int bands = ceil_div(count, each);
    const size_t stride = round_up(count, kPanel);
    space.temporary.reserve(rows * stride * sizeof(float));
    float* scores = reinterpret_cast<float*>(space.temporary.data());
    space.threads.run(rows * bands, [&](int task, int thread) {
      const int r = task / bands, top = task % bands * each;
      const float* row = in.row(r, thread);
      for (int e = top; e < std::min(count, top + each); ++e)
        scores[r * stride + e] = space.kernels.dot(row, &(*weights)[e * whole], whole);
    });
    space.each_row(rows, [&](int r, int) {
      choose(space.kernels, router, scores + r * stride, count, k, routes.row(r));
    });
  };
}

Op experts(Workspace& space, Input input, int routes, int count, Stacked first, Activation gate,
           Stacked second, Output output) {
  const Gating gating(space, input, routes, count, first, gate);
  const Writer out(space, output);
  const Weights& down = second.matrix;
  check_matrix(space, down, down ? down->inputs : 0, count);
  require(
      first.matrix->outputs == count * round_up(2 * down->inputs, kStrip) &&
          round_up(down->outputs, kStrip) == int64_t{count} * round_up(out.buffer.width, kStrip),
      "the matrices do not fit the experts");
  return Experts{space, gating, down, padded(second.bias, down->outputs), out};
}

std::vector<Floats> gated_values(Workspace& space, Input input, int routes, int count,
                                 Stacked gate_up, Activation gate) {
  const Gating gating(space, input, routes, count, gate_up, gate);
  const int width = gate_up.matrix->outputs / count / 2;
  std::vector<Floats> values(count);
  gating.each_band([&](const Gating::Sorted& sorted) {
    const float* row = gating.run(sorted, width);
    for (int e = 0; e < count; row += size_t(sorted.groups[e++].rows) * width)
      values[e].insert(values[e].end(), row, row + size_t(sorted.groups[e].rows) * width);
  });
  return values;
}

}  // namespace chairlift
