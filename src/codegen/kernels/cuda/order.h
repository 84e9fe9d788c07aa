// A stable merge sort of rows of any length, in one launch.
//
// A block sorts a tile in shared memory. A tile holds several short rows, or a piece of a long one.
// Long rows then go through phases, each of which merges pairs of sorted runs, a tile of output at
// a time. Blocks draw these tasks in order from a counter, and wait until the phase before is over.
// So a block waits only for blocks that already run, however few fit on the GPU.
#pragma once

#include "cuda/common.h"

namespace fly {

template <class P>
concept OrderProblem = requires(const typename P::Params& p, Index row, Index column) {
  typename P::Key;  // i32 or i64.
  P::kTile;
  P::kThreads;
  P::kSlots;        // The `Item`s in shared memory.
  P::kHasLongRows;  // Whether a row may be longer than a tile.
  P::rows(p);
  P::columns(p);
  P::key(p, row, column);
  P::store(p, row, column, i32());  // Says where the key that belongs there comes from.
  P::counters(p);                   // Two zeros.
  P::items(p);                      // Room for two `Item`s for each key.
};

template <OrderProblem P>
class MergeSort {
  using Key = typename P::Key;
  using Params = typename P::Params;
  static constexpr int kTile = P::kTile, kThreads = P::kThreads, kOwn = kTile / kThreads;
  static constexpr Key kLargest = Key(~Wrapping<Key>(0) >> 1);

  struct alignas(2 * sizeof(Key)) Item {
    Key key, position;
  };

  /// Padded, so that the threads' runs begin in different banks.
  static FLY_INLINE Item& slot(int i) {
    __shared__ Item tile[P::kSlots];
    return tile[i + u32(i) / kOwn];
  }

  static FLY_INLINE void publish(const Item (&own)[kOwn]) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) slot(threadIdx.x * kOwn + i) = own[i];
    __syncthreads();
  }

  /// Takes the items from `rank` on, in the merger of the slots [first, middle) and [middle, end).
  static FLY_INLINE void merge(int first, int middle, int end, int rank, Item (&own)[kOwn]) {
    int low = maximum(rank - (end - middle), 0), high = minimum(rank, middle - first);
    while (low < high) {
      const int probe = (low + high) / 2;
      const bool precedes = slot(first + probe).key <= slot(middle + rank - 1 - probe).key;
      low = precedes ? probe + 1 : low;
      high = precedes ? high : probe;
    }
    int left = first + low, right = middle + rank - low;
    Item a = slot(left), b = slot(right);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const bool takes_a = right >= end || (left < middle && a.key <= b.key);
      own[i] = takes_a ? a : b;
      const Item next = slot(takes_a ? ++left : ++right);
      a = takes_a ? next : a;
      b = takes_a ? b : next;
    }
  }

  /// Sorts each run of 2^`bits` slots. Run i holds the row `row + i`, from `column` on.
  static FLY_INLINE void sort_tile(const Params& p, i64 row, i64 column, int bits) {
#pragma unroll
    for (int step = 0; step < kOwn; ++step) {
      const int i = step * kThreads + threadIdx.x;
      const i64 own_row = row + (i >> bits), own_column = column + (i & ((1 << bits) - 1));
      const bool exists = own_row < P::rows(p) && own_column < P::columns(p);
      slot(i) = {exists ? P::key(p, own_row, own_column) : kLargest, Key(own_column)};
    }
    __syncthreads();
    Item own[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own[i] = slot(threadIdx.x * kOwn + i);
#pragma unroll
    for (int round = 0; round < kOwn; ++round) {  // Only neighbours swap, which is stable.
#pragma unroll
      for (int i = round % 2; i + 1 < kOwn; i += 2) {
        const Item a = own[i], b = own[i + 1];
        own[i] = b.key < a.key ? b : a;
        own[i + 1] = b.key < a.key ? a : b;
      }
    }
    publish(own);
#pragma unroll 1
    for (int length = kOwn; length < 1 << bits; length *= 2) {
      const int first = threadIdx.x * kOwn & -2 * length;
      merge(first, first + length, first + 2 * length, threadIdx.x * kOwn - first, own);
      publish(own);
    }
  }

  /// How many of the first `rank` items of a merger come from `a`. A warp probes 32 at a time.
  static FLY_INLINE i64 taken_from(const Item* a, i64 in_a, i64 in_b, i64 rank) {
    i64 low = maximum<i64>(rank - in_b, 0), high = minimum(rank, in_a);
    while (low < high) {
      const i64 step = (high - low + 31) >> 5, probe = low + threadIdx.x % 32 * step;
      const int passed = __popc(
          __ballot_sync(kFullMask, probe < high && a[probe].key <= a[in_a + rank - 1 - probe].key));
      high = minimum(high, low + passed * step);
      if (passed > 0) low += (passed - 1) * step + 1;
    }
    return low;
  }

  /// Makes the tile at `column`, as a row's runs of `length` merge in pairs.
  static FLY_INLINE void merge_tile(const Item* row, i64 columns, i64 column, i64 length) {
    __shared__ i64 taken[2];
    const i64 first = column & -2 * length, rank = column - first;
    const i64 in_a = minimum(length, columns - first);
    const i64 in_b = minimum(length, columns - first - in_a);
    const int count = minimum<i64>(kTile, columns - column), warp = threadIdx.x / 32;
    const Item* a = row + first;
    if (warp < 2) taken[warp] = taken_from(a, in_a, in_b, rank + warp * count);
    __syncthreads();
    const int middle = taken[1] - taken[0];
    const i64 from_a = taken[0], from_b = in_a + rank - taken[0] - middle;
    Item own[kOwn];
#pragma unroll
    for (int step = 0; step < kOwn; ++step) {
      const int i = minimum<int>(step * kThreads + threadIdx.x, count - 1);
      own[step] = a[(i < middle ? from_a : from_b) + i];
    }
#pragma unroll
    for (int step = 0; step < kOwn; ++step) slot(step * kThreads + threadIdx.x) = own[step];
    __syncthreads();
    merge(0, middle, count, minimum<int>(threadIdx.x * kOwn, count), own);
    publish(own);
  }

 public:
  static FLY_INLINE void run(const Params& p) {
    const i64 rows = P::rows(p), columns = P::columns(p);
    const int row_bits = 32 - __clz(maximum<int>(columns, kOwn) - 1);
    const int bits = minimum(row_bits, 31 - __clz(kTile));
    const bool is_long = P::kHasLongRows && columns > kTile;
    const u32 per_row = is_long ? ceil_div<i64>(columns, kTile) : 1;
    const u32 tiles = ceil_div<i64>(rows * per_row << bits, kTile), merges = row_bits - bits;
    u32 *drawn = P::counters(p), *done = drawn + 1;
    Item* items = static_cast<Item*>(P::items(p));
    pdl_launch_dependents();
    pdl_wait();

    for (u32 task = blockIdx.x;; task += gridDim.x) {
      if (is_long) {
        __shared__ u32 ticket;
        if (threadIdx.x == 0) {
          const u32 own = ticket = atomicAdd(drawn, 1);
          const u32 earlier = own < tiles * (merges + 1) ? own - own % tiles : 0;
          while (*static_cast<volatile u32*>(done) < earlier) {
          }
          __threadfence();
        }
        __syncthreads();
        task = ticket;
      }
      if (task >= tiles * (merges + 1)) return;
      const u32 phase = is_long ? task / tiles : 0, tile = task - phase * tiles;
      const i64 row = i64(tile / per_row) * (kTile >> bits), column = i64(tile % per_row) * kTile;
      const auto row_after = [&](u32 pass) { return items + (pass % 2 * rows + row) * columns; };
      if (phase == 0) {
        sort_tile(p, row, column, bits);
      } else {
        merge_tile(row_after(phase - 1), columns, column, i64(kTile) << (phase - 1));
      }
#pragma unroll 2
      for (int i = threadIdx.x; i < kTile; i += kThreads) {
        const i64 own_row = row + (i >> bits), own_column = column + (i & ((1 << bits) - 1));
        if (own_row >= rows || own_column >= columns) continue;
        if (is_long && phase < merges) {
          row_after(phase)[own_column] = slot(i);
        } else {
          P::store(p, own_row, own_column, i32(slot(i).position));
        }
      }
      __syncthreads();
      if (is_long && threadIdx.x == 0) {
        __threadfence();
        atomicAdd(done, 1);
      }
    }
  }
};

}  // namespace fly
