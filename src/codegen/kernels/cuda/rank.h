// The key of a given rank in a long row, by a cluster of `P::kBlocks` blocks.
//
// The rank-th smallest of the threads' own smallest keys bounds the answer from above, and few keys
// are below that bound. So two passes over the row usually do. `P` gives `columns` and `keys`.
#pragma once

#include "cuda/tile.h"

namespace fly {

/// Only the cluster's first block gets the answer.
template <class P>
FLY_INLINE typename P::Key find_rank(const typename P::Params& p, Index row, Index rank) {
  using Key = typename P::Key;
  constexpr int kThreads = P::kThreads, kWidth = P::kWidth, kBlocks = P::kBlocks;
  constexpr Key kLargest = Key(~Wrapping<Key>(0) >> 1);
  const int own_block = blockIdx.x % kBlocks;
  const auto for_own_keys = [&](int blocks, auto visit) {
#pragma unroll 4
    for (Index run = own_block * kThreads + threadIdx.x; run < P::columns(p) / kWidth;
         run += blocks * kThreads) {
      const Pack<Key, kWidth> keys = P::keys(p, row, run);
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) visit(keys[lane]);
    }
  };
  const auto rank_among_threads = [&](Key own) {
    return key_of_rank<Key>(rank, [&](Key bound) { return __syncthreads_count(own < bound); });
  };

  if (rank < kThreads) {
    __shared__ Key smallest[kThreads], below[kThreads];
    __shared__ int count;
    Key least = kLargest;
    for_own_keys(kBlocks, [&](Key key) { least = minimum(least, key); });
    smallest[threadIdx.x] = least;
    if (threadIdx.x == 0) count = 0;
    meet<kBlocks>();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      least = minimum(least, *in_block<kBlocks>(&smallest[threadIdx.x], block));
    const Key bound = rank_among_threads(least);
    for_own_keys(kBlocks, [&](Key key) {
      if (key >= bound) return;
      const int place = atomicAdd(in_block<kBlocks>(&count, 0), 1);
      if (place < kThreads) *in_block<kBlocks>(&below[place], 0) = key;
    });
    meet<kBlocks>();
    if (own_block == 0 && count <= kThreads)
      return rank_among_threads(threadIdx.x < count ? below[threadIdx.x] : bound);
  }
  if (own_block != 0) return 0;
  return key_of_rank<Key>(rank, [&](Key bound) {
    Index own = 0;
    for_own_keys(1, [&](Key key) { own += key < bound ? 1 : 0; });
    __syncthreads();
    return join_neighbours<kThreads, 0>(own, add<Index>);
  });
}

}  // namespace fly
