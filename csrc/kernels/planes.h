// Codes of fewer than eight bits. Those of 32 inputs take `bits` lines, in planes of 8, 4, 2 and 1
// bits, the lowest bits first. They are expanded to eight lines of bytes in the L1 cache.

CHAIRLIFT_INLINE void fetch_at(const char* line, ptrdiff_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + ahead), 0,
                     2);
}

// Four codes in each lane, for one of the eight lines. kLowest bits came from earlier planes.
template <int kBits, int kWidth = 8, int kLowest = 0>
CHAIRLIFT_INLINE Ints codes_of(const char* planes, int line) {
  if constexpr (kBits == 0) {
    return Ints{};
  } else if constexpr (kBits < kWidth) {
    return codes_of<kBits, kWidth / 2, kLowest>(planes, line);
  } else {
    const Words word = load<Words>(planes + line * kWidth / 8 * kLine);
    const int from = line * kWidth % 8;
    const Words moved = from > kLowest ? word >> (from - kLowest) : word << (kLowest - from);
    return Ints(moved & 0x01010101u * ((1u << kWidth) - 1) << kLowest) |
           codes_of<kBits - kWidth, kWidth, kLowest + kWidth>(planes + kWidth * kLine, line);
  }
}

// The inverse, for all eight lines.
inline void store_planes(const Ints* codes, int bits, char* planes) {
  for (int width = 8, lowest = 0; width; width /= 2) {
    if (!(bits & width)) continue;
    for (int line = 0; line < 8; planes += kLine) {
      Words word = {};
      for (int at = 0; at < 8; at += width)
        word |= (Words(codes[line++]) >> lowest & 0x01010101u * ((1u << width) - 1)) << at;
      store(planes, word);
    }
    lowest += width;
  }
}

CHAIRLIFT_INLINE Bytes table_of(const int8_t* levels, int bias) {
  Bytes table;
  for (size_t i = 0; i < sizeof table; i += 16)
    __builtin_memcpy(reinterpret_cast<char*>(&table) + i, levels, 16);
  return table + uint8_t(bias);
}

// `decode` turns codes into bytes. It also asks for the memory that lies `ahead` of what it reads.
template <int kBits, class Decode>
CHAIRLIFT_INLINE void expand_planes(const char* planes, int inputs, ptrdiff_t ahead, char* out,
                                    Decode decode) {
  for (int first = 0; first < inputs; first += 32, planes += kBits * kLine, out += 8 * kLine) {
    CHAIRLIFT_UNROLL
    for (int line = 0; line < kBits; ++line) fetch_at(planes + line * kLine, ahead);
    for (int at = 0; at < kLine; at += sizeof(Ints)) {
      Ints lines[8];
      CHAIRLIFT_UNROLL
      for (int line = 0; line < 8; ++line) lines[line] = decode(codes_of<kBits>(planes + at, line));
      CHAIRLIFT_UNROLL
      for (int line = 0; line < 8; ++line) store(out + line * kLine + at, lines[line]);
    }
  }
}
