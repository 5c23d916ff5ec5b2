// Access by 16-byte vectors to rows of any stride and alignment. ELEM may be a byte here.
#pragma once

#include "common/elem.cuh"

template <int BYTES>
struct BitsOf {
  using type = unsigned;
};
template <>
struct BitsOf<2> {
  using type = unsigned short;
};
template <>
struct BitsOf<1> {
  using type = unsigned char;
};

__device__ inline uint4 splat(unsigned word) { return {word, word, word, word}; }

// A row of `dim` elements, `step` bytes apart.
template <class T>
struct RowOf {
  using Bits = typename BitsOf<sizeof(T)>::type;
  static constexpr int COUNT = 16 / sizeof(T);  // in a vector
  char* data;
  long long step;
  int dim;

  // The COUNT elements from `column` on. Those outside the row are zero; `column` may be negative.
  __device__ uint4 load(int column) const {
    const char* from = data + column * step;
    if (whole(column, from)) return *reinterpret_cast<const uint4*>(from);
    unsigned long long low = 0, high = 0;
#pragma unroll 1
    for (int i = max(0, -column); i < min(COUNT, dim - column); ++i) {
      const unsigned long long bits = *reinterpret_cast<const Bits*>(from + i * step);
      const unsigned long long placed = bits << i % (COUNT / 2) * 8 * sizeof(T);
      low |= i < COUNT / 2 ? placed : 0;
      high |= i < COUNT / 2 ? 0 : placed;
    }
    return {unsigned(low), unsigned(low >> 32), unsigned(high), unsigned(high >> 32)};
  }

  __device__ void store(int column, uint4 v) const {
    char* to = data + column * step;
    if (whole(column, to)) {
      *reinterpret_cast<uint4*>(to) = v;
      return;
    }
    const unsigned long long low = v.x | 1ull * v.y << 32, high = v.z | 1ull * v.w << 32;
#pragma unroll 1
    for (int i = 0; i < min(COUNT, dim - column); ++i) {
      const unsigned long long half = i < COUNT / 2 ? low : high;
      *reinterpret_cast<Bits*>(to + i * step) = half >> i % (COUNT / 2) * 8 * sizeof(T);
    }
  }

 private:
  __device__ bool whole(int column, const char* address) const {
    return step == sizeof(T) && column >= 0 && column + COUNT <= dim &&
           reinterpret_cast<unsigned long long>(address) % 16 == 0;
  }
};

using Row = RowOf<Elem>;

// The row of a View at these leading indices.
template <class T = Elem, class ViewType, class... Index>
__device__ inline RowOf<T> row_of(const ViewType& view, int dim, Index... index) {
  return {view.at(index...), view.stride[sizeof...(Index)], dim};
}
