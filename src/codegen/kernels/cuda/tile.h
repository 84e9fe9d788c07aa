// What the heavy kernels share: copies into shared memory, tensor cores, and the tile epilogue.
//
// An operand hook is a struct. Its `outer` index picks a line, and `run` counts 16 bytes along it:
//   kConstant    it may be read before the wait
//   kTransposed  its lines run across the depth, not along it
//   kCopies      it has `Source source(p, batch, outer, run)`; else it has
//                `Pack<Element, 16 / sizeof(Element)> gather(p, batch, outer, run)`
#pragma once

#include "cuda/common.h"

namespace fly {

/// Up to 16 bytes in memory. The rest of the 16 count as zeros.
struct Source {
  const void* address;
  int bytes;
};

FLY_INLINE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

FLY_INLINE char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

FLY_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int StillRunning>
FLY_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(StillRunning) : "memory");
}
FLY_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A barrier for all threads of a cluster of `Blocks`.
template <int Blocks>
FLY_INLINE void meet() {
  if constexpr (Blocks > 1) {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  } else {
    __syncthreads();
  }
}

/// The same place in the shared memory of another block of a cluster of `Blocks`.
template <int Blocks, class T>
FLY_INLINE T* in_block(T* own, int block) {
  if constexpr (Blocks > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}

// Numbered barriers for some of a block's threads. Those that only arrive do not wait.
FLY_INLINE void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
FLY_INLINE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

struct Depths {
  Index first, end;
};

/// Whatever the memory behind `first` and `end` holds, it is a part of the depth, and not empty.
template <int Step>
FLY_INLINE Depths band(u32 first, u32 end, Index depth) {
  const Index steps = ceil_div<Index>(depth, Step), start = minimum<u64>(first, steps - 1);
  return {start * Step, minimum(maximum<Index>(minimum<u64>(end, steps), start + 1) * Step, depth)};
}

struct Place {
  Index row, column;
};

/// Tiles that run together share operands: they go through bands of eight rows, column by column.
FLY_INLINE Place place_in_bands(Index tile, Index rows, Index columns) {
  const Index band = quotient(tile, 8 * columns) * 8, height = minimum<Index>(8, rows - band),
              in_band = tile - band * columns;
  return {band + rest(in_band, height), quotient(in_band, height)};
}

/// Starts bringing one run of an operand into shared memory. One that is not `inside` becomes
/// zeros.
template <class Operand, class Params>
FLY_INLINE void fetch_run(const Params& p, char* to, Index batch, Index outer, Index run,
                          bool inside) {
  if constexpr (Operand::kCopies) {
    const Source from = Operand::source(p, batch, outer, run);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from.address), "r"(inside ? from.bytes : 0)
                 : "memory");
  } else {
    using Run = decltype(Operand::gather(p, batch, outer, run));
    store(to, inside ? Operand::gather(p, batch, outer, run) : Run{});
  }
}

/// Four 8 x 16-byte matrices. Each thread names one line of one of them.
template <bool Transposed>
FLY_INLINE void load_matrices(u32 (&to)[4], const char* line) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(line)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(line)));
  }
}

/// Adds 16 rows times 8 columns over 32 bytes of depth. `f32` means TF32, and `u8` meets `i8`.
template <class Element, class Sum>
FLY_INLINE void multiply_tiles(Sum (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define FLY_MMA(c, form, kind)                                                                    \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<Element, bf16>) {
    FLY_MMA(c, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<Element, f16>) {
    FLY_MMA(c, "m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<Element, f32>) {
    FLY_MMA(c, "m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else if constexpr (kSame<Element, e4m3>) {
    f32 own[4] = {};  // Tensor cores sum these in few bits.
    FLY_MMA(own, "m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += own[i];
  } else if constexpr (kSame<Element, u8>) {
    FLY_MMA(c, "m16n8k32.row.col.s32.u8.s8.s32", "+r");
  } else {
    FLY_MMA(c, "m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
#undef FLY_MMA
}

/// Runs the epilogue hooks over a tile, `P::kWidth` columns at a time. `P::load_column` gets from
/// memory what is the same in every row, `P::load_early` the rest, and `P::finish` takes those and
/// the sums. The loads of `Batch` runs are in flight, the first while the tile is being computed.
template <class P, int Rows, int Columns, int Threads, int Batch = 4>
class TileEpilogue {
  static constexpr int kPerRow = Columns / P::kWidth, kTurns = ceil_div(Rows * kPerRow, Threads);
  static constexpr int kBatch = kTurns < Batch ? kTurns : Batch;
  static constexpr bool kKeepsColumn = Threads % kPerRow == 0;

 public:
  static constexpr bool kFitsOneBatch = kTurns <= Batch;

  /// The tile ends at `end_row` and `end_column`, if not before.
  FLY_INLINE TileEpilogue(const typename P::Params& p, int thread, Index batch, Index row,
                          Index column, Index end_row, Index end_column)
      : p_(p),
        thread_(thread),
        batch_(batch),
        row_(row),
        column_(column),
        end_row_(end_row),
        end_column_(end_column) {}

  FLY_INLINE void load_first_batch() {
    if constexpr (kKeepsColumn) column_loads_[0] = P::load_column(p_, batch_, run_at(0));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_turn(i, i);
  }

  /// `sums_at(row, column)` gives the sums of one run in the tile. `kept` is what the prologue kept
  /// of each row.
  template <class Sums>
  FLY_INLINE void finish(Sums sums_at, const typename P::Kept* kept = nullptr) {
#pragma unroll 1
    for (int first = 0; first < kTurns && row_ + place(first).row < end_row_; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto [r, c] = place(first + i);
        if (r < Rows && row_ + r < end_row_ && column_ + c < end_column_) {
          P::finish(p_, batch_, row_ + r, quotient(column_ + c, P::kWidth),
                    column_loads_[kKeepsColumn ? 0 : i], early_[i],
                    P::kHasPrologue ? kept[r] : typename P::Kept{}, sums_at(r, c));
        }
        if (first + i + kBatch < kTurns) load_turn(first + i + kBatch, i);
      }
    }
  }

 private:
  /// Of this thread's run in the tile.
  FLY_INLINE Place place(u32 turn) const {
    if constexpr (kKeepsColumn)
      return {Index(thread_ / kPerRow + turn * (Threads / kPerRow)),
              Index(thread_ % kPerRow * P::kWidth)};
    const u32 run = thread_ + turn * Threads;
    return {Index(run / kPerRow), Index(run % kPerRow * P::kWidth)};
  }

  /// Runs past the end load the last one's.
  FLY_INLINE Index run_at(int turn) const {
    return quotient(minimum<Index>(column_ + place(turn).column, end_column_ - 1), P::kWidth);
  }

  FLY_INLINE void load_turn(int turn, int slot) {
    if constexpr (!kKeepsColumn) column_loads_[slot] = P::load_column(p_, batch_, run_at(turn));
    early_[slot] = P::load_early(p_, batch_, minimum<Index>(row_ + place(turn).row, end_row_ - 1),
                                 run_at(turn));
  }

  const typename P::Params& p_;
  u32 thread_;
  Index batch_, row_, column_, end_row_, end_column_;
  typename P::ColumnLoads column_loads_[kKeepsColumn ? 1 : kBatch];
  typename P::Early early_[kBatch];
};

/// Sums in registers, as the epilogue takes them.
template <class Sum, int N>
struct Sums {
  Sum values[N];

  FLY_INLINE Sum operator[](int i) const { return values[i]; }

  /// Adds up partial sums that lie `pitch` apart.
  template <int Parts>
  static FLY_INLINE Sums of_parts(const Sum* first, int pitch) {
    Sums total;
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const Pack<Sum, N> more = load<N>(first + part * pitch);
#pragma unroll
      for (int i = 0; i < N; ++i) total.values[i] = part == 0 ? more[i] : add(total[i], more[i]);
    }
    return total;
  }
};

}  // namespace fly
