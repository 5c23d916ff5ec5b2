// 16-byte vectors of floating-point elements: packing, and access to rows of any stride and alignment.
#pragma once

#include "common/elem.cuh"
#include "common/ptx.cuh"

template <int BYTES>
struct BitsOf {
  using type = unsigned;
};
template <>
struct BitsOf<2> {
  using type = unsigned short;
};
using ElemBits = BitsOf<sizeof(Elem)>::type;

// Rounds the floats that fill one 32-bit word.
template <class T = Elem>
__device__ inline unsigned pack_word(const float* x) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(x[0]);
  } else {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn." ELEM_PTX "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[1]), "f"(x[0]));
    return word;
#else
    return T(x[0]).bits | unsigned(T(x[1]).bits) << 16;
#endif
  }
}

template <class T = Elem>
__device__ inline void unpack_word(unsigned word, float* x) {
  if constexpr (sizeof(T) == 4) {
    x[0] = __uint_as_float(word);
  } else {
    T low, high;
    low.bits = word;
    high.bits = word >> 16;
    x[0] = float(low);
    x[1] = float(high);
  }
}

__device__ inline uint4 pack(const float (&x)[VEC]) {
  return {pack_word(x), pack_word(x + VEC / 4), pack_word(x + VEC / 2), pack_word(x + 3 * VEC / 4)};
}

__device__ inline void unpack(uint4 v, float (&x)[VEC]) {
  unpack_word(v.x, x);
  unpack_word(v.y, x + VEC / 4);
  unpack_word(v.z, x + VEC / 2);
  unpack_word(v.w, x + 3 * VEC / 4);
}

__device__ inline uint4 splat(unsigned word) { return {word, word, word, word}; }

// A NaN in every element, whatever the type.
__device__ inline uint4 nan_vector() { return splat(0x7fff7fffu); }

// A row of `dim` elements, `step` bytes apart.
struct Row {
  char* data;
  long long step;
  int dim;

  // The VEC elements from `column` on. Those outside the row are zero; `column` may be negative.
  __device__ uint4 load(int column) const {
    const char* from = data + column * step;
    if (whole(column, from)) return *reinterpret_cast<const uint4*>(from);
    unsigned long long low = 0, high = 0;
#pragma unroll 1
    for (int i = max(0, -column); i < min(VEC, dim - column); ++i) {
      const unsigned long long bits = *reinterpret_cast<const ElemBits*>(from + i * step);
      const unsigned long long placed = bits << i % (VEC / 2) * 8 * sizeof(Elem);
      low |= i < VEC / 2 ? placed : 0;
      high |= i < VEC / 2 ? 0 : placed;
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
    for (int i = 0; i < min(VEC, dim - column); ++i) {
      const unsigned long long half = i < VEC / 2 ? low : high;
      *reinterpret_cast<ElemBits*>(to + i * step) = half >> i % (VEC / 2) * 8 * sizeof(Elem);
    }
  }

 private:
  __device__ bool whole(int column, const char* address) const {
    return step == sizeof(Elem) && column >= 0 && column + VEC <= dim &&
           reinterpret_cast<unsigned long long>(address) % 16 == 0;
  }
};

// The row of a View at these leading indices.
template <class ViewType, class... Index>
__device__ inline Row row_of(const ViewType& view, int dim, Index... index) {
  return {view.at(index...), view.stride[sizeof...(Index)], dim};
}
