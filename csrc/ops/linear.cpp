// A matrix product, to which each row's own adapter may add a term of low rank.
#include "../require.h"
#include "product.h"

namespace chairlift {
namespace {

struct Linear {
  Workspace& space;
  Reader in;
  Weights matrix;
  Floats bias;
  Activation gate;
  Writer out;
  std::shared_ptr<const Adapters> adapters;
  std::vector<LowRank> terms;  // one for each of the matrices in `adapters`

  void operator()() const {
    const int rows = space.rows.size();
    const std::vector<AdaptedRow> adapted = adapters ? reduce() : std::vector<AdaptedRow>();
    if (adapted.empty() || adapters->down->format != matrix->format || matrix->parts)
      prepare_rows(in, *matrix, 0, rows);
    multiply(space,
             {*matrix, matrix->outputs, or_null(bias), gate, out.scale,
              out.base ? out.base->row(0) : nullptr, out.buffer.row(0), out.buffer.stride,
              adapted.empty() ? nullptr : adapted.data()},
             {{0, 0, rows}});
  }

  // Takes each run of rows with one adapter down to that one's few values. Empty if none has any.
  std::vector<AdaptedRow> reduce() const {
    const int rows = space.rows.size(), stride = round_up(adapters->rank, kStrip);
    space.temporary.reserve(size_t(rows) * stride * sizeof(float));
    float* values = reinterpret_cast<float*>(space.temporary.data());
    std::vector<AdaptedRow> adapted(rows);
    std::vector<Group> runs;
    for (int r = 0; r < rows; ++r) {
      const size_t adapter = space.rows[r].slot->adapter;
      const int own = adapter < adapters->places.size() ? adapters->places[adapter] : -1;
      if (own < 0) continue;
      adapted[r] = {&terms[own], values + size_t(r) * stride};
      if (!r || adapted[r - 1].term != adapted[r].term) runs.push_back({own * stride, r, 0});
      ++runs.back().rows;
    }
    if (runs.empty()) return {};
    prepare_rows(in, *adapters->down, 0, rows);
    multiply(space,
             {*adapters->down, adapters->rank, nullptr, Activation::kNone, 1, nullptr, values,
              size_t(stride)},
             runs);
    return adapted;
  }
};

std::vector<LowRank> terms_of(const Adapters& adapters, const Matrix& matrix) {
  const int count = adapters.up.size();
  const int rows = round_up(adapters.down->outputs, kStrip);
  require(adapters.rank > 0 && adapters.rank <= rows &&
              rows == int64_t{count} * round_up(adapters.rank, kStrip),
          "each adapter's rows start a strip");
  require(!adapters.down->parts, "an adapter is not balanced");
  for (int place : adapters.places) require(place < count, "no such adapter");
  const size_t panels = round_up(matrix.outputs, kStrip) / kPanel;
  std::vector<LowRank> terms;
  for (const auto& [lines, firsts, bf16] : adapters.up) {
    const int steps = lines.size() / panels;
    require(firsts.size() == panels && lines.size() == steps * panels,
            "an adapter does not fit the matrix");
    for (int first : firsts)
      require(first >= 0 && first <= adapters.rank - steps * (1 + bf16),
              "an adapter takes values that it lacks");
    terms.push_back({reinterpret_cast<const char*>(lines.data()), firsts.data(), steps, bf16});
  }
  return terms;
}

}  // namespace

Op linear(Workspace& space, Input input, Weights matrix, Floats bias, Activation gate,
          Output output, std::shared_ptr<Adapters> adapters) {
  const Reader in(space, input);
  const Writer out(space, output);
  check_matrix(space, matrix, in.width);
  const int width = out.buffer.width;
  require(matrix->outputs == (gate == Activation::kNone ? width : round_up(2 * width, kStrip)),
          "the matrix does not fit its output");
  if (adapters) check_matrix(space, adapters->down, in.width);
  return Linear{
      space, in,  matrix,   padded(std::move(bias), matrix->outputs),
      gate,  out, adapters, adapters ? terms_of(*adapters, *matrix) : std::vector<LowRank>()};
}

}  // namespace chairlift
