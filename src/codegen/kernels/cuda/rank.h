// Selects the key of a given rank in a long row, as top-k and k-th value need.
//
// Each thread finds the minimum of its keys. The `rank`-th smallest of those minima is an upper
// bound on the answer, and few keys lie below it, so a second pass collects them in shared memory.
// If the rank is too large for that, or too many keys are below, one block searches bit by bit.
#pragma once

#include "cuda/tile.h"

namespace fly {

template <class P>
concept RankProblem = requires(const typename P::Params& p, Index row, Index run) {
  typename P::Key;       // A signed integer.
  P::kThreads;           // In a block.
  P::kCluster;           // The blocks that share a row.
  P::kWidth;             // The keys in a run. It divides their number.
  P::columns(p);         // The keys in a row.
  P::keys(p, row, run);  // One run, as a `Pack`.
};

/// The rank counts from 0, the smallest. Only the cluster's first block gets the answer.
template <RankProblem P>
FLY_INLINE typename P::Key find_rank(const typename P::Params& p, Index row, Index rank) {
  using Key = typename P::Key;
  constexpr int kThreads = P::kThreads, kWidth = P::kWidth, kCluster = P::kCluster;
  constexpr Key kLargest = Key(~Wrapping<Key>(0) >> 1);
  const int own_block = blockIdx.x % kCluster;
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
    for_own_keys(kCluster, [&](Key key) { least = minimum(least, key); });
    smallest[threadIdx.x] = least;
    if (threadIdx.x == 0) count = 0;
    cluster_sync<kCluster>();
#pragma unroll
    for (int block = 0; block < kCluster; ++block)
      least = minimum(least, *map_shared_rank<kCluster>(&smallest[threadIdx.x], block));
    const Key bound = rank_among_threads(least);
    for_own_keys(kCluster, [&](Key key) {
      if (key >= bound) return;
      const int place = atomicAdd(map_shared_rank<kCluster>(&count, 0), 1);
      if (place < kThreads) *map_shared_rank<kCluster>(&below[place], 0) = key;
    });
    cluster_sync<kCluster>();
    if (own_block == 0 && count <= kThreads)
      return rank_among_threads(threadIdx.x < count ? below[threadIdx.x] : bound);
  }
  if (own_block != 0) return 0;
  return key_of_rank<Key>(rank, [&](Key bound) {
    Index own = 0;
    for_own_keys(1, [&](Key key) { own += key < bound ? 1 : 0; });
    __syncthreads();
    return all_reduce<kThreads>(own, add<Index>);
  });
}

}  // namespace fly
