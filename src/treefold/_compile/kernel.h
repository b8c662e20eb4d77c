// What the code of a fused operation is given, and its functions of numbers.
// It includes next to nothing, so that it compiles in a fraction of a second.
#pragma once
#include <stdint.h>

constexpr int MAX_LEVELS = 8;

template <class T> struct Matrix {
  T* data;
  int64_t down, across;
};

template <class T>
using Multiply = void (*)(Matrix<T> out, Matrix<T> x, Matrix<T> y, int64_t rows, int depth, int width, bool adds, bool is_packed);

// The calls that a trace's kernel is run on. `traces/launch.py` fills it.
struct Launch {
  int64_t threads;
  const int64_t *table, *tiles, *lanes;
  Multiply<float> multiply_floats;
  Multiply<double> multiply_doubles;
  char* scratch;
  int64_t room;
  char* saved;
  int64_t live;
  void* data[];
};

// Some calls of one step. Rows are counted from the start of the step.
struct Tile {
  int64_t first[MAX_LEVELS], count[MAX_LEVELS];
  int64_t saved[MAX_LEVELS], emitted[MAX_LEVELS];  // the rows that come before the step's
  const int64_t* offsets[MAX_LEVELS];
  const int64_t* const* arguments;  // for each slot, the buffer row of each of its values
  const int64_t* const* results;
  void* const* data;
  char* scratch;
  int64_t live;     // a bit for each result that has a gradient
  int64_t tracked;  // a bit for each argument that needs one, and one for the weights
  const uint8_t* discarded;
  Multiply<float> multiply_floats;
  Multiply<double> multiply_doubles;
};

#define INLINE inline __attribute__((always_inline))

namespace tf {
constexpr double infinity = __builtin_inf(), nan = __builtin_nan("");

template <class T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);

template <class T> INLINE T* take(char*& free, int64_t count) {
  T* taken = (T*)free;
  free += (count * sizeof(T) + 63) / 64 * 64;
  return taken;
}

template <class T> INLINE void zero(T* x, int64_t count) { __builtin_memset(x, 0, count * sizeof(T)); }

INLINE void product(const Tile& t, float* x, float* weight, float* out, int64_t rows, int k, int n) {
  t.multiply_floats({out, n, 1}, {x, k, 1}, {weight}, rows, k, n, false, true);
}

INLINE void product(const Tile& t, double* x, double* weight, double* out, int64_t rows, int k, int n) {
  t.multiply_doubles({out, n, 1}, {x, k, 1}, {weight}, rows, k, n, false, true);
}

// On any fault the step runs again in torch, which raises its own error.
INLINE int64_t checked(int64_t index, int64_t size, bool wraps, bool& bad) {
  if (wraps && index < 0) index += size;
  if (index >= 0 && index < size) return index;
  bad = true;
  return 0;
}

template <class T> INLINE T highest() {
  if constexpr (is_float<T>) return T(infinity);
  else return T(T(-1) > T(0) ? ~0ull : ~0ull >> (65 - 8 * sizeof(T)));
}

template <class T> INLINE T lowest() {
  if constexpr (is_float<T>) return T(-infinity);
  else return T(-1) > T(0) ? T(0) : T(-highest<T>() - 1);
}

template <class T> INLINE T maximum(T x, T y) { return (x > y) | (x != x) ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return (x < y) | (x != x) ? x : y; }
template <class T> INLINE T invert(T x) { return ~x; }
INLINE bool invert(bool x) { return !x; }

#define FROM_LIBRARY(name, builtin) \
  INLINE float name(float x) { return __builtin_##builtin##f(x); } \
  INLINE double name(double x) { return __builtin_##builtin(x); }
#define SAME_FOR_INTEGERS(name, builtin) \
  FROM_LIBRARY(name, builtin) template <class T> INLINE T name(T x) { return x; }
#define LIBRARY(name) FROM_LIBRARY(name, name)
LIBRARY(sin) LIBRARY(cos) LIBRARY(tan) LIBRARY(asin) LIBRARY(acos) LIBRARY(atan) LIBRARY(sinh)
LIBRARY(cosh) LIBRARY(asinh) LIBRARY(acosh) LIBRARY(atanh) LIBRARY(exp2) LIBRARY(expm1) LIBRARY(log)
LIBRARY(log2) LIBRARY(log10) LIBRARY(log1p) LIBRARY(sqrt) LIBRARY(erfc) FROM_LIBRARY(abs, fabs)
SAME_FOR_INTEGERS(floor, floor) SAME_FOR_INTEGERS(ceil, ceil) SAME_FOR_INTEGERS(trunc, trunc)
SAME_FOR_INTEGERS(round, nearbyint)
template <class T> INLINE T abs(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T atan2(T y, T x) { return __builtin_atan2(y, x); }

template <class T> INLINE T pow(T x, T y, bool& bad) {
  if (y == 2) return x * x;
  if constexpr (is_float<T>) {
    return y == 1 ? x : y == 3 ? x * x * x : T(__builtin_pow(x, y));
  } else {
    uint64_t result = 1, base = x;
    for (bad |= y < 0; y > 0; y /= 2, base *= base) result *= y % 2 ? base : 1;
    return result;
  }
}

template <class T> INLINE T remainder(T x, T y, bool& bad) {
  T rest;
  if constexpr (is_float<T>) rest = __builtin_fmod(x, y);
  else bad |= y == 0, rest = y == 0 || (y < 0 && y == T(-1)) ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class T> INLINE T floor_divide(T x, T y, bool& bad) {
  // Taking the floored remainder from x could overflow, so it truncates and then steps down.
  T rest = remainder(x, y, bad), step = rest != 0 && (x < 0) != (y < 0);
  if constexpr (is_float<T>) {
    T whole = (x - T(__builtin_fmod(x, y))) / y - step, below = floor(whole);
    return y == 0 ? x / y : whole == 0 ? 0 * (x / y) : below + (whole - below > T(0.5));
  } else return y == 0 ? 0 : y < 0 && y == T(-1) ? -x : x / y - step;
}

INLINE float horner(float x, float last) { return last; }
template <class... T> INLINE float horner(float x, float first, T... rest) {
#if defined __FMA__ || defined __ARM_FEATURE_FMA
  return __builtin_fmaf(x, horner(x, rest...), first);
#else
  return x * horner(x, rest...) + first;
#endif
}

// The library's exp, tanh and erf take one float at a time. These have no branch, so loops vectorise.
INLINE float exp(float x) {
  x = x < -104.f ? -104.f : x > 89.f ? 89.f : x;
  float shifted = horner(x, 0x1.8p23f, 1.44269504f), n = shifted - 0x1.8p23f;  // the nearest integer
  float r = horner(n, horner(n, x, -0x1.62ep-1f), -0x1.0bfbe8p-15f);  // x - n log 2
  float series = horner(r, 1, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  int32_t power = __builtin_bit_cast(int32_t, shifted) - 0x4b400000, half = power >> 1;
  return series * __builtin_bit_cast(float, (half + 127) << 23) * __builtin_bit_cast(float, (power - half + 127) << 23);
}

INLINE float tanh(float x) {
  float y = x * x, far = __builtin_copysignf(1 - 2 / (exp(2 * abs(x)) + 1), x);
  float near = x + x * y * horner(y, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f, -1382 / 155925.f);
  return y < 0.16f ? near : far;
}

INLINE float erf(float x) {
  float y = x * x, t = 1 / (1 + 0.3275911f * abs(x));  // Abramowitz and Stegun, 7.1.26
  float tail = t * horner(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  float near = 1.12837917f * x * horner(y, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  return y < 0.25f ? near : __builtin_copysignf(1 - tail * exp(-y), x);
}

INLINE double exp(double x) { return __builtin_exp(x); }
INLINE double tanh(double x) { return __builtin_tanh(x); }
INLINE double erf(double x) { return __builtin_erf(x); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
}  // namespace tf
