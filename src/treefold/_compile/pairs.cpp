// Products and attention in which each call has matrices of its own sizes, without any padding.
// `pairs.py` fills the structures below, in which every field has eight bytes.
#include <vector>

#include "kernel.h"
#include "products.h"

typedef int64_t i64;

template <class T> struct Matrix {
  T* data;
  i64 down, across;
  Matrix transposed() const { return {data, across, down}; }
};

struct Matrices {
  void* data;
  const i64* starts;  // by call
  i64 stack, down, across;
  template <class T> Matrix<T> of(i64 call, i64 head) const {
    return {(T*)data + starts[call] + head * stack, down, across};
  }
};

struct Job {
  i64 calls, heads, threads, is_double;
  const i64* sizes;  // for each call, three for a product and four for attention
  const Matrices* operands;
};

template <class T> T* room(std::vector<T>& scratch, i64 size) {
  if (i64(scratch.size()) < size) scratch.resize(size);
  return scratch.data();
}

// out += x @ y, for `rows` by `depth` by `width`.
template <class T> void add_product(Matrix<T> out, Matrix<T> x, Matrix<T> y, i64 rows, i64 depth, i64 width) {
  static thread_local std::vector<T> scratch;
  i64 padded = (width + LANES<T> - 1) / LANES<T> * LANES<T>;
  T *result = room(scratch, (rows + depth) * padded), *packed = result + rows * padded;
  for (int start = 0; start < width; start += PANEL<T>) pack_panel(y.data, depth, width, y.down, y.across, packed, start);
  multiply_strided<T>({x.data, x.down, x.across}, packed, result, rows, depth, padded);
  for (i64 i = 0; i < rows; i++, out.data += out.down, result += padded) {
    if (out.across == 1) EACH(j, width) out.data[j] += result[j];
    else for (i64 j = 0; j < width; j++) out.data[j * out.across] += result[j];
  }
}

// The scores have a row for each key, so that all loops run along the queries, without reducing.
template <class T> void softmax(T* scores, T* totals, i64 keys, i64 queries, T scale, bool is_causal) {
  EACH(j, queries) totals[j] = tf::lowest<T>();
  for (i64 i = 0; i < keys; i++) {
    T* row = scores + i * queries;
    EACH(j, queries) row[j] *= scale;
    for (i64 j = 0; is_causal && j < i && j < queries; j++) row[j] = tf::lowest<T>();
    EACH(j, queries) totals[j] = row[j] > totals[j] ? row[j] : totals[j];
  }
  EACH(j, queries) totals[j] = totals[j] == tf::lowest<T>() ? 0 : totals[j];  // torch then gives zeros
  for (i64 i = 0; i < keys * queries; i += queries) EACH(j, queries) scores[i + j] -= totals[j];
  const T least = sizeof(T) == 4 ? -60 : -600;  // numbers that underflow take a hundred times as long
  EACH(j, keys * queries) scores[j] = tf::exp(tf::maximum(scores[j], least)) * !(scores[j] < least);
  tf::zero(totals, queries);
  for (i64 i = 0; i < keys * queries; i += queries) EACH(j, queries) totals[j] += scores[i + j];
  EACH(j, queries) totals[j] = totals[j] == 0 ? 0 : 1 / totals[j];
  for (i64 i = 0; i < keys * queries; i += queries) EACH(j, queries) scores[i + j] *= totals[j];
}

// The operands are the result or its gradient; q, k and v; dropout's factors; and three gradients.
// Backward finds the weights again, so that nothing of the size of the scores is kept.
template <class T> void attend(const Job& job, i64 call, i64 head, T scale, bool is_causal, bool is_backward) {
  static thread_local std::vector<T> scratch;
  auto operand = [&](int place) { return job.operands[place].of<T>(call, head); };
  const i64* sizes = job.sizes + 4 * call;
  i64 queries = sizes[0], depth = sizes[1], keys = sizes[2], width = sizes[3];
  i64 across = (queries + LANES<T> - 1) / LANES<T> * LANES<T>, cells = keys * across;  // whole vectors
  Matrix<T> out = operand(0), q = operand(1), k = operand(2), v = operand(3), factors = operand(4);
  T *totals = room(scratch, across + 3 * cells), *weights = totals + across, *scores = weights + cells, *kept = weights;
  tf::zero(weights, (1 + is_backward) * cells);
  add_product<T>({weights, across, 1}, k, q.transposed(), keys, depth, queries);
  softmax(weights, totals, keys, across, scale, is_causal);
  if (job.operands[4].data) {
    kept = scores + cells, factors.data += head * keys * queries;
    for (i64 i = 0; i < keys; i++) EACH(j, queries) kept[i * across + j] = weights[i * across + j] * factors.data[i * queries + j];
  }
  if (!is_backward) return add_product<T>(out, {kept, 1, across}, v, queries, keys, width);

  add_product<T>(operand(7), {kept, across, 1}, out, keys, queries, width);
  add_product<T>({scores, across, 1}, v, out.transposed(), keys, width, queries);
  tf::zero(totals, across);
  for (i64 i = 0; i < cells; i += across) EACH(j, across) totals[j] += scores[i + j] *= kept[i + j];
  for (i64 i = 0; i < cells; i += across) EACH(j, across) scores[i + j] = (scores[i + j] - totals[j] * weights[i + j]) * scale;
  add_product<T>(operand(5), {scores, 1, across}, k, queries, keys, depth);
  add_product<T>(operand(6), {scores, across, 1}, q, keys, queries, depth);
}

// A call's heads run on one thread, since they may add to the same matrix.
template <class Function> void each_head(const Job& job, Function function) {
#pragma omp parallel for schedule(dynamic) num_threads(job.threads)
  for (i64 call = 0; call < job.calls; call++) {
    for (i64 head = 0; head < job.heads; head++) job.is_double ? function(call, head, 0.0) : function(call, head, 0.f);
  }
}

extern "C" {

void products(const Job& job) {
  each_head(job, [&](i64 call, i64 head, auto number) {
    auto operand = [&](int place) { return job.operands[place].of<decltype(number)>(call, head); };
    const i64* sizes = job.sizes + 3 * call;
    add_product(operand(0), operand(1), operand(2), sizes[0], sizes[1], sizes[2]);
  });
}

void attention(const Job& job, double scale, i64 is_causal, i64 is_backward) {
  each_head(job, [&](i64 call, i64 head, auto number) { attend<decltype(number)>(job, call, head, scale, is_causal, is_backward); });
}
}
