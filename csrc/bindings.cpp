#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "rates.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace chairlift;

namespace {

using Floats = std::vector<float>;
using Ids = std::vector<int32_t>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void fill(Matrix& matrix, Source source, Bytes rows, int first, bool alternate) {
  require(rows.shape(1) == size_t(matrix.inputs) * (source == Source::kFloat32 ? 4 : 2) &&
              rows.shape(0) <= size_t(matrix.outputs),
          "the rows do not fit the matrix");
  nb::gil_scoped_release released;
  matrix.fill(source, reinterpret_cast<const char*>(rows.data()), first, rows.shape(0), alternate);
}

void make_segment(Segment* place, Ids tokens, int start, Ids blocks, const Sampling& sampling,
                  Ids targets, Floats uniforms, Ids earlier, const std::vector<nb::bytes>& masks) {
  new (place) Segment{std::move(tokens),  start,
                      std::move(blocks),  sampling,
                      std::move(targets), std::move(uniforms),
                      std::move(earlier), {}};
  for (const auto& mask : masks) place->masks.emplace_back(mask.c_str(), mask.size());
}

nb::list step(Program& program, const std::vector<Segment>& segments) {
  std::vector<std::vector<Pick>> picks;
  {
    nb::gil_scoped_release released;
    picks = program.step(segments);
  }
  nb::list all;
  for (const auto& segment : picks) {
    nb::list own;
    for (const Pick& pick : segment) own.append(nb::make_tuple(pick.token, pick.logprob, pick.top));
    all.append(own);
  }
  return all;
}

auto logits(Program& program, const std::vector<Segment>& segments) {
  Floats values;
  {
    nb::gil_scoped_release released;
    program.step(segments, &values);
  }
  const size_t width = program.vocabulary();
  return nb::ndarray<nb::numpy, float>(values.data(), {values.size() / width, width}).cast();
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine that is never closed lives until the interpreter ends
  m.attr("BLOCK") = kBlock;
  m.attr("STRIP") = kStrip;
  m.def("supported_isas", supported_isas);

  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("bf16", Format::kBf16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4);
  nb::enum_<Source>(m, "Source")
      .value("F32", Source::kFloat32)
      .value("BF16", Source::kBf16)
      .value("F16", Source::kFloat16);
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::kStore)
      .value("add", Epilogue::kAdd)
      .value("silu", Epilogue::kSiluGate)
      .value("gelu", Epilogue::kGeluGate);

  nb::class_<Device>(m, "Device").def(nb::init<const std::string&, int>(), "isa"_a, "threads"_a);
  m.def("read_rate", read_rate, "device"_a);
  m.def("multiply_rate", multiply_rate, "device"_a, "format"_a);
  nb::class_<Arena>(m, "Arena").def(nb::init<size_t>(), "bytes"_a);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Device>, std::shared_ptr<Arena>, Format, int, int>(),
           "device"_a, "arena"_a, "format"_a, "outputs"_a, "inputs"_a)
      .def_static("bytes", Matrix::bytes, "format"_a, "outputs"_a, "inputs"_a)
      .def("fill", fill, "source"_a, "rows"_a, "first"_a, "alternate"_a = false);

  nb::class_<Shape>(m, "Shape")
      .def(nb::init<int, int, int, int, float, bool>(), "layers"_a, "heads"_a, "kv_heads"_a,
           "head_dim"_a, "epsilon"_a, "quantised_cache"_a)
      .def_prop_ro("block_bytes", &Shape::block_bytes);
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<std::shared_ptr<Matrix>, Floats, Floats, Epilogue>(), "matrix"_a, "gain"_a,
           "bias"_a, "epilogue"_a);
  nb::class_<Attention>(m, "Attention")
      .def(nb::init<int, Floats, Floats, int, float>(), "rope"_a, "query_gain"_a, "key_gain"_a,
           "window"_a, "scale"_a);
  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<float, float, float, int, float, float, float,
                    std::vector<std::pair<int32_t, float>>, int, int, int>(),
           "temperature"_a, "top_p"_a, "min_p"_a, "top_k"_a, "presence_penalty"_a,
           "frequency_penalty"_a, "repetition_penalty"_a, "logit_bias"_a, "prompt_length"_a,
           "logprobs"_a, "prompt_logprobs"_a);
  nb::class_<Segment>(m, "Segment")
      .def("__init__", make_segment, "tokens"_a, "start"_a, "blocks"_a, "sampling"_a, "targets"_a,
           "uniforms"_a, "earlier"_a, "masks"_a);

  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Device>, Shape, int>(), "device"_a, "shape"_a, "blocks"_a)
      .def("buffer", &Program::buffer, "width"_a)
      .def("rope", &Program::rope, "frequencies"_a, "amplitude"_a)
      .def("embed", &Program::embed, "table"_a, "scale"_a, "out"_a)
      .def("linear", &Program::linear, "op"_a, "source"_a, "out"_a)
      .def("attention", &Program::attention, "op"_a, "qkv"_a, "out"_a)
      .def("add_normalised", &Program::add_normalised, "gain"_a, "source"_a, "out"_a)
      .def("keep_output_rows", &Program::keep_output_rows, "buffers"_a)
      .def("head", &Program::head, "op"_a, "source"_a)
      .def("step", step, "segments"_a)
      .def("logits", logits, "segments"_a)
      .def("interrupt", &Program::interrupt)
      .def_prop_ro(
          "cache",
          [](Program& program) {
            return nb::ndarray<nb::numpy, uint8_t>(program.cache().data(),
                                                   {program.cache().size()});
          },
          nb::rv_policy::reference_internal);
}
