// The key of a given rank in a long row, by one block.
//
// The rank-th smallest of the threads' own smallest keys bounds the answer from above, and few keys
// are below that bound. So two passes over the row usually do. `P` gives `columns` and `key`.
#pragma once

#include "cuda.h"

namespace fly {

template <class P>
FLY_INLINE typename P::Key find_rank(const typename P::Params& p, Index row, Index rank) {
  using Key = typename P::Key;
  constexpr int kThreads = P::kThreads, kWidth = P::kWidth;
  constexpr Key kLargest = Key(~Wrapping<Key>(0) >> 1);
  const auto for_own_keys = [&](auto visit) {
#pragma unroll 8
    for (Index run = threadIdx.x; run < P::columns(p) / kWidth; run += kThreads) {
      const Pack<Key, kWidth> keys = P::keys(p, row, run);
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) visit(keys[lane]);
    }
  };
  const auto rank_among_threads = [&](Key own) {
    return key_of_rank<Key>(rank, [&](Key bound) { return __syncthreads_count(own < bound); });
  };

  if (rank < kThreads) {
    __shared__ Key below[kThreads];
    __shared__ int count;
    Key smallest = kLargest;
    for_own_keys([&](Key key) { smallest = minimum(smallest, key); });
    if (threadIdx.x == 0) count = 0;
    const Key bound = rank_among_threads(smallest);
    for_own_keys([&](Key key) {
      if (key >= bound) return;
      const int place = atomicAdd(&count, 1);
      if (place < kThreads) below[place] = key;
    });
    __syncthreads();
    if (count <= kThreads)
      return rank_among_threads(threadIdx.x < count ? below[threadIdx.x] : bound);
  }
  return key_of_rank<Key>(rank, [&](Key bound) {
    Index own = 0;
    for_own_keys([&](Key key) { own += key < bound ? 1 : 0; });
    __syncthreads();
    return join_neighbours<kThreads, 0>(own, add<Index>);
  });
}

}  // namespace fly
