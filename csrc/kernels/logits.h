// The passes over a row of scores that routing, softmax and sampling are made of.

// Unfused, so that every instruction set routes a row to the same experts.
float dot(const float* a, const float* b, int count) {
  return sum_of(count, [&](int i) { return load<Floats>(a + i) * load<Floats>(b + i); });
}

// cap * tanh(value / cap). Adding value - value keeps what is not finite that way.
void soft_cap(float* values, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(values + i);
    store(values + i, (sigmoid(x * (2 / cap)) - 0.5f) * (2 * cap) + (x - x));
  }
}

float maximum(const float* values, int count) {
  return max_of(count, [&](int i) { return load<Floats>(values + i); });
}

// Writes exp((value - peak) * scale), and returns the sum.
float exponentiate(const float* values, int count, float peak, float scale, float* out) {
  const float gain = scale * kLog2E;
  return sum_of(count, [&](int i) {
    const Floats weight = power_of_two((load<Floats>(values + i) - peak) * gain);
    store(out + i, weight);
    return weight;
  });
}

float mass_from(const float* values, int count, float threshold) {
  return sum_of(count, [&](int i) {
    const Floats x = load<Floats>(values + i);
    return Floats(Ints(x) & (x >= threshold));
  });
}

float count_from(const float* values, int count, float threshold) {
  return sum_of(count, [&](int i) {
    return Floats(Ints(splat(1.f)) & (load<Floats>(values + i) >= threshold));
  });
}
