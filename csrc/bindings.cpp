#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/operands.h"
#include "program.h"
#include "rates.h"
#include "require.h"
#include "statistics.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace chairlift;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void fill(Matrix& matrix, Source source, Bytes rows, int first, bool alternate,
          const Feedback* feedback) {
  require(rows.shape(1) == matrix.row_bytes(source) && rows.shape(0) <= size_t(matrix.outputs),
          "the rows do not fit the matrix");
  nb::gil_scoped_release released;
  matrix.fill(source, reinterpret_cast<const char*>(rows.data()), first, rows.shape(0), alternate,
              feedback);
}

using Rows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// NumPy takes the values over.
template <class T>
nb::object to_array(std::vector<T> values, std::initializer_list<size_t> shape) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::ndarray<nb::numpy, T>(kept->data(), shape, owner).cast();
}

void balance(Matrix& matrix, Rows gains) {
  require(gains.shape(0) == size_t(matrix.parts) && gains.shape(1) == size_t(matrix.inputs),
          "the gains do not fit the matrix");
  matrix.balance(gains.data());
}

void make_feedback(Feedback* place, const Matrix& matrix, Rows rows, float damping) {
  require(rows.shape(1) == size_t(matrix.inputs) && rows.shape(0) <= 1 << 20,
          "the rows do not fit the matrix");
  nb::gil_scoped_release released;
  new (place) Feedback(matrix, rows.data(), rows.shape(0), damping);
}

nb::object squares(Device& device, Source source, Bytes rows) {
  const size_t width = rows.shape(1) / (source == Source::kFloat32 ? 4 : 2);
  const char* data = reinterpret_cast<const char*>(rows.data());
  return to_array(column_squares(device, source, data, rows.shape(0), width), {width});
}

nb::object read_input(Program& program, const Input& input) {
  const DefaultArithmetic arithmetic;
  const Reader in(program.workspace, input);
  const size_t rows = program.workspace.rows.size(), width = in.width;
  program.workspace.make_room();
  Floats values(rows * width);
  for (size_t r = 0; r < rows; ++r) std::copy_n(in.row(r, 0), width, &values[r * width]);
  return to_array(std::move(values), {rows, width});
}

nb::list read_gated(Program& program, Input input, int routes, int count, Stacked gate_up,
                    Activation gate) {
  const DefaultArithmetic arithmetic;
  program.workspace.make_room();
  nb::list arrays;
  for (Floats& values : gated_values(program.workspace, input, routes, count, gate_up, gate)) {
    const size_t width = gate_up.matrix->outputs / count / 2, rows = values.size() / width;
    arrays.append(to_array(std::move(values), {rows, width}));
  }
  return arrays;
}

// The rows may lie apart, as some columns of a wider table do. The program keeps them alive.
using Stored = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;

void record_lookup(Program& program, Source source, Stored rows, bool leads, float scale, int out,
                   Index index) {
  const size_t width = program.workspace.buffer(out).width;
  require(rows.stride(0) > 0 && rows.stride(1) == 1 &&
              rows.shape(1) == width * (source == Source::kFloat32 ? 4 : 2),
          "the rows do not fit the buffer");
  const StoredTable table{source, reinterpret_cast<const char*>(rows.data()), rows.shape(0),
                          size_t(rows.stride(0))};
  program.record([rows, op = lookup(program.workspace, table, leads, scale, out, index)] { op(); });
}

using Packed = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void make_coding(Coding* place, int bits, std::vector<int8_t> levels, int group, bool has_offsets,
                 bool whole_factors) {
  new (place) Coding{bits, group, has_offsets, whole_factors};
  std::copy_n(levels.begin(), std::min(levels.size(), std::size(place->levels)), place->levels);
}

void make_up(Adapters::Up* place, Packed lines, Ids firsts, bool bf16) {
  new (place) Adapters::Up{std::vector<Line>(lines.size() / kLine), std::move(firsts), bf16};
  std::memcpy(place->lines.data(), lines.data(), place->lines.size() * kLine);
}

using Masks = std::vector<std::pair<int, nb::bytes>>;
using Features = std::vector<std::tuple<int, Rows, int, int>>;
using Places =
    std::vector<std::pair<int, nb::ndarray<const int32_t, nb::shape<-1, 3>, nb::device::cpu>>>;

void make_batch(Batch* place, Ids tokens, Ids lengths, Ids starts, Ids slots, Ids scored,
                Ids sampled, Ids edits, const Masks& masks, const Features& features,
                const Places& coordinates) {
  new (place) Batch{std::move(tokens), std::move(lengths), std::move(starts), std::move(slots),
                    std::move(scored), std::move(sampled), std::move(edits),  {}};
  for (const auto& [output, mask] : masks)
    place->masks.emplace_back(output, std::string(mask.c_str(), mask.size()));
  for (const auto& [first, rows, stand_in, last_seen] : features) {
    require(rows.shape(0) <= 1 << 20 && rows.shape(1) <= 1 << 22, "the features are too many");
    place->features.push_back({first, int(rows.shape(0)), int(rows.shape(1)),
                               Floats(rows.data(), rows.data() + rows.size()), stand_in,
                               last_seen});
  }
  for (const auto& [first, rows] : coordinates) {
    auto& own = place->coordinates.emplace_back(first, rows.shape(0)).second;
    for (size_t r = 0; r < own.size(); ++r) own[r] = {rows(r, 0), rows(r, 1), rows(r, 2)};
  }
}

// Runs a step or a part of one without the GIL. None if the step is unfinished.
template <class Run>
nb::object run_step(const Run& run) {
  std::optional<Outcome> finished;
  {
    nb::gil_scoped_release released;
    finished = run();
  }
  if (!finished) return nb::none();
  Outcome& outcome = *finished;
  nb::list picks;
  for (const Pick& pick : outcome.picks)
    picks.append(nb::make_tuple(pick.token, pick.logprob, pick.top));
  Floats& floats = outcome.floats;
  const size_t count = floats.size();
  const nb::object array = count ? to_array(std::move(floats), {count}) : nb::none();
  return nb::make_tuple(picks, outcome.experts_touched, array);
}

nb::object step(Program& program, const Batch& batch, double budget, bool keep_logits) {
  return run_step([&] {
    program.begin(batch, keep_logits);
    return program.resume(budget);
  });
}

nb::object resume(Program& program, double budget) {
  return run_step([&] { return program.resume(budget); });
}

nb::object band(Program& program, const Batch& batch, size_t first, size_t end) {
  return run_step([&] { return program.band(batch, first, end); });
}

// A method that appends an op to a program.
template <class... Arguments>
auto recording(Op (*make)(Workspace&, Arguments...)) {
  return [make](Program& program, Arguments... arguments) {
    program.record(make(program.workspace, std::move(arguments)...));
  };
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine that is never closed lives until the interpreter ends
  m.attr("BLOCK") = kBlock;
  m.attr("LINE") = kLine;
  m.attr("STRIP") = kStrip;
  m.def("supported_isas", supported_isas);
  m.def("head_block_bytes", head_block_bytes, "head_dim"_a, "format"_a);
  m.def("conv_state_bytes", conv_state_bytes, "channels"_a, "taps"_a);
  m.def("delta_state_bytes", delta_state_bytes, "heads"_a, "key_dim"_a, "value_dim"_a);
  m.def("discard",
        [](nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu> pool, size_t block) {
          require(block < pool.shape(0), "no such block");
          discard(reinterpret_cast<char*>(pool.data()), pool.shape(0), pool.shape(1), block);
        });

  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("bf16", Format::kBf16)
      .value("int8", Format::kInt8)
      .value("int7", Format::kInt7)
      .value("int6", Format::kInt6)
      .value("int5", Format::kInt5)
      .value("int4", Format::kInt4)
      .value("coded", Format::kCoded);
  nb::enum_<KvFormat>(m, "KvFormat")
      .value("float32", KvFormat::kFloat32)
      .value("int16", KvFormat::kInt16)
      .value("int8", KvFormat::kInt8);
  nb::enum_<Source>(m, "Source")
      .value("F32", Source::kFloat32)
      .value("BF16", Source::kBf16)
      .value("F16", Source::kFloat16)
      .value("packed", Source::kPacked);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("erf_gelu", Activation::kErfGelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("tanh", Activation::kTanh)
      .value("clamped", Activation::kClamped);

  nb::enum_<Index>(m, "Index")
      .value("token", Index::kToken)
      .value("position", Index::kPosition)
      .value("part", Index::kPart);
  nb::enum_<Pooling>(m, "Pooling")
      .value("last", Pooling::kLast)
      .value("first", Pooling::kFirst)
      .value("mean", Pooling::kMean)
      .value("max", Pooling::kMax);

  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int, bool>(), "isa"_a, "threads"_a,
           "paired"_a = gains_from_pairs());
  m.def("column_squares", squares, "device"_a, "source"_a, "rows"_a);
  m.def("read_rate", read_rate, "device"_a);
  m.def("multiply_rate", multiply_rate, "device"_a, "format"_a);
  nb::class_<Arena>(m, "Arena")
      .def(nb::init<size_t>(), "bytes"_a)
      .def("__init__",
           [](Arena* place, Packed packed) {
             new (place) Arena(reinterpret_cast<const char*>(packed.data()), packed.size(),
                               std::make_shared<Packed>(packed));
           })
      .def(
          "take",
          [](Arena& arena, size_t bytes) {
            return nb::ndarray<nb::numpy, uint8_t>(arena.take(bytes), {bytes});
          },
          nb::rv_policy::reference_internal)
      .def_prop_ro("packed", [](const Arena& arena) { return bool(arena.owner); })
      .def_prop_ro(
          "contents",
          [](const Arena& arena) {
            return nb::ndarray<nb::numpy, const uint8_t>(arena.data, {arena.used});
          },
          nb::rv_policy::reference_internal);
  nb::class_<Coding>(m, "Coding")
      .def(nb::init<>())
      .def("__init__", make_coding, "bits"_a, "levels"_a, "group"_a, "has_offsets"_a,
           "whole_factors"_a);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Device>, std::shared_ptr<Arena>, Format, int, int, Coding,
                    int>(),
           "device"_a, "arena"_a, "format"_a, "outputs"_a, "inputs"_a, "coding"_a = Coding{},
           "parts"_a = 0)
      .def_static("bytes", Matrix::bytes, "format"_a, "outputs"_a, "inputs"_a,
                  "coding"_a = Coding{}, "parts"_a = 0)
      .def("balance", balance, "gains"_a)
      .def("fill", fill, "source"_a, "rows"_a, "first"_a, "alternate"_a = false,
           "feedback"_a = nb::none());
  nb::class_<Feedback>(m, "Feedback")
      .def("__init__", make_feedback, "matrix"_a, "rows"_a, "damping"_a);

  nb::class_<NormWeights>(m, "NormWeights")
      .def(nb::init<Floats, float, Floats>(), "gain"_a, "epsilon"_a, "bias"_a = Floats{});
  nb::class_<Input>(m, "Input")
      .def(nb::init<int, NormWeights, int, int, Activation>(), "buffer"_a, "norm"_a = NormWeights{},
           "column"_a = 0, "width"_a = 0, "activation"_a = Activation::kNone);
  nb::class_<Output>(m, "Output")
      .def(nb::init<int, int, float>(), "buffer"_a, "base"_a = -1, "scale"_a = 1.f);
  nb::class_<Pool>(m, "Pool").def(nb::init<int, size_t, int, bool>(), "blocks"_a, "block_bytes"_a,
                                  "window"_a = 0, "recurrent"_a = false);
  nb::class_<Place>(m, "Place").def(nb::init<int, size_t>(), "group"_a, "offset"_a);
  nb::class_<KvLayer>(m, "KvLayer")
      .def(nb::init<Place, KvFormat, int, int, int, bool, int, bool>(), "place"_a, "format"_a,
           "heads"_a, "head_dim"_a, "rope"_a, "causal"_a = true, "reach"_a = kMaxPosition,
           "two_way"_a = false);
  nb::class_<Router>(m, "Router")
      .def(nb::init<Floats, bool, bool, Floats, Floats, Floats>(), "weights"_a, "renormalise"_a,
           "sigmoid"_a = false, "bias"_a = Floats{}, "preference"_a = Floats{},
           "scales"_a = Floats{});
  nb::class_<Stacked>(m, "Stacked")
      .def(nb::init<Weights, Floats>(), "matrix"_a, "bias"_a = Floats{});
  nb::class_<Adapters::Up>(m, "Up").def("__init__", make_up, "lines"_a, "firsts"_a, "bf16"_a);
  nb::class_<Adapters>(m, "Adapters")
      .def(nb::init<Ids, Weights, int, std::vector<Adapters::Up>>(), "places"_a, "down"_a, "rank"_a,
           "up"_a);
  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<float, float, float, int, float, float, float,
                    std::vector<std::pair<int32_t, float>>, int, int, int,
                    decltype(Sampling::sequence_bias)>(),
           "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "presence_penalty"_a,
           "frequency_penalty"_a, "repetition_penalty"_a, "logit_bias"_a, "prompt_length"_a,
           "logprobs"_a, "prompt_logprobs"_a, "sequence_bias"_a = nb::list());
  nb::class_<Batch>(m, "Batch")
      .def("__init__", make_batch, "tokens"_a, "lengths"_a, "starts"_a, "slots"_a, "scored"_a,
           "sampled"_a, "edits"_a, "masks"_a, "features"_a = nb::list(),
           "coordinates"_a = nb::list());

  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Device>, int, std::vector<Pool>>(), "device"_a, "vocabulary"_a,
           "pools"_a)
      .def("buffer", [](Program& p, int width) { return p.workspace.add_buffer(width); })
      .def("keep", [](Program& p, int buffer, int rows) { p.workspace.keep(buffer, rows); })
      .def(
          "rope",
          [](Program& p, Floats frequencies, float amplitude, Ids axes) {
            return p.workspace.add_rope(std::move(frequencies), amplitude, std::move(axes));
          },
          "frequencies"_a, "amplitude"_a, "axes"_a = Ids{})
      .def("embed", recording(embed), "table"_a, "column"_a, "scale"_a, "out"_a,
           "index"_a = Index::kToken)
      .def("lookup", record_lookup, "source"_a, "rows"_a, "leads"_a, "scale"_a, "out"_a,
           "index"_a = Index::kToken)
      .def("linear", recording(linear), "input"_a, "matrix"_a, "bias"_a, "gate"_a, "output"_a,
           "adapters"_a = nb::none())
      .def("elementwise", recording(elementwise), "input"_a, "activation"_a, "factor"_a.none(),
           "output"_a)
      .def("attention", recording(attention), "queries"_a, "keys_and_values"_a.none(), "layer"_a,
           "scale"_a, "sinks"_a, "out"_a, "biases"_a = Floats{})
      .def("convolution", recording(convolution))
      .def("delta_rule", recording(delta_rule))
      .def("route", recording(route))
      .def("experts", recording(experts))
      .def("keep_output_rows", recording(keep_output_rows))
      .def("logits", recording(logits))
      .def("pool_rows", recording(pool_rows))
      .def("features", recording(features), "input"_a.none(), "column"_a, "adds"_a, "out"_a)
      .def("merge_rows", recording(merge_rows))
      .def("merge", recording(merge))
      .def("concat", recording(concat))
      .def("clamp", recording(clamp))
      .def("store_kv", recording(store_kv))
      .def("vectors", recording(vectors))
      .def("open",
           [](Program& p, int slot, const Sampling& sampling, uint64_t seed, Ids tokens,
              int adapter, int boundary) {
             p.slots.open(slot, sampling, seed, std::move(tokens), adapter, boundary);
           })
      .def("step", step, "batch"_a, "budget"_a = HUGE_VAL, "keep_logits"_a = false)
      .def("band", band, "batch"_a, "first"_a, "end"_a)
      .def("resume", resume, "budget"_a)
      .def("begin", &Program::begin, "batch"_a, "keep_logits"_a = false,
           nb::call_guard<nb::gil_scoped_release>())
      .def("catch_up", &Program::catch_up, nb::call_guard<nb::gil_scoped_release>())
      .def("read", read_input)
      .def("read_gated", read_gated)
      .def("interrupt", &Program::interrupt)
      .def_ro("seconds", &Program::seconds)
      .def_ro("tasks", &Program::tasks)
      .def(
          "cache",
          [](Program& p, size_t group) {
            const Pages& cache = p.workspace.caches.at(group);
            return nb::ndarray<nb::numpy, uint8_t>(cache.data(), {cache.size()});
          },
          nb::rv_policy::reference_internal);
}
