// The Hopper GEMM: persistent, warp-specialised blocks, with TMA and `wgmma`.
//
//   consumers       Two warpgroups. Each multiplies 64 of the tile's 128 columns, or half the rows
//                   of a tile of 64, and leaves its accumulators in a C tile in shared memory.
//   epilogue warps  Apply the epilogue to the C tile, while the consumers are on the next tile.
//   producer        One thread of the last warp, which issues the TMA loads. Those of the first
//                   weights come before the PDL wait.
//
// It computes C^T = B A^T. That makes the weights `wgmma`'s first operand, which may come from
// registers, so int8 weights are converted on the way (W8A16). It also lets a tile have any
// multiple of 16 rows. The blocks of a cluster of 2 take tiles side by side in N, and each
// multicasts half of their common A.
//
// Float32 operands are split into two TF32 parts each, and take three products (3xTF32). Four warps
// split A in shared memory, and the consumers split B in registers.
//
// Float8 with scales for blocks of K is the exception, and computes C = A B^T: each consumer takes
// 64 rows and all columns. A thread then has two rows, and so needs only two of A's scales a step.
#pragma once

#include "cuda/dequantize.h"
#include "cuda/epilogue.h"
#include "cuda/hopper.h"
#include "cuda/hopper_block_scales.h"

namespace fly {

template <class P>
concept HopperGemmProblem =
    GemmShape<P> && WithEpilogue<P> &&
    TmaLoaded<typename P::A, typename P::Params> &&   // In boxes of kTileM / kCluster rows.
    TmaLoadedB<typename P::B, typename P::Params> &&  // In boxes of kBoxN columns.
    requires(const typename P::Params& p, Index batch, Index m0, Index column,
             typename P::Acc (&acc)[P::kTileM * P::kTileN / 1024][4],
             Choose<P::kConvertsB || P::kSplits, u32[4], u64>& b, u64 a, bool accumulates) {
      // The C tile's type: `Acc`, or f16 or bf16 if the epilogue starts by rounding to that.
      typename P::ElementC;
      P::bias(p, batch, column);  // Added before that rounding.
      P::kTileM, P::kTileN;       // A tile has 128 or 64 columns.
      P::kBoxN;                   // The columns in a box of B: 64, or all that there are.
      P::kSharesEpilogue;         // The consumers share every epilogue, and not only the last.
      P::kStages;                 // Each holds 128 bytes of K.
      P::kCluster;                // 1 or 2 blocks.
      P::kHasOddTileN;            // In a cluster of 2, the last column of tiles has no partner.
      P::kPersistent;             // Otherwise a block has one tile, and C replaces the stages.
      P::kLeadSteps;              // How far the first consumer starts ahead of the second.
      P::kEpiloguePrefetch;       // How many runs' inputs an epilogue thread has in flight.
      P::kConvertsB;              // B is int8, and becomes `Element` in registers.
      P::kPromotes;               // Each step's result is added to accumulators of its own.
      P::kSplits;                 // 3xTF32.
      P::kHasAScales;             // Float32, one for each row and step. Tiles are then 128 x 128.
      requires !P::kHasAScales || WithBlockScales<P>;
      P::k_of_b(p, column);      // Where a step starts in B, whose K may lack padding that A's has.
      P::k_range(p, batch, m0);  // The `KRange` of the tile that starts at row `m0`.
      P::wgmma(acc, b, a, accumulates);  // A consumer's part of the tile, over 32 bytes of K.
    };

template <HopperGemmProblem P>
class HopperGemm {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Acc = typename P::Acc;
  using ElementC = typename P::ElementC;
  using State = PipelineState<P::kStages>;

  static constexpr int kTileM = P::kTileM, kTileN = P::kTileN, kStepK = 128 / sizeof(Element);
  static constexpr int kBoxesB = kTileN / 64, kConsumerM = kTileM * kBoxesB / 2;
  /// A stage holds A, and then each box of B.
  static constexpr int kBytesA = kTileM * 128, kLineBytesB = P::kConvertsB ? 64 : 128,
                       kBoxBytesB = 64 * kLineBytesB, kStageBytes = kBytesA + kBoxesB * kBoxBytesB;
  /// The low parts of a split A follow all stages.
  static constexpr int kOffsetLow = P::kStages * kStageBytes,
                       kPipelineBytes = kOffsetLow + (P::kSplits ? P::kStages * kBytesA : 0),
                       kOffsetC = P::kPersistent ? kPipelineBytes : 0;
  static constexpr int kConsumerThreads = 2 * kWarpgroupThreads,
                       kSplitterThreads = P::kSplits ? 128 : 0,
                       kEpilogueThreads = P::kThreads - kConsumerThreads - kSplitterThreads - 32;
  /// 512 threads start with 128 registers each, and share them out anew. 384 start with 168.
  static constexpr bool kMovesRegisters = P::kThreads > 384;
  static constexpr int kConsumerRegisters = P::kSplits ? 192 : 168,
                       kOtherRegisters = 2 * 128 - kConsumerRegisters;
  static constexpr int kConsumerPrefetch = (kMovesRegisters ? 2 : 1) * P::kEpiloguePrefetch;
  /// Of an epilogue that they share with its own warps.
  static constexpr int kFirstConsumerRow =
      kEpilogueThreads > kConsumerThreads / 2 ? kTileM / 2 : kTileM / 4;
  /// Named barriers.
  static constexpr int kMainLoopDone = 1, kLeadTaken = 2;
  /// Undoes the scaling of converted weights.
  static constexpr f32 kAccScale = P::kConvertsB ? Half2<Element>::kInt8Divisor : 1;
  /// acc[j][i] is in row j * 8 + lane % 4 * 2 + i % 2, and in the thread's column i / 2.
  using ConsumerAcc = Acc[kConsumerM / 8][4];

  struct Barriers {
    Pipeline<P::kStages> pipeline;
    Mbarrier c_full, c_empty;
    Mbarrier is_split[P::kStages];
  };

  struct Tile {
    Index batch, m0, n0;
    bool multicasts;  ///< The cluster's other block has the same rows.
    bool is_last;     ///< Of this block.
  };

 public:
  static constexpr int kSharedBytes =
      larger(kPipelineBytes, kOffsetC + kTileM * kTileN * sizeof(ElementC));

  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    __shared__ Barriers barriers;
    if (threadIdx.x == 0) {
      barriers.pipeline.init(kConsumerThreads / 32 * P::kCluster);
      barriers.c_full.init(kConsumerThreads / 32);
      barriers.c_empty.init((kEpilogueThreads + (P::kSharesEpilogue ? kConsumerThreads : 0)) / 32);
      for (int stage = 0; P::kSplits && stage < P::kStages; ++stage)
        barriers.is_split[stage].init(kSplitterThreads / 32);
    }
    prefetch_tensor_maps(p);
    fence_mbarrier_init();
    cluster_sync<P::kCluster>();
    if (const int warpgroup = warpgroup_index(); warpgroup < 2) {
      if constexpr (kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
      pdl_wait();
      consumer(p, barriers, warpgroup);
    } else {
      if constexpr (kMovesRegisters) setmaxnreg_dec<kOtherRegisters>();
      if (!P::B::kConstant || threadIdx.x < P::kThreads - 32) pdl_wait();
      if (threadIdx.x < kConsumerThreads + kEpilogueThreads) {
        epilogue_warps(p, barriers);
      } else if (P::kSplits && threadIdx.x < P::kThreads - 32) {
        if constexpr (P::kSplits) splitter_warps(p, barriers);
      } else if (threadIdx.x % 32 == 0) {
        producer(p, barriers);
      }
    }
  }

 private:
  /// The tile scheduler. Calls `visit(tile, phase)` for each of this block's tiles, with the phase
  /// of the C tile's mbarriers.
  ///
  /// With `kHasOddTileN`, clusters go over a grid of cells that are two tiles high and one wide.
  /// Cells 2i and 2i + 1 of a row stand for the upper and the lower pair of tiles in those two
  /// columns. In the last column the blocks take the cell's own two tiles, and do not multicast.
  template <class Visit>
  static FLY_INLINE void for_each_tile(const Params& p, Visit visit) {
    const Index cells_m = ceil_div<Index>(P::m(p), kTileM * (P::kHasOddTileN ? 2 : 1)),
                cells_n = ceil_div<Index>(P::n(p), kTileN * (P::kHasOddTileN ? 1 : P::kCluster)),
                rank = blockIdx.x % P::kCluster;
    const Index cells = P::batches(p) * cells_m * cells_n, clusters = gridDim.x / P::kCluster;
    PipelineState<1> c_state;
#pragma unroll 1
    for (Index i = blockIdx.x / P::kCluster; i < cells; i += clusters) {
      Coord at = rasterise(remainder(i, cells_m * cells_n), cells_m, cells_n);
      const bool multicasts = P::kCluster > 1 && !(P::kHasOddTileN && at.n == cells_n - 1);
      if constexpr (P::kHasOddTileN) {
        at = multicasts ? Coord{at.m * 2 + remainder(at.n, 2), quotient(at.n, 2) * 2 + rank}
                        : Coord{at.m * 2 + rank, at.n};
      } else {
        at.n = at.n * P::kCluster + rank;
      }
      visit(Tile{.batch = quotient(i, cells_m * cells_n),
                 .m0 = at.m * kTileM,
                 .n0 = at.n * kTileN,
                 .multicasts = multicasts,
                 .is_last = i + clusters >= cells},
            (c_state++).phase);
    }
  }

  static FLY_INLINE void producer(const Params& p, Barriers& barriers) {
    constexpr int kBoxM = kTileM / P::kCluster;
    State state;
    bool must_wait = P::B::kConstant;
    for_each_tile(p, [&](const Tile& tile, u32) {
      const KRange range = P::k_range(p, tile.batch, tile.m0);
      // TMA is slow to fill lines with zeros, and nothing reads the results past the last column.
      const int boxes = tile.n0 + 64 < P::n(p) ? kBoxesB : 1;
      const auto acquire = [&](State at) {
        return barriers.pipeline.producer_acquire(at, dynamic_shared_memory(), kStageBytes,
                                                  kBytesA + boxes * P::kBoxN * kLineBytesB);
      };
      const auto load_b = [&](TmaDestination stage, Index k) {
        stage.evict_first = streams_weights<P>(p);
#pragma unroll
        for (int box = 0; box < kBoxesB; ++box) {
          if (box < boxes)
            P::B::tma_load(p, stage.after(kBytesA + box * kBoxBytesB), tile.batch,
                           tile.n0 + box * 64, P::k_of_b(p, k));
        }
      };
      const auto load_a = [&](TmaDestination stage, Index k) {
#pragma unroll
        for (int box = 0; box < P::kCluster; ++box) {
          if (!tile.multicasts || box == blockIdx.x % P::kCluster)
            P::A::tma_load(p,
                           {.address = stage.address + box * kBoxM * 128,
                            .mbarrier = stage.mbarrier,
                            .multicast = tile.multicasts},
                           tile.batch, tile.m0 + box * kBoxM, k);
        }
      };
      Index k = range.begin;
      if (must_wait) {
        // With many rows, more steps than two would only delay the first of A.
        const int steps = streams_weights<P>(p) ? P::kStages : minimum(P::kStages, 2);
        const Index end = minimum<Index>(range.end, k + steps * kStepK);
        State ahead;
#pragma unroll 1
        for (Index early = k; early < end; early += kStepK) load_b(acquire(ahead++), early);
        pdl_wait();
#pragma unroll 1
        for (; k < end; k += kStepK)
          load_a(barriers.pipeline.destination(state++, dynamic_shared_memory(), kStageBytes), k);
        must_wait = false;
      }
#pragma unroll 1
      for (; k < range.end; k += kStepK) {
        const TmaDestination stage = acquire(state++);
        load_a(stage, k), load_b(stage, k);
      }
    });
    if constexpr (P::kCluster > 1) barriers.pipeline.producer_tail(state);
  }

  static FLY_INLINE void consumer(const Params& p, Barriers& barriers, int warpgroup) {
    State state;
    // Where its part of a tile starts.
    const int own_m = kBoxesB == 1 ? warpgroup * kConsumerM : 0,
              own_box = kBoxesB == 1 ? 0 : warpgroup;
    // With one consumer ahead, each has the tensor cores to itself while the other stores its C.
    bool is_taking_lead = P::kLeadSteps > 0 && warpgroup == 0;
    if (P::kLeadSteps > 0 && warpgroup == 1) named_barrier_sync(kLeadTaken, kConsumerThreads);
    ConsumerAcc acc;  // Unless it is promoted into, a tile's first `wgmma` overwrites it.
    for_each_tile(p, [&](const Tile& tile, u32 c_phase) {
      if constexpr (P::kPromotes) clear(acc);
      Choose<P::kHasAScales, BlockScales<P>, NoBlockScales> scales(p, tile.batch, tile.m0, tile.n0);
      u32 previous_stage = 0;
      const auto release_previous = [&] {
        barriers.pipeline.template consumer_release<P::kCluster>(previous_stage);
      };
      const KRange range = P::k_range(p, tile.batch, tile.m0);
      Index k = range.begin;
#pragma unroll 1
      do {
        barriers.pipeline.consumer_wait(state);
        const char* stage = dynamic_shared_memory() + state.stage * kStageBytes;
        const char *a = stage + own_m * 128, *b = stage + kBytesA + own_box * kBoxBytesB;
        const auto previous_done = [&] {
          if (k > range.begin) release_previous();
        };
        if constexpr (P::kHasAScales) {
          multiply_scaled(acc, stage + warpgroup * 64 * 128, stage + kBytesA, scales, k / kStepK,
                          previous_done);
        } else if constexpr (P::kSplits) {
          previous_done();
          multiply_split(acc, a, low_parts(state) + own_m * 128, b, barriers, state);
        } else {
          multiply(acc, a, b, k > range.begin, previous_done);
        }
        previous_stage = (state++).stage;
        if (is_taking_lead && (state.stage == P::kLeadSteps || k + kStepK >= range.end)) {
          named_barrier_arrive(kLeadTaken, kConsumerThreads);
          is_taking_lead = false;
        }
      } while ((k += kStepK) < range.end);

      const int line = threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
      int columns[2];
      f32 biases[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        columns[i] = own_box * 64 + P::B::column_of(p, tile.n0 + own_box * 64, line + i * 8);
        biases[i] = P::bias(p, tile.batch, minimum<Index>(tile.n0 + columns[i], P::n(p) - 1));
      }
      wgmma_wait<0>();
      fence_registers(acc);
      release_previous();
      if constexpr (!P::kPersistent) named_barrier_sync(kMainLoopDone, kConsumerThreads);
      barriers.c_empty.wait(c_phase ^ 1);
      if constexpr (P::kHasAScales) {
        store_rows_of_c(p, tile, acc);
      } else {
        store_c(acc, own_m, own_box * 64 + line, columns, biases);
      }
      __syncwarp();
      barriers.c_full.arrive_as_warp();
      // With nothing left to multiply, the consumers take their share of the last epilogue.
      if (tile.is_last || P::kSharesEpilogue) {
        apply_epilogue<kConsumerThreads, kConsumerPrefetch>(p, barriers, tile, c_phase,
                                                            kFirstConsumerRow, kTileM);
        // To ptxas that first `wgmma` reads them, and it would keep them through the epilogue.
        if constexpr (!P::kPromotes) clear(acc);
      }
      if constexpr (P::kSharesEpilogue) {
        __syncwarp();
        barriers.c_empty.arrive_as_warp();
      }
    });
  }

  static FLY_INLINE void clear(ConsumerAcc& acc) {
#pragma unroll
    for (int i = 0; i < kConsumerM / 2; ++i) acc[i / 4][i % 4] = 0;
    fence_registers(acc);
  }

  /// One step. Calls `previous_done` as soon as the `wgmma`s of the step before have completed.
  template <class PreviousDone>
  static FLY_INLINE void multiply(ConsumerAcc& acc, const char* tile_a, const char* tile_b,
                                  bool accumulates, PreviousDone previous_done) {
    const SmemDescriptor<128> a{shared_address(tile_a)};
    if constexpr (P::kConvertsB) {
      // In two halves, so that one is converted while the other's `wgmma`s run.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 b[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) b[i / 4][i % 4] = convert_b(tile_b, half * 2 + i / 4, i % 4);
        fence_registers(b);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 2; ++k)
          P::wgmma(acc, b[k], a.at((half * 2 + k) * 32), accumulates || half + k > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (half == 0) previous_done();
      }
    } else if constexpr (P::kPromotes) {
      ConsumerAcc partial;
      issue_wgmmas(partial, a, tile_b, false);
      previous_done();
      wgmma_wait<0>();
      fence_registers(partial);
#pragma unroll
      for (int i = 0; i < kConsumerM / 2; ++i) acc[i / 4][i % 4] += partial[i / 4][i % 4];
    } else {
      issue_wgmmas(acc, a, tile_b, accumulates);
      wgmma_wait<1>();
      previous_done();
    }
  }

  /// One step of C = A B^T, for the consumer's 64 rows of A.
  template <class PreviousDone>
  static FLY_INLINE void multiply_scaled(ConsumerAcc& acc, const char* rows_of_a,
                                         const char* tile_b, BlockScales<P>& scales, Index step,
                                         PreviousDone previous_done) {
    ConsumerAcc partial;
    issue_wgmmas(partial, {shared_address(tile_b)}, rows_of_a, false);
    previous_done();
    const auto products = scales.of_step(step);
    wgmma_wait<0>();
    fence_registers(partial);
#pragma unroll
    for (int n = 0; n < kConsumerM / 2; ++n) {
      f32& total = acc[n / 4][n % 4];
      total = multiply_add(partial[n / 4][n % 4], products.at(n / 4, n % 4), total);
    }
  }

  static FLY_INLINE char* low_parts(State state) {
    return dynamic_shared_memory() + kOffsetLow + state.stage * kBytesA;
  }

  /// Leaves the high parts of each stage's A in its place.
  static FLY_INLINE void splitter_warps(const Params& p, Barriers& barriers) {
    const int first = (threadIdx.x - kConsumerThreads - kEpilogueThreads) * 16;
    State state;
    for_each_tile(p, [&](const Tile& tile, u32) {
      const KRange range = P::k_range(p, tile.batch, tile.m0);
#pragma unroll 1
      for (Index k = range.begin; k < range.end; k += kStepK, state++) {
        char* a = dynamic_shared_memory() + state.stage * kStageBytes + first;
        barriers.pipeline.consumer_wait(state);
        constexpr int kStride = kSplitterThreads * 16, kChunks = kBytesA / kStride;
        Pack<f32, 4> high[kChunks], low;
#pragma unroll
        for (int i = 0; i < kChunks; ++i)
          high[i] = load<4>(reinterpret_cast<const f32*>(a + i * kStride));
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          split_tf32(high[i].words, low.words);
          store(a + i * kStride, high[i]);
          store(low_parts(state) + first + i * kStride, low);
        }
        fence_proxy_async();
        __syncwarp();
        barriers.is_split[state.stage].arrive_as_warp();
      }
    });
  }

  /// One step of 3xTF32. Tensor cores truncate their sums, so the small products come first, and
  /// only one step is summed there.
  static FLY_INLINE void multiply_split(ConsumerAcc& acc, const char* tile_a, const char* tile_low,
                                        const char* tile_b, Barriers& barriers, State state) {
    const u32 lane = threadIdx.x % 32, line = threadIdx.x % kWarpgroupThreads / 32 * 16 + lane % 16;
    u32 b_high[4][4], b_low[4][4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ldmatrix<false>(b_high[k], tile_b + line * 128 + ((k * 2 + lane / 16) ^ lane % 8) * 16);
      split_tf32(b_high[k], b_low[k]);
    }
    fence_registers(b_high);
    fence_registers(b_low);
    const SmemDescriptor<128> a_high{shared_address(tile_a)}, a_low{shared_address(tile_low)};
    barriers.is_split[state.stage].wait(state.phase);
    ConsumerAcc partial;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      P::wgmma(partial, b_low[k], a_high.at(k * 32), k > 0);
      P::wgmma(partial, b_high[k], a_low.at(k * 32), true);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) P::wgmma(partial, b_high[k], a_high.at(k * 32), true);
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(partial);
#pragma unroll
    for (int i = 0; i < kConsumerM / 2; ++i) acc[i / 4][i % 4] += partial[i / 4][i % 4];
  }

  /// One step with both operands in shared memory.
  static FLY_INLINE void issue_wgmmas(ConsumerAcc& acc, SmemDescriptor<128> a, const char* tile_b,
                                      bool accumulates) {
    constexpr int kAdvanceB = P::B::kTransposed ? 16 * 128 : 32;  // 16 lines, or 32 bytes of each.
    const SmemDescriptor<128> b{shared_address(tile_b)};
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      P::wgmma(acc, b.at(k * kAdvanceB), a.at(k * 32), accumulates || k > 0);
    wgmma_commit();
  }

  /// Register `i` of this thread's fragment of the `k`-th 16 int8 weights of each column. Their
  /// lines have 64 bytes, and so TMA's 64-byte swizzle.
  ///
  /// These loads need no `fence_proxy_async`. The stage is released only after the `wgmma`s that
  /// take their values have completed, so none of them can still be in flight.
  static FLY_INLINE u32 convert_b(const char* tile_b, int k, int i) {
    const u32 lane = threadIdx.x % 32, line = threadIdx.x % kWarpgroupThreads / 32 * 16 + lane / 4;
    const char* word =
        tile_b + (line + i % 2 * 8) * 64 + (k ^ line / 2 % 4) * 16 + i / 2 * 8 + lane % 4 / 2 * 4;
    return Half2<Element>::from_int8_divided(*reinterpret_cast<const u32*>(word), lane % 2);
  }

  /// The C tile is row-major, and swizzled against bank conflicts down a column.
  static FLY_INLINE char* c_address(u32 m, u32 n) {
    const u32 byte = n * sizeof(ElementC);
    return dynamic_shared_memory() + kOffsetC + m * kTileN * sizeof(ElementC) + (byte ^ m % 8 * 16);
  }

  /// Whether two GEMMs alternate in the columns of this box of the tile.
  static FLY_INLINE bool alternates(const Params& p, const Tile& tile, int box) {
    return P::B::column_of(p, tile.n0 + box * 64, 1) == 2;
  }

  /// Transposes this thread's accumulators, which are of these two columns, into the C tile. In
  /// half precision it keeps the order of B's lines instead, of which `line` is the thread's first.
  static FLY_INLINE void store_c(const ConsumerAcc& acc, int first_row, int line,
                                 const int (&columns)[2], const f32 (&biases)[2]) {
    const u32 lane = threadIdx.x % 32;
    if constexpr (kIsHalf<ElementC>) {
      char* row = c_address(first_row + lane / 16 * 8 + lane % 8, line / 16 * 16 + (lane & 8));
#pragma unroll
      for (int j = 0; j < kConsumerM / 16; ++j) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const f32* two = &acc[2 * j + i / 2][i % 2 * 2];
          pairs[i] = pair_of<ElementC>(multiply_add(two[0], kAccScale, biases[i % 2]),
                                       multiply_add(two[1], kAccScale, biases[i % 2]));
        }
        stmatrix<true>(row + j * 16 * kTileN * sizeof(ElementC), pairs);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Acc* first =
            reinterpret_cast<Acc*>(c_address(first_row + lane % 4 * 2 + i % 2, columns[i / 2]));
#pragma unroll
        for (int j = 0; j < kConsumerM / 8; ++j) first[j * 8 * kTileN] = acc[j][i] * Acc(kAccScale);
      }
    }
  }

  /// After `multiply_scaled`, acc[j][i] is in the thread's row i / 2, and is of the line
  /// j * 8 + lane % 4 * 2 + i % 2 of B.
  static FLY_INLINE void store_rows_of_c(const Params& p, const Tile& tile,
                                         const ConsumerAcc& acc) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int box = n / 2, i = n % 2 * 2, row = BlockScales<P>::own_row(n % 2);
      const auto* own = acc + box * 8;
      const auto at = [&](int column) {
        return reinterpret_cast<f32*>(c_address(row, box * 64 + column));
      };
      if (alternates(p, tile, box)) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const f32 four[] = {own[j][i], own[j + 4][i], own[j][i + 1], own[j + 4][i + 1]};
          store(at(j * 16 + threadIdx.x % 4 * 4), pack<f32>(four));
        }
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const f32 two[] = {own[j][i], own[j][i + 1]};
          store(at(j * 8 + threadIdx.x % 4 * 2), pack<f32>(two));
        }
      }
    }
  }

  static FLY_INLINE void epilogue_warps(const Params& p, Barriers& barriers) {
    for_each_tile(p, [&](const Tile& tile, u32 c_phase) {
      apply_epilogue<kEpilogueThreads, P::kEpiloguePrefetch>(
          p, barriers, tile, c_phase, 0,
          tile.is_last || P::kSharesEpilogue ? kFirstConsumerRow : kTileM);
      __syncwarp();
      barriers.c_empty.arrive_as_warp();
    });
  }

  /// To the rows from `begin` to `end` of the C tile, once that is full.
  template <int Threads, int Prefetch>
  static FLY_INLINE void apply_epilogue(const Params& p, Barriers& barriers, const Tile& tile,
                                        u32 c_phase, int begin, int end) {
    // Each run that is loaded ahead is one more copy of the epilogue to compile.
    constexpr bool kLoadsForEachRun =
        !__is_empty(typename P::ElementInputs) || Threads % (kTileN / P::kEpilogueWidth) != 0;
    TileEpilogue<P, kTileM, kTileN, Threads, kLoadsForEachRun ? Prefetch : 1> epilogue(
        p, threadIdx.x % kConsumerThreads, tile.batch, tile.m0 + begin, tile.n0,
        minimum<Index>(tile.m0 + end, P::m(p)), P::n(p));
    epilogue.prefetch();
    barriers.c_full.wait(c_phase);
    epilogue.apply([&](int m, int n) {
      constexpr int kWidth = P::kEpilogueWidth;
      // The swizzle keeps only 16 bytes together.
      constexpr int kPerLoad = kWidth * sizeof(ElementC) <= 16 ? kWidth : 16 / sizeof(ElementC);
      AccRun<Acc, kWidth> acc;
      if constexpr (kIsHalf<ElementC> && kWidth > 1) {
        if (alternates(p, tile, n / 64)) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            const char* from = c_address(begin + m, n / 64 * 64 + i % 2 * 32 + n % 64 / 2);
            acc.values[i] = load<kWidth / 2>(reinterpret_cast<const ElementC*>(from))[i / 2];
          }
          return acc;
        }
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const char* from = c_address(begin + m, n + i / kPerLoad * kPerLoad);
        acc.values[i] = load<kPerLoad>(reinterpret_cast<const ElementC*>(from))[i % kPerLoad];
      }
      return acc;
    });
  }
};

}  // namespace fly
