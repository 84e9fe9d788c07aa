// What a stencil kernel needs when a team of threads shares each run of rows.
#pragma once

#include "cuda/common.h"

namespace fly {

/// Threads that lie `Runs` apart are a team. The first of each gets its team's totals.
template <int Runs, int Threads, class T, int N, class Combine>
FLY_INLINE void reduce_over_team(T (&totals)[N], Combine combine) {
  __shared__ T partial[Threads / 32][N][Runs];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int step = Runs; step < 32; step *= 2)
      totals[i] = combine(totals[i], shuffle(totals[i], lane ^ step));
    if (lane < Runs) partial[threadIdx.x / 32][i][lane] = totals[i];
  }
  __syncthreads();
  if (threadIdx.x >= Runs) return;
#pragma unroll 4
  for (int warp = 1; warp < Threads / 32; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i] = combine(totals[i], partial[warp][i][lane]);
  }
}

}  // namespace fly
