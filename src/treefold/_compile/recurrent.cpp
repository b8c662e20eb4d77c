// One direction of an LSTM or a GRU over sequences that lie end to end, without any padding.
// `recurrent.py` fills the structure below, in which every field has eight bytes.
#include <vector>

#include "kernel.h"
#include "products.h"

typedef int64_t i64;

constexpr i64 TILE = 48;  // sequences that go through time together

struct Recurrence {
  i64 calls, width, is_lstm, threads, is_double, is_backward;
  const i64 *order, *lengths, *firsts;  // the calls, longest first; and the row that each starts from
  i64 step;                             // from a row to the next in time
  void *weight, *bias;                  // of the hidden state
  void *first_h, *first_c, *h, *c;      // by call, and by row
  void* gates;                          // by row, four wide: what backward needs
  void* inputs;                         // by row: the inputs' share of the gates, or its gradient
  // For backward: the gradients of the hidden state's share, of the rows, and of the first states.
  void *of_hidden, *of_h, *of_c, *of_first_h, *of_first_c;
};

template <class T> struct Layer {
  const Recurrence& job;
  const T* packed;
  i64 n = job.width, wide = (3 + job.is_lstm) * n;

  T* at(void* data, i64 row, i64 width) const { return (T*)data + row * width; }
  i64 row_of(i64 call, i64 time) const { return job.firsts[call] + time * job.step; }
  T* before(void* first, void* rows, i64 call, i64 time) const {
    return time ? at(rows, row_of(call, time - 1), n) : at(first, call, n);
  }

  // `hidden` is the last state times the weight.
  void forward(i64 call, i64 time, T* hidden) const {
    i64 row = row_of(call, time);
    T *x = at(job.inputs, row, wide), *g = at(job.gates, row, 4 * n), *h = at(job.h, row, n);
    if (job.bias) EACH(j, wide) hidden[j] += ((T*)job.bias)[j];
    EACH(j, 2 * n) g[j] = tf::sigmoid(x[j] + hidden[j]);
    if (job.is_lstm) {
      T *old = before(job.first_c, job.c, call, time), *c = at(job.c, row, n);
      EACH(j, n) g[2 * n + j] = tf::tanh(x[2 * n + j] + hidden[2 * n + j]);
      EACH(j, n) g[3 * n + j] = tf::sigmoid(x[3 * n + j] + hidden[3 * n + j]);
      EACH(j, n) h[j] = g[3 * n + j] * tf::tanh(c[j] = g[n + j] * old[j] + g[j] * g[2 * n + j]);
    } else {
      T* old = before(job.first_h, job.h, call, time);
      EACH(j, n) g[2 * n + j] = tf::tanh(x[2 * n + j] + g[j] * (g[3 * n + j] = hidden[2 * n + j]));
      EACH(j, n) h[j] = g[2 * n + j] + g[n + j] * (old[j] - g[2 * n + j]);
    }
  }

  // The first states' gradients hold what later times have sent, and then what goes on but for the product.
  void backward(i64 call, i64 time, T* hidden) const {
    i64 row = row_of(call, time);
    T *x = at(job.inputs, row, wide), *g = at(job.gates, row, 4 * n), *dh = at(job.of_first_h, call, n);
    if (job.of_h) EACH(j, n) dh[j] += at(job.of_h, row, n)[j];
    if (job.is_lstm) {
      T *old = before(job.first_c, job.c, call, time), *c = at(job.c, row, n), *dc = at(job.of_first_c, call, n);
      if (job.of_c) EACH(j, n) dc[j] += at(job.of_c, row, n)[j];
      EACH(j, n) {
        T in = g[j], forget = g[n + j], update = g[2 * n + j], out = g[3 * n + j], squashed = tf::tanh(c[j]);
        T total = dc[j] + dh[j] * out * (1 - squashed * squashed);
        x[j] = total * update * in * (1 - in), x[n + j] = total * old[j] * forget * (1 - forget);
        x[2 * n + j] = total * in * (1 - update * update), x[3 * n + j] = dh[j] * squashed * out * (1 - out);
        dc[j] = total * forget, dh[j] = 0;
      }
      std::memcpy(hidden, x, wide * sizeof(T));
    } else {
      T* old = before(job.first_h, job.h, call, time);
      EACH(j, n) {
        T reset = g[j], keep = g[n + j], update = g[2 * n + j], total = dh[j] * (1 - keep) * (1 - update * update);
        hidden[j] = x[j] = total * g[3 * n + j] * reset * (1 - reset);
        hidden[n + j] = x[n + j] = dh[j] * (old[j] - update) * keep * (1 - keep);
        x[2 * n + j] = total, hidden[2 * n + j] = total * reset, dh[j] *= keep;
      }
      std::memcpy(at(job.of_hidden, row, wide), hidden, wide * sizeof(T));
    }
  }

  void run(const i64* calls, i64 count) const {
    std::vector<T> states(count * n), hidden(count * wide);
    for (i64 turn = 0, longest = job.lengths[calls[0]]; turn < longest; turn++) {
      i64 time = job.is_backward ? longest - 1 - turn : turn, live = count;
      while (job.lengths[calls[live - 1]] <= time) live--;
      if (job.is_backward) {
        for (i64 i = 0; i < live; i++) backward(calls[i], time, &hidden[i * wide]);
        multiply(hidden.data(), packed, states.data(), live, wide, n);
        for (i64 i = 0; i < live; i++) EACH(j, n) at(job.of_first_h, calls[i], n)[j] += states[i * n + j];
      } else {
        for (i64 i = 0; i < live; i++) std::memcpy(&states[i * n], before(job.first_h, job.h, calls[i], time), n * sizeof(T));
        multiply(states.data(), packed, hidden.data(), live, n, wide);
        for (i64 i = 0; i < live; i++) forward(calls[i], time, &hidden[i * wide]);
      }
    }
  }
};

template <class T> void run(const Recurrence& job) {
  i64 n = job.width, wide = (3 + job.is_lstm) * n;
  std::vector<T> packed((n + LANES<T>) * (wide + LANES<T>));
  if (job.is_backward) pack((T*)job.weight, wide, n, n, 1, packed.data());
  else pack((T*)job.weight, n, wide, 1, n, packed.data());
  i64 tiles = ((job.calls + TILE - 1) / TILE + job.threads - 1) / job.threads * job.threads;
#pragma omp parallel for schedule(dynamic) num_threads(job.threads)
  for (i64 tile = 0; tile < tiles; tile++) {
    i64 start = job.calls * tile / tiles, stop = job.calls * (tile + 1) / tiles;
    if (start < stop) Layer<T>{job, packed.data()}.run(job.order + start, stop - start);
  }
}

extern "C" void recur(const Recurrence& job) { job.is_double ? run<double>(job) : run<float>(job); }
