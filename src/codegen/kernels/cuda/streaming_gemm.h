// The streaming GEMM, for quantized weights at any M, for rows in groups with a B each (MoE), and
// for problems with too few tiles to fill the GPU.
//
// It computes C^T = B A^T, so weights are the MMA's register operand, and are decoded on the way. A
// tile has any multiple of 8 rows.
//
//   consumers  Each warpgroup decodes and multiplies 64 of the tile's columns. Then they put C in
//              place of the stages, and apply the epilogue.
//   producers  The last warpgroup. One thread issues the TMA loads, and all of them copy or gather
//              an operand that TMA cannot describe.
//
// A block has one tile. The blocks of a cluster split its K, and each then sums some rows of all
// their partial Cs, in a fixed order, through distributed shared memory.
#pragma once

#include "cuda/streaming_weights.h"

namespace fly {

template <StreamingGemmProblem P>
class StreamingGemm {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Shape = StreamingShape<P>;
  using Tile = StreamingTile<P>;
  using Scales = ScalesOf<P>;
  using Stages = Pipeline<P::kStages>;
  using State = typename Stages::State;
  /// acc[j][i] is in row j * 8 + lane % 4 * 2 + i % 2, and in the thread's column i / 2.
  using ConsumerAcc = f32[P::kTileM / 8][4];

  static constexpr int kTileM = P::kTileM, kTileN = Shape::kTileN,
                       kConsumerThreads = Shape::kConsumerThreads;
  static constexpr bool kThreadsLoad = !P::kTmaLoadsA || !P::kTmaLoadsB || P::kHasAScales;
  /// Whether the weights' addresses and values are known before the PDL wait.
  static constexpr bool kLoadsBEarly = P::B::kConstant && P::kRowGroups == 0;
  static constexpr int kConsumersBarrier = 1, kFirstTurnBarrier = 2;
  static constexpr bool kTakesTurns = kIsFloat8<Element> && P::kWarpgroups > 1 && kTileM >= 64;

  // Shared memory holds the stages, their scales of A, and each warp's scales of B.
  static constexpr int kOffsetAScales = P::kStages * Shape::kStageBytes;
  static constexpr int kOffsetScales =
      kOffsetAScales + (P::kHasAScales ? P::kStages * kTileM * sizeof(f32) : 0);
  static constexpr int kPitchC = kTileN + 4;  ///< Padded against bank conflicts.

 public:
  static constexpr int kSharedBytes = larger(
      kOffsetScales + kConsumerThreads / 32 * Scales::kWarpBytes, kTileM* kPitchC * sizeof(f32));

  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    __shared__ Stages stages;
    if (threadIdx.x == 0)
      stages.init(P::kBlocksN * kConsumerThreads / 32, kThreadsLoad ? kWarpgroupThreads : 1);
    if constexpr (P::kTmaLoadsA || P::kTmaLoadsB) {
      prefetch_tensor_maps(p);
      fence_mbarrier_init();
    }
    __syncthreads();
    if constexpr (P::kBlocksN > 1) cluster_arrive_relaxed(), cluster_wait();
    if constexpr (!kLoadsBEarly) pdl_wait();
    const Tile tile(p);
    if (P::kRowGroups > 0 && tile.is_surplus()) return;
    if (warpgroup_index() < P::kWarpgroups) {
      if constexpr (P::kConsumerRegisters > 0) setmaxnreg_inc<P::kConsumerRegisters>();
      consumer(p, tile, stages);
    } else {
      if constexpr (P::kConsumerRegisters > 0) setmaxnreg_dec<P::kProducerRegisters>();
      if (kThreadsLoad || (warp_index() % 4 == 0 && elect_one())) producer(p, tile, stages);
    }
  }

 private:
  static FLY_INLINE char* memory_of(u32 stage) {
    return dynamic_shared_memory() + stage * Shape::kStageBytes;
  }
  static FLY_INLINE f32* a_scales_of(u32 stage) {
    return reinterpret_cast<f32*>(dynamic_shared_memory() + kOffsetAScales) + stage * kTileM;
  }

  static FLY_INLINE void producer(const Params& p, const Tile& tile, Stages& stages) {
    const int early_steps = kLoadsBEarly ? minimum(tile.steps, P::kStages) : 0;
#pragma unroll 1
    for (int step = 0; step < early_steps; ++step)
      load_b(p, tile, tile.first_step + step, memory_of(step), stages.full[step]);
    pdl_wait();
    State state;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, state++) {
      Mbarrier& full = stages.full[state.stage];
      if (step >= early_steps) {
        stages.producer_wait(state);
        load_b(p, tile, tile.first_step + step, memory_of(state.stage), full);
      }
      load_a(p, tile, tile.first_step + step, state.stage, full);
      if constexpr (kThreadsLoad) full.expect_cp_async();
      full.arrive();
    }
    if constexpr (kThreadsLoad) cp_async_commit(), cp_async_wait<0>();
    if constexpr (P::kBlocksN > 1) stages.producer_tail(state);
  }

  static FLY_INLINE bool issues_tma() { return !kThreadsLoad || threadIdx.x == kConsumerThreads; }

  /// Calls `visit(line, chunk)` for this producer's share of some lines.
  template <int Lines, int LineChunks, class Visit>
  static FLY_INLINE void for_own_chunks(Visit visit) {
    const u32 own = threadIdx.x % kWarpgroupThreads;
#pragma unroll 2
    for (u32 line = own / LineChunks; line < Lines; line += kWarpgroupThreads / LineChunks)
      visit(line, own % LineChunks);
  }

  static FLY_INLINE void load_a(const Params& p, const Tile& tile, int step, u32 stage,
                                Mbarrier& full) {
    const auto row_of = [&](u32 line) { return minimum<Index>(tile.m0 + line, tile.m_end - 1); };
    if constexpr (P::kHasAScales) {
      for_own_chunks<kTileM, 1>([&](u32 line, u32) {
        cp_async_word(a_scales_of(stage) + line,
                      P::a_scale_address(p, tile.batch, row_of(line), step));
      });
    }
    if constexpr (P::kTmaLoadsA) {
      if (!issues_tma()) return;
      full.expect_tx(Shape::kBytesA);
      const u32 first = blockIdx.x % P::kBlocksN * (kTileM / P::kBlocksN);
      const TmaDestination to{.address = shared_address(memory_of(stage)) + first * 128,
                              .mbarrier = full.address(),
                              .multicast = P::kBlocksN > 1};
#pragma unroll
      for (int box = 0; box < Shape::kLineBytesA / 128; ++box)
        P::A::tma_load(p, to.after(box * Shape::kBoxBytesA), tile.batch, tile.m0 + first,
                       step * P::kStepK + box * 128 / sizeof(Element));
    } else {
      constexpr int kChunks = Shape::kLineBytesA / 16;
      for_own_chunks<kTileM, kChunks>([&](u32 line, u32 chunk) {
        const u32 along = step * kChunks + chunk;
        load_chunk<typename P::A>(p, memory_of(stage) + Shape::offset_in_a(line, chunk), tile.batch,
                                  row_of(line), along, along < P::kK * sizeof(Element) / 16);
      });
    }
  }

  static FLY_INLINE void load_b(const Params& p, const Tile& tile, int step, char* stage,
                                Mbarrier& full) {
    if constexpr (P::kTmaLoadsB) {
      if (!issues_tma()) return;
      full.expect_tx(Shape::kBytesB);
      const TmaDestination to{.address = shared_address(stage) + Shape::kBytesA,
                              .mbarrier = full.address(),
                              .evict_first = streams_weights<P>(p)};
      constexpr int kStepElements = P::kStepK / (Shape::kBitsB == 4 ? 8 : 1);
#pragma unroll
      for (int box = 0; box < P::kWarpgroups; ++box)
        P::B::tma_load(p, to.after(box * 64 * Shape::kLineBytesB), tile.b_batch, tile.n0 + box * 64,
                       step * kStepElements);
    } else {
      constexpr int kChunks = Shape::kLineBytesB / 16;
      for_own_chunks<kTileN, kChunks>([&](u32 line, u32 chunk) {
        const u32 along = step * kChunks + chunk;
        load_chunk<typename P::B>(p, stage + Shape::offset_in_b(line, chunk), tile.b_batch,
                                  minimum<Index>(tile.n0 + line, P::n(p) - 1), along,
                                  along < P::kK * Shape::kBitsB / 128);
      });
    }
  }

  /// This thread's first or second column, within the tile.
  static FLY_INLINE int own_column(const Params& p, const Tile& tile, int i) {
    const int line = FragmentLoader<P>::line(i), box = line / 64 * 64;
    if constexpr (P::kTmaLoadsB) return box + P::B::column_of(p, tile.n0 + box, line % 64);
    return line;
  }

  static FLY_INLINE void consumer(const Params& p, const Tile& tile, Stages& stages) {
    const int columns[2] = {own_column(p, tile, 0), own_column(p, tile, 1)};
    Scales scales(p, tile, columns, dynamic_shared_memory() + kOffsetScales);
    const FragmentLoader<P> weights(p);
    ConsumerAcc acc = {};
    fence_registers(acc);
    State state;
    u32 previous_stage = 0;
    if (threadIdx.x / kWarpgroupThreads == P::kWarpgroups - 1) pass_turn();
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      scales.begin_step(step);
      stages.consumer_wait(state);
      if constexpr (P::kUsesWgmma && !P::kTmaLoadsA) fence_proxy_async();
      if constexpr (P::kUsesWgmma && !kIsFloat8<Element>) {
        multiply_by_wgmma(acc, weights, scales, memory_of(state.stage), [&] {
          if (step > 0) stages.template consumer_release<P::kBlocksN>(previous_stage);
        });
      } else {
        if constexpr (P::kUsesWgmma) {
          multiply_and_promote(acc, weights, scales, state.stage);
        } else {
          multiply_by_mma(acc, weights, scales, memory_of(state.stage));
        }
        __syncwarp();
        stages.template consumer_release<P::kBlocksN>(state.stage);
      }
      previous_stage = (state++).stage;
    }
    if (threadIdx.x < kWarpgroupThreads) wait_for_turn();
    if constexpr (P::kUsesWgmma) wgmma_wait<0>();
    if constexpr (P::kBlocksN > 1 && !kIsFloat8<Element>) {
      if (tile.steps > 0) stages.template consumer_release<P::kBlocksN>(previous_stage);
    }
    fence_registers(acc);
    named_barrier_sync(kConsumersBarrier, kConsumerThreads);
    store_c(p, tile, acc);
    pdl_wait();
    apply_epilogue(p, tile);
  }

  static FLY_INLINE u64 slice_of_a(const char* stage, int slice, int row = 0) {
    return SmemDescriptor<128>{shared_address(stage)}.at(slice / 4 * Shape::kBoxBytesA + row * 128 +
                                                         slice % 4 * 32);
  }

  /// One step, in parts, so that one is decoded while the `wgmma`s of the last run. Calls
  /// `previous_done` once those of the step before have completed. All loads from that stage have
  /// then been consumed, so it needs no `fence_proxy_async`.
  template <class PreviousDone>
  static FLY_INLINE void multiply_by_wgmma(ConsumerAcc& acc, const FragmentLoader<P>& weights,
                                           const Scales& scales, const char* stage,
                                           PreviousDone previous_done) {
    constexpr int kPartSlices = kTileM <= 64 && Shape::kSlices >= 8 ? 4 : 2;
#pragma unroll
    for (int first = 0; first < Shape::kSlices; first += kPartSlices) {
      u32 fragments[kPartSlices][4];
      weights.load_slices(fragments, stage, first, scales);
      fence_registers(fragments);
      wgmma_fence();
#pragma unroll
      for (int s = 0; s < kPartSlices; ++s)
        P::wgmma(acc, fragments[s], slice_of_a(stage, first + s), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0) previous_done();
    }
  }

  /// Tensor cores accumulate float8 in reduced precision, so each step starts from zero. Its result
  /// is then scaled, and added in float32. A tall tile does so in two parts, to save registers.
  static FLY_INLINE void multiply_and_promote(ConsumerAcc& acc, const FragmentLoader<P>& weights,
                                              const Scales& scales, u32 stage) {
    u32 fragments[Shape::kSlices][4];
    weights.load_slices(fragments, memory_of(stage), 0, scales);
    fence_registers(fragments);
#pragma unroll
    for (int first = 0; first < kTileM; first += P::kWgmmaRows) {
      f32 partial[P::kWgmmaRows / 8][4];
      wait_for_turn();
      wgmma_fence();
#pragma unroll
      for (int s = 0; s < Shape::kSlices; ++s)
        P::wgmma(partial, fragments[s], slice_of_a(memory_of(stage), s, first), s > 0);
      wgmma_commit();
      pass_turn();
      wgmma_wait<0>();
      fence_registers(partial);
#pragma unroll
      for (int n = 0; n < P::kWgmmaRows / 2; ++n) {
        const int j = n / 4, i = n % 4;
        f32 scale = 1;
        if constexpr (P::kHasAScales)
          scale = scales.of_slice(0).column[P::kColumnsShareScales ? 0 : i / 2] *
                  load<2>(a_scales_of(stage) + first + j * 8 + threadIdx.x % 4 * 2)[i % 2];
        f32& total = acc[first / 8 + j][i];
        total = multiply_add(partial[j][i], scale, total);
      }
      fence_registers(acc);
    }
  }

  // Consumers that promote take turns at the tensor cores, or all would leave them idle together.
  static FLY_INLINE void wait_for_turn() {
    if constexpr (kTakesTurns)
      named_barrier_sync(kFirstTurnBarrier + threadIdx.x / kWarpgroupThreads,
                         2 * kWarpgroupThreads);
  }
  static FLY_INLINE void pass_turn() {
    const int next = (threadIdx.x / kWarpgroupThreads + 1) % P::kWarpgroups;
    if constexpr (kTakesTurns)
      named_barrier_arrive(kFirstTurnBarrier + next, 2 * kWarpgroupThreads);
  }

  static FLY_INLINE void multiply_by_mma(ConsumerAcc& acc, const FragmentLoader<P>& weights,
                                         const Scales& scales, const char* stage) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < Shape::kSlices; first += 2) {
      u32 fragments[2][4];
      weights.load_slices(fragments, stage, first, scales);
#pragma unroll
      for (int j = 0; j < kTileM / 8; ++j) {
        u32 a[4];
        ldmatrix<false>(a,
                        stage + j * 8 * 128 + Shape::offset_in_a(lane % 8, first * 2 + lane / 8));
        mma<Element>(acc[j], fragments[0], a[0], a[1]);
        mma<Element>(acc[j], fragments[1], a[2], a[3]);
      }
    }
  }

  static FLY_INLINE f32* c_tile() { return reinterpret_cast<f32*>(dynamic_shared_memory()); }

  static FLY_INLINE void store_c(const Params& p, const Tile& tile, const ConsumerAcc& acc) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      f32* first = c_tile() + (threadIdx.x % 4 * 2 + i % 2) * kPitchC + own_column(p, tile, i / 2);
#pragma unroll
      for (int j = 0; j < kTileM / 8; ++j) first[j * 8 * kPitchC] = acc[j][i];
    }
  }

  /// A cluster's barrier does not wait for the producers, which have exited.
  static FLY_INLINE void apply_epilogue(const Params& p, const Tile& tile) {
    constexpr int kInputBytes = sizeof(typename P::ElementInputs), kWidth = P::kEpilogueWidth;
    constexpr int kPrefetch = kInputBytes > 32 || P::kSplitK > 1 ? 1 : kInputBytes > 16 ? 2 : 4;
    const int rows = ceil_div<u32>(tile.m_end - tile.m0, P::kSplitK),
              first = blockIdx.x % P::kSplitK * rows;
    TileEpilogue<P, ceil_div(kTileM, P::kSplitK), kTileN, kConsumerThreads, kPrefetch> epilogue(
        p, threadIdx.x, tile.batch, tile.m0 + first, tile.n0,
        minimum<Index>(tile.m0 + first + rows, tile.m_end), P::n(p));
    epilogue.prefetch();
    if constexpr (P::kSplitK > 1) {
      cluster_sync<P::kSplitK>();
    } else {
      named_barrier_sync(kConsumersBarrier, kConsumerThreads);
    }
    epilogue.apply([&](int m, int n) {
      AccRun<f32, kWidth> total;
#pragma unroll
      for (int rank = 0; rank < P::kSplitK; ++rank) {
        const Pack<f32, kWidth> more =
            load<kWidth>(map_shared_rank<P::kSplitK>(c_tile() + (first + m) * kPitchC + n, rank));
#pragma unroll
        for (int i = 0; i < kWidth; ++i) total.values[i] = rank == 0 ? more[i] : total[i] + more[i];
      }
      return total;
    });
    // Keeps this block's C alive while the others read it.
    if constexpr (P::kSplitK > 1) cluster_arrive_relaxed(), cluster_wait();
  }
};

}  // namespace fly
