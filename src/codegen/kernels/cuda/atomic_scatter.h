// Joins integers into a tensor by atomics. Their order does not change the result.
//
// Threads would queue for the few places of a small tensor, such as a histogram. So each block
// fills a copy of its own in shared memory, and joins that to the tensor at its end.
#pragma once

#include "cuda/common.h"

namespace fly {

enum class Combiner { Sum, Min, Max };

template <class T, Combiner How, int Capacity>
class AtomicScatter {
 public:
  FLY_INLINE AtomicScatter(T* to, Index size, T neutral)
      : to_(to), copied_(size <= Capacity ? size : 0), neutral_(neutral) {
    for (int i = threadIdx.x; i < copied_; i += blockDim.x) copy()[i] = neutral;
    __syncthreads();
  }

  FLY_INLINE void update(Index offset, T value) const {
    if (copied_ == 0) {
      join(to_ + offset, value);
    } else if constexpr (How == Combiner::Sum && sizeof(T) == 8) {
      // Shared memory adds only 32 bits at a time.
      u32* halves = reinterpret_cast<u32*>(copy() + offset);
      const u32 low = u32(value), carry = atomicAdd(halves, low) + low < low ? 1 : 0;
      if (const u32 high = u32(value >> 32) + carry; high != 0) atomicAdd(halves + 1, high);
    } else {
      join(copy() + offset, value);
    }
  }

  FLY_INLINE void finish() const {
    __syncthreads();
    for (int i = threadIdx.x; i < copied_; i += blockDim.x) {
      if (copy()[i] != neutral_) join(to_ + i, copy()[i]);
    }
  }

 private:
  static FLY_INLINE T* copy() {
    __shared__ T memory[Capacity > 0 ? Capacity : 1];
    return memory;
  }

  static FLY_INLINE void join(T* place, T value) {
    if constexpr (How == Combiner::Sum) {
      atomicAdd(reinterpret_cast<Wrapping<T>*>(place), Wrapping<T>(value));
    } else if constexpr (How == Combiner::Min) {
      atomicMin(place, value);
    } else {
      atomicMax(place, value);
    }
  }

  T* to_;
  int copied_;
  T neutral_;
};

}  // namespace fly
