// Rows times a weight that is packed once for many steps. A library's product would pack it again
// for each step, which for the few rows near a tree's root takes longer than multiplying.
#pragma once
#include <cstring>
#include <vector>

#include "kernel.h"

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, BLOCK_ROWS = 6, PANEL_VECTORS = 4;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, BLOCK_ROWS = 8, PANEL_VECTORS = 3;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, BLOCK_ROWS = 6, PANEL_VECTORS = 2;
#else
constexpr int VECTOR_BYTES = 16, BLOCK_ROWS = 6, PANEL_VECTORS = 2;
#endif

template <class T> constexpr int LANES = VECTOR_BYTES / sizeof(T);
template <class T> constexpr int PANEL = LANES<T> * PANEL_VECTORS;

// A panel is some columns of the weight, row after row, padded with zeros to whole vectors.
template <class T> void pack_panel(const T* weight, int depth, int width, int64_t down, int64_t across, T* out, int start) {
  int columns = width - start < PANEL<T> ? width - start : PANEL<T>;
  int padded = (columns + LANES<T> - 1) / LANES<T> * LANES<T>;
  T* panel = out + int64_t(start) * depth;
  for (int k = 0; k < depth; k++, panel += padded) {
    const T* row = weight + k * down + start * across;
    if (columns < padded) std::memset(panel + padded - LANES<T>, 0, VECTOR_BYTES);
    if (across == 1 && columns == PANEL<T>) std::memcpy(panel, row, sizeof(T) * PANEL<T>);
    else for (int j = 0; j < columns; j++) panel[j] = row[j * across];
  }
}

template <class T> void pack(const T* weight, int depth, int width, int64_t down, int64_t across, T* out) {
#pragma omp parallel for if (int64_t(depth) * width > 1 << 16)
  for (int start = 0; start < width; start += PANEL<T>) pack_panel(weight, depth, width, down, across, out, start);
}

// All its sums stay in registers.
template <class T, int ROWS, int VECTORS>
void block(Matrix<T> x, const T* panel, T* out, int rows, int depth, int64_t width, int columns, bool adds) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return block<T, ROWS - 1, VECTORS>(x, panel, out, rows, depth, width, columns, adds);
  }
  typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
  Vector sums[ROWS][VECTORS] = {};
  for (int64_t k = 0; k < depth; k++, panel += VECTORS * LANES<T>, x.data += x.across) {
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++) {
      T factor = x.data[i * x.down];
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++) sums[i][j] += factor * ((const Vector*)panel)[j];
    }
  }
  T last[ROWS][LANES<T>];
  int whole = (VECTORS - 1) * LANES<T>;
  bool is_full = columns == VECTORS * LANES<T>;
#pragma GCC unroll 8
  for (int i = 0; i < ROWS; i++) {
    T* row = out + i * width;
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS - 1; j++) ((Vector*)row)[j] = adds ? ((Vector*)row)[j] + sums[i][j] : sums[i][j];
    *(Vector*)(is_full ? row + whole : last[i]) = adds && is_full ? *(Vector*)(row + whole) + sums[i][VECTORS - 1] : sums[i][VECTORS - 1];
  }
  for (int i = 0; i < ROWS && !is_full; i++) {
#pragma omp simd
    for (int j = 0; j < LANES<T>; j++) {
      if (j < columns - whole) out[i * width + whole + j] = adds ? out[i * width + whole + j] + last[i][j] : last[i][j];
    }
  }
}

template <class T, int VECTORS = PANEL_VECTORS>
void by_panel(Matrix<T> x, const T* panel, T* out, int64_t rows, int depth, int64_t width, int columns, bool adds) {
  if constexpr (VECTORS > 1) {
    if (columns <= (VECTORS - 1) * LANES<T>) return by_panel<T, VECTORS - 1>(x, panel, out, rows, depth, width, columns, adds);
  }
  // Blocks of even heights, since one of a single row waits for the weight.
  for (int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS; blocks; blocks--) {
    int64_t height = (rows + blocks - 1) / blocks;
    block<T, BLOCK_ROWS, VECTORS>(x, panel, out, height, depth, width, columns, adds);
    x.data += height * x.down, out += height * width, rows -= height;
  }
}

// The columns of `out` must lie side by side.
template <class T> void product(Matrix<T> out, Matrix<T> x, Matrix<T> y, int64_t rows, int depth, int width, bool adds, bool is_packed) {
  static thread_local std::vector<T> room;
  if (!is_packed && room.size() < size_t(depth + 1) * PANEL<T>) room.resize(size_t(depth + 1) * PANEL<T>);
  for (int start = 0; start < width; start += PANEL<T>) {
    int columns = width - start < PANEL<T> ? width - start : PANEL<T>;
    T* panel = is_packed ? y.data + int64_t(start) * depth : room.data() + (-uintptr_t(room.data()) & 63) / sizeof(T);
    if (!is_packed) pack_panel(y.data + start * y.across, depth, columns, y.down, y.across, panel, 0);
    by_panel(x, panel, out.data + start, rows, depth, out.down, columns, adds);
  }
}
