// Walk a plan's steps, forward or backward, and call each operation's code on tiles of its rows.
// `walk.py` fills the two structures below, in which every field has eight bytes.
#include <vector>

#include "kernel.h"
#include "products.h"

typedef int64_t i64;
constexpr i64 WEIGHTS = i64(1) << 62, MIN_DISTINCT = 16, MIN_SHARED_WORK = 1 << 19;

struct Operation {
  bool (*forward)(const Tile&), (*backward)(const Tile&), (*scatter)(const Tile&);
  i64 arguments, results, levels, tile, work;
  i64 takes_only_ids, teaches;
  const i64 *reaches, *result_levels, *result_bytes, *is_double, *level_lists, *scratch;
  // The rest changes from walk to walk.
  void* const* data;
  char* const* buffers;  // for each result, its buffer or that of its gradients
  const i64* const* ids;
  i64 has_gradients, live;
  i64 saved[MAX_LEVELS], emitted[MAX_LEVELS], room[MAX_LEVELS];
};

struct Walk {
  // As in a plan's `Table`.
  const i64 *indices, *kinds, *calls, *reads, *read_edges, *sources, *lists, *list_starts, *columns, *places;
  i64 first_column, is_recycled;
  Operation* const* operations;  // by kind
  i64 threads;
  i64* tracked_arguments;  // by step
  uint8_t* marks;          // by column: whether it needs a gradient, or in backward has one
  const uint8_t* discarded;  // by call
};

// One step's rows, as tiles take them. Calls with equal ids are computed once.
struct Step {
  Operation* op;
  Tile tile = {};
  i64 rows[MAX_LEVELS];
  std::vector<const i64*> arguments, results;
  std::vector<i64> numbers, distinct, slots, repeats;  // `repeats` has pairs of calls

  void load(const Walk& walk, i64 step) {
    op = walk.operations[walk.kinds[step]];
    rows[0] = walk.calls[step + 1] - walk.calls[step];
    for (i64 level = 1; level < op->levels; level++) {
      tile.offsets[level] = walk.indices + walk.list_starts[walk.lists[step] + op->level_lists[level]];
      rows[level] = tile.offsets[level][rows[0]];
    }
    arguments.resize(op->arguments), results.resize(op->results), repeats.clear();
    for (i64 i = 0; i < op->arguments; i++) arguments[i] = walk.indices + walk.read_edges[walk.reads[step] + i];
    i64 total = 0;
    for (i64 i = 0; i < op->results; i++) total += rows[op->result_levels[i]];
    if (i64(numbers.size()) < total) numbers.resize(total);
    i64* next = numbers.data();
    for (i64 i = 0; i < op->results; i++) {
      i64 place = walk.places[walk.columns[step] + i];
      results[i] = walk.is_recycled ? walk.indices + place : next;
      for (i64 row = 0; row < rows[op->result_levels[i]]; row++) *next++ = place + row;
    }
    if (op->takes_only_ids && rows[0] >= MIN_DISTINCT) drop_repeats();
    tile.arguments = arguments.data(), tile.results = results.data(), tile.data = op->data;
    tile.multiply_floats = product<float>, tile.multiply_doubles = product<double>;
  }

  void drop_repeats() {
    i64 count = rows[0], size = 1, kept = 0;
    while (size < 2 * count) size *= 2;
    slots.assign(size, -1), distinct.resize((op->arguments + op->results) * count);
    auto id = [&](i64 i, i64 call) { return op->ids[i][arguments[i][call]]; };
    auto same = [&](i64 a, i64 b) {
      for (i64 i = 0; i < op->arguments; i++) if (id(i, a) != id(i, b)) return false;
      return true;
    };
    for (i64 call = 0; call < count; call++) {
      uint64_t hash = 0;
      for (i64 i = 0; i < op->arguments; i++) hash = (hash + id(i, call)) * 0x9e3779b97f4a7c15;
      i64 slot = hash >> 32 & (size - 1);
      while (slots[slot] >= 0 && !same(slots[slot], call)) slot = (slot + 1) & (size - 1);
      if (slots[slot] >= 0) {
        for (i64 i = 0; i < op->results; i++) repeats.insert(repeats.end(), {results[i][slots[slot]], results[i][call]});
        continue;
      }
      for (i64 i = 0; i < op->arguments; i++) distinct[i * count + kept] = arguments[i][call];
      for (i64 i = 0; i < op->results; i++) distinct[(op->arguments + i) * count + kept] = results[i][call];
      slots[slot] = call, kept++;
    }
    for (i64 i = 0; i < op->arguments; i++) arguments[i] = &distinct[i * count];
    for (i64 i = 0; i < op->results; i++) results[i] = &distinct[(op->arguments + i) * count];
    rows[0] = kept;
  }

  // Gives each result's slot, and the rows of a call and of its repeat.
  template <class Function> void each_repeat(Function function) {
    for (size_t pair = 0; pair < repeats.size() / 2; pair++) {
      i64 i = pair % op->results, bytes = op->result_bytes[i];
      function(i, op->buffers[i] + repeats[2 * pair] * bytes, op->buffers[i] + repeats[2 * pair + 1] * bytes);
    }
  }

  Tile part(i64 index, i64 parts) const {
    static thread_local std::vector<char> scratch;
    Tile own = tile;
    i64 start = rows[0] * index / parts, stop = rows[0] * (index + 1) / parts, bytes = 128;
    for (i64 level = 0; level < op->levels; level++) {
      own.first[level] = level ? tile.offsets[level][start] : start;
      own.count[level] = (level ? tile.offsets[level][stop] : stop) - own.first[level];
      own.saved[level] = op->saved[level], own.emitted[level] = op->emitted[level];
      bytes += (own.count[level] + 1) * op->scratch[level];
    }
    if (i64(scratch.size()) < bytes) scratch.resize(bytes);
    own.scratch = scratch.data() + (-uintptr_t(scratch.data()) & 63);
    return own;
  }

  // Tiles add to the arguments' gradients in order, since two may share a row. True on a fault.
  bool run(i64 threads, bool (*compute)(const Tile&), bool (*scatter)(const Tile&)) const {
    i64 parts = (rows[0] + op->tile - 1) / op->tile;
    bool bad = false;
    if (threads == 1 || rows[0] < 4 || rows[0] * op->work < MIN_SHARED_WORK) {
      for (i64 index = 0; index < parts; index++) {
        Tile own = part(index, parts);
        bad |= compute(own) | (scatter && scatter(own));
      }
      return bad;
    }
    if (threads > rows[0] / 2) threads = rows[0] / 2;
    parts = (parts + threads - 1) / threads * threads;
#pragma omp parallel for ordered schedule(static, 1) num_threads(threads) reduction(| : bad)
    for (i64 index = 0; index < parts; index++) {
      Tile own = part(index, parts);
      bad |= compute(own);
      if (scatter) {
#pragma omp ordered
        scatter(own);
      }
    }
    return bad;
  }
};

template <class T> void add_row(char* to, const char* from, i64 bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); i++) ((T*)to)[i] += ((const T*)from)[i];
}

extern "C" {
Multiply<float> product_of_floats = product<float>;
Multiply<double> product_of_doubles = product<double>;

// Returns `stop`, or the step that met a fault.
i64 forward(Walk& walk, i64 start, i64 stop) {
  Step step;
  for (i64 at = start; at < stop; at++) {
    step.load(walk, at);
    Operation& op = *step.op;
    if (step.run(walk.threads, op.forward, nullptr)) return at;
    step.each_repeat([&](i64 i, char* first, char* again) { std::memcpy(again, first, op.result_bytes[i]); });
    if (!op.has_gradients) continue;
    for (i64 level = 0; level < op.levels; level++) op.saved[level] += step.rows[level];
    i64 tracked = op.teaches ? WEIGHTS : 0, learning = op.teaches;
    for (i64 i = 0; i < op.arguments; i++) {
      const i64* edges = walk.read_edges + walk.reads[at] + i;
      for (i64 row = edges[0]; row < edges[1] && op.reaches[i] && !(tracked >> i & 1); row++) {
        if (walk.marks[walk.sources[row]]) tracked |= i64(1) << i, learning |= op.reaches[i];
      }
    }
    walk.tracked_arguments[at] = tracked;
    for (i64 i = 0; i < op.results; i++) walk.marks[walk.first_column + walk.columns[at] + i] = learning >> i & 1;
  }
  return stop;
}

// Goes down from `stop`, until `start` or until an operation has no room to emit. Returns where.
i64 backward(Walk& walk, i64 start, i64 stop) {
  Step step;
  for (i64 at = stop - 1; at >= start; at--) {
    if (!walk.operations[walk.kinds[at]]->has_gradients) continue;
    step.load(walk, at);
    Operation& op = *step.op;
    for (i64 level = 0; level < op.levels; level++) {
      if (op.emitted[level] + step.rows[level] > op.room[level]) return at + 1;
    }
    for (i64 level = 0; level < op.levels; level++) op.saved[level] -= step.rows[level];
    i64 live = 0, tracked = walk.tracked_arguments[at];
    for (i64 i = 0; i < op.results; i++) live |= i64(walk.marks[walk.first_column + walk.columns[at] + i]) << i;
    if (!live || !tracked) continue;
    step.each_repeat([&](i64 i, char* first, char* again) {
      if (live >> i & 1) (op.is_double[i] ? add_row<double> : add_row<float>)(first, again, op.result_bytes[i]);
    });
    step.tile.live = live, step.tile.tracked = tracked, op.live |= live;
    step.tile.discarded = walk.discarded ? walk.discarded + walk.calls[at] : nullptr;
    step.run(walk.threads, op.backward, op.scatter);
    for (i64 level = 0; level < op.levels; level++) op.emitted[level] += step.rows[level];
    for (i64 i = 0; i < op.arguments; i++) {
      if (!(tracked >> i & 1 && op.reaches[i] & live)) continue;
      const i64* edges = walk.read_edges + walk.reads[at] + i;
      for (i64 row = edges[0]; row < edges[1]; row++) walk.marks[walk.sources[row]] = 1;
    }
  }
  return start;
}

// `out` needs room for 64 more bytes in each of the `depth` rows.
void pack_weight(const void* weight, i64 depth, i64 width, i64 down, i64 across, void* out, i64 is_double) {
  if (is_double) pack((const double*)weight, depth, width, down, across, (double*)out);
  else pack((const float*)weight, depth, width, down, across, (float*)out);
}
}
