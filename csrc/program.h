// A model as a list of operations. Python records it once, and every step replays it over a flat
// batch: the new tokens of all sequences, one row each, with no padding.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "matrix.h"
#include "sampler.h"

namespace chairlift {

// One sequence's part in a step. Its last rows give output: first one to score each of `targets`,
// then one to sample with each of `uniforms`.
struct Segment {
  std::vector<int32_t> tokens;
  int start;
  std::vector<int32_t> blocks;
  Sampling sampling;
  std::vector<int32_t> targets;
  std::vector<float> uniforms;
  std::vector<int32_t> earlier;  // the tokens before `start` where there are penalties, else empty
  std::vector<std::string> masks;  // for each draw a bit for each allowed token; empty allows all

  int size() const { return tokens.size(); }
  int outputs() const { return targets.size() + uniforms.size(); }
};

struct Linear {
  std::shared_ptr<Matrix> matrix;
  std::vector<float> gain;  // of an RMS norm on the input, or empty
  std::vector<float> bias;  // or empty
  Epilogue epilogue;
};

struct Attention {
  int rope;  // as `Program::rope` returned it, or -1
  std::vector<float> query_gain, key_gain;
  int window;  // 0 for the whole context
  float scale;
};

struct Shape {
  int layers, heads, kv_heads, head_dim;
  float epsilon;
  bool quantised_cache;

  size_t block_bytes() const {
    return size_t(layers) * kv_heads * head_block_bytes(head_dim, quantised_cache);
  }
};

class Program {
 public:
  Program(std::shared_ptr<Device> device, Shape shape, int blocks);

  // Recording. Activations live in numbered buffers, of `width` floats a row.
  int buffer(int width);
  int rope(std::vector<float> frequencies, float amplitude);
  void embed(std::shared_ptr<Matrix> table, float scale, int out);
  void linear(Linear op, int in, int out);
  void attention(Attention op, int qkv, int out);
  void add_normalised(std::vector<float> gain, int in, int out);
  void keep_output_rows(std::vector<int> buffers);
  void head(Linear op, int in);

  // For each segment, a pick for each of its output rows. `logits`, if given, gets those rows too.
  std::vector<std::vector<Pick>> step(const std::vector<Segment>& segments,
                                      std::vector<float>* logits = nullptr);

  // Makes the step in progress, and every later one, give up at its next operation.
  void interrupt() { interrupted_ = true; }

  const Pages& cache() const { return cache_; }
  int vocabulary() const { return head_.matrix ? head_.matrix->outputs : 0; }

 private:
  struct Buffer {
    int width;
    size_t stride;
    Pages pages;
    float* row(int index) const { return reinterpret_cast<float*>(pages.data()) + index * stride; }
  };
  struct Rope {
    std::vector<float> frequencies;
    float amplitude;
    std::vector<float> angles;  // of this step's rows
  };
  struct Row {
    const Segment* segment;
    int index;
    int position() const { return segment->start + index; }
    int output() const { return index - (segment->size() - segment->outputs()); }
  };

  void record(std::function<void()> op);
  int width_of(int buffer) const;
  void check(Linear& op, int in) const;
  void check(const Segment& segment) const;
  template <class Work>
  void each_row(int rows, const Work& work);
  void lay_out(const std::vector<Segment>& segments);
  void multiply(const Linear& op, const Buffer& in, int first, int rows, const Buffer& out);
  void attend(const Attention& op, int layer, const Buffer& qkv, const Buffer& out);
  Pick pick(const Row& row, float* logits, int thread);

  std::shared_ptr<Device> device_;
  Shape shape_;
  int blocks_, layers_recorded_ = 0, embedding_rows_ = 0;
  bool rows_dropped_ = false;
  Pages cache_, prepared_;
  std::vector<Buffer> buffers_;
  std::vector<Rope> ropes_;
  std::vector<std::function<void()>> ops_;
  Linear head_;
  int head_input_ = 0;
  Buffer logits_;
  std::vector<Sampler> samplers_;
  std::vector<std::vector<float>> scratch_;  // one row for each thread
  std::vector<Row> rows_;
  std::atomic<bool> interrupted_{false};
};

}  // namespace chairlift
