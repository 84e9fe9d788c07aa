// Hopper attention: persistent, warp-specialised blocks, with TMA and `wgmma`. One producer warp
// loads Q, K and V, and each of up to three consumer warpgroups owns 64 queries.
//
// The softmax takes about as long as the two GEMMs, so the consumers take turns at the tensor cores
// (ping-pong). With `kOverlapsSoftmax`, each also runs one step's softmax during the previous
// step's PV. Head dimensions are padded only to 16 in QK, and to 8 in PV. The blocks of a cluster
// of 2 have queries of one head, and each multicasts half of K and V. A dense bias or
// mask comes by TMA too, with K.
#pragma once

#include "cuda/hopper.h"
#include "cuda/softmax.h"

namespace fly {

template <class P>
concept HopperAttentionProblem =
    AttentionShape<P> && TmaLoaded<typename P::Q, typename P::Params> &&  // Boxes of kTileM lines.
    TmaLoaded<typename P::K, typename P::Params> &&  // Boxes of kTileN / kCluster lines.
    TmaLoaded<typename P::V, typename P::Params> &&  // Likewise.
    requires(f32 (&s)[P::kTileN / 8][4], f32 (&o)[P::kHeadDimV / 8][4], u32 (&probabilities)[4],
             Choose<P::kQInRegisters, u32[4], u64>& q, u64 k, u64 v, bool accumulates) {
      P::kCluster;          // 1 or 2 blocks.
      P::kBoxWidth;         // The elements in a line of a TMA box: 64 or 32.
      P::kOverlapsSoftmax;  // See above.
      P::kSpeculates;       // Else an overlapped softmax always finds the new row max.
      P::kIsPersistent;     // Else a block has one tile, and O takes the place of Q and K.
      P::kHeadsTogether;    // Tiles with key ranges are sorted by length among this many heads.
      P::kHasScoreInput;    // Then `ScoreInputTile` is `TmaLoaded`, in kTileM lines of 128 bytes.
      P::kScoreInputIsOptional;  // Only an optional bias reads it.
      P::kHoldsScoreInput;       // It is the same in each step, and `held_input` loads it once.
      P::kQInRegisters;          // Then the next tile's Q can be loaded meanwhile.
      P::kKvIsResident;  // The stages hold all of a head's keys, and keep them for its next tile.
      P::wgmma_qk(s, q, k, accumulates);              // Over 16 of the head dimension.
      P::wgmma_pv(o, probabilities, v, accumulates);  // Over 16 keys.
    };

template <HopperAttentionProblem P>
class HopperAttention {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using State = PipelineState<P::kStages>;

  static constexpr int kTileN = P::kTileN, kHeadDimV = P::kHeadDimV, kConsumers = P::kTileM / 64;
  /// The 512 registers that a thread of each warpgroup has in all, shared out in multiples of 8.
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160,
                       kProducerRegisters = kConsumers == 2 ? 40 : 32;
  /// Named barriers, to which a consumer adds its index: for its turn, and for its votes. At the
  /// last, all consumers have finished with the stages.
  static constexpr int kTurnBarrier = 1, kVoteBarrier = kTurnBarrier + kConsumers,
                       kEndBarrier = kVoteBarrier + kConsumers;

  using Scores = f32[kTileN / 8][4];
  using FragmentsP = u32[kTileN / 16][4];
  using FragmentsQ = u32[ceil_div(P::kHeadDim, 16)][4];
  using Output = f32[kHeadDimV / 8][4];

  /// A tile of Q, K or V is a sequence of TMA boxes along the head dimension.
  static constexpr int kLineBytes = P::kBoxWidth * 2;
  static constexpr int kBoxesQK = ceil_div(P::kHeadDim, P::kBoxWidth),
                       kBoxesV = ceil_div(kHeadDimV, P::kBoxWidth);
  static constexpr int kBytesQ = kBoxesQK * P::kTileM * kLineBytes,
                       kBytesK = kBoxesQK * kTileN * kLineBytes,
                       kBytesV = kBoxesV * kTileN * kLineBytes;
  static constexpr int kPitchO = ceil_div(kHeadDimV, 16) * 32 + 16;  ///< Against bank conflicts.
  using ScoreInput = typename P::ScoreInput;
  static constexpr int kInputsPerLine = 128 / sizeof(ScoreInput),
                       kBoxesInput = P::kHasScoreInput ? ceil_div(kTileN, kInputsPerLine) : 0,
                       kBytesInput = kBoxesInput * P::kTileM * 128;
  static constexpr int kOffsetK = kBytesQ, kOffsetV = kOffsetK + P::kStages * kBytesK,
                       kOffsetInput = kOffsetV + P::kStages * kBytesV,
                       kStagesEnd = kOffsetInput + P::kStages * kBytesInput,
                       kOffsetO = P::kIsPersistent ? kStagesEnd : 0,
                       kOffsetBiases = larger(kStagesEnd, kOffsetO + P::kTileM * kPitchO);

  static FLY_INLINE char* tile_q() { return dynamic_shared_memory(); }
  static FLY_INLINE char* stages_k() { return dynamic_shared_memory() + kOffsetK; }
  static FLY_INLINE char* stages_v() { return dynamic_shared_memory() + kOffsetV; }
  static FLY_INLINE char* score_inputs(u32 stage) {
    return dynamic_shared_memory() + kOffsetInput + stage * kBytesInput;
  }
  static FLY_INLINE char* tile_o() { return dynamic_shared_memory() + kOffsetO; }
  /// A per-key bias travels with K's stage, and is -inf past the last key. The producer writes it
  /// with ordinary stores, so it needs no proxy fence.
  static FLY_INLINE f32* biases(u32 stage) {
    return reinterpret_cast<f32*>(dynamic_shared_memory() + kOffsetBiases) + stage * kTileN;
  }

  struct Pipelines {
    Pipeline<1> q;
    Pipeline<P::kStages> k, v;
    KeyRange keys;  ///< They travel with Q.
  };

  struct Tile {
    Index batch, m0;
  };

 public:
  static constexpr int kSharedBytes = kOffsetBiases + P::kStages * kTileN * sizeof(f32);

  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    __shared__ Pipelines pipelines;
    if (threadIdx.x == 0) {
      pipelines.q.init(4 * kConsumers);
      pipelines.k.init(4 * kConsumers * P::kCluster);
      pipelines.v.init(4 * kConsumers * P::kCluster);
    }
    prefetch_tensor_maps(p);
    fence_mbarrier_init();
    cluster_sync<P::kCluster>();
    pdl_wait();
    if (const int warpgroup = warpgroup_index(); warpgroup < kConsumers) {
      if constexpr (kConsumers > 1) setmaxnreg_inc<kConsumerRegisters>();
      consumer(p, pipelines, warpgroup);
    } else {
      if constexpr (kConsumers > 1) setmaxnreg_dec<kProducerRegisters>();
      if (threadIdx.x % kWarpgroupThreads < 32) producer(p, pipelines);
    }
  }

 private:
  /// The tile scheduler. With resident KV a block takes consecutive tiles, which mostly share a
  /// head. Under a causal mask later queries see more keys, so they go first, and the blocks take
  /// them forwards and backwards in turn.
  template <class Visit>
  static FLY_INLINE void for_each_tile(const Params& p, Visit visit) {
    const Index per_head = ceil_div<Index>(P::queries(p), P::kTileM * P::kCluster);
    const Index count = P::batches(p) * per_head, clusters = gridDim.x / P::kCluster,
                own = blockIdx.x / P::kCluster;
    const auto first_of = [&](Index i) {
      return count / clusters * i + minimum(i, count % clusters);
    };
    const auto by_length = [&](Index i) {
      const Index group = quotient(i, P::kHeadsTogether * per_head),
                  first = group * P::kHeadsTogether,
                  heads = minimum<Index>(P::kHeadsTogether, P::batches(p) - first),
                  within = i - first * per_head, place = quotient(within, heads);
      const bool ascends = P::kIsPersistent && group % 2 == 1;  // So that lengths never jump.
      return Coord{first + remainder(within, heads), ascends ? per_head - 1 - place : place};
    };
    const Index end = P::kKvIsResident ? first_of(own + 1) : P::kIsPersistent ? count : own + 1;
    Index stride = P::kKvIsResident ? 1 : kHasKeyRanges<P> ? 2 * own + 1 : clusters;
#pragma unroll 1
    for (Index i = P::kKvIsResident ? first_of(own) : own; i < end; i += stride) {
      if constexpr (kHasKeyRanges<P>) stride = 2 * clusters - stride;
      const auto [batch, from_last] =
          kHasKeyRanges<P> ? by_length(i) : Coord{quotient(i, per_head), remainder(i, per_head)};
      visit(
          Tile{.batch = batch,
               .m0 = ((per_head - 1 - from_last) * P::kCluster + Index(blockIdx.x % P::kCluster)) *
                     P::kTileM});
      if constexpr (!P::kIsPersistent) break;
    }
  }

  /// Fills a stage with `Lines` lines from `first` on. Each of `Blocks` blocks multicasts its share
  /// of them. A stage that `is_resident` is handed to the consumers as it is.
  template <class Operand, int Boxes, int Lines, int Blocks, int Stages>
  static FLY_INLINE void load_tile(const Params& p, Pipeline<Stages>& pipeline,
                                   PipelineState<Stages> state, const char* memory, Index batch,
                                   Index first, bool is_resident = false) {
    if (threadIdx.x % 32 == 0) {
      TmaDestination stage =
          pipeline.producer_acquire(state, memory, is_resident ? 0 : Boxes * Lines * kLineBytes);
      stage.multicast = Blocks > 1;
      const int own = blockIdx.x % Blocks * (Lines / Blocks);
#pragma unroll
      for (int box = 0; !is_resident && box < Boxes; ++box)
        Operand::tma_load(p, stage.after((box * Lines + own) * kLineBytes), batch, first + own,
                          box * P::kBoxWidth);
    }
    __syncwarp();
  }

  static FLY_INLINE void load_biases(const Params& p, Pipelines& pipelines, State state,
                                     Index batch, Index n0) {
    f32 own[ceil_div(kTileN, 32)];
#pragma unroll
    for (int i = 0; i < ceil_div(kTileN, 32); ++i)
      own[i] =
          P::bias(p, batch, 0, minimum<Index>(n0 + i * 32 + threadIdx.x % 32, P::keys(p) - 1), {});
    pipelines.k.producer_wait(state);
#pragma unroll
    for (int i = 0; i < ceil_div(kTileN, 32); ++i) {
      const int n = i * 32 + threadIdx.x % 32;
      if (n < kTileN) biases(state.stage)[n] = n0 + n < P::keys(p) ? own[i] : -infinity();
    }
    __syncwarp();
  }

  /// It must come before K, whose bytes complete the stage.
  static FLY_INLINE void load_score_input(const Params& p, Pipelines& pipelines, State state,
                                          const Tile& tile, Index n0) {
    if (threadIdx.x % 32 == 0) {
      pipelines.k.producer_wait(state);
      Mbarrier& full = pipelines.k.full[state.stage];
      full.expect_tx(kBytesInput);
      const TmaDestination stage{shared_address(score_inputs(state.stage)), full.address()};
#pragma unroll
      for (int box = 0; box < kBoxesInput; ++box)
        P::ScoreInputTile::tma_load(p, stage.after(box * P::kTileM * 128), tile.batch, tile.m0,
                                    n0 + box * kInputsPerLine);
    }
    __syncwarp();
  }

  /// The hooks' input for a row of this thread's, and the `n`-th key from its first.
  static FLY_INLINE Wide<ScoreInput> score_input(u32 stage, int half, int n) {
    if constexpr (!P::kHasScoreInput) return {};
    const u32 line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4,
              own = line * 128 + (threadIdx.x % 4 * 2 * sizeof(ScoreInput) ^ line % 8 * 16),
              byte = n / 8 * 8 % kInputsPerLine * sizeof(ScoreInput);
    const char* box = score_inputs(stage) + (n / kInputsPerLine * P::kTileM + half * 8) * 128;
    return load<2>(reinterpret_cast<const ScoreInput*>(box + (own ^ byte)))[n % 2];
  }

  /// A thread's inputs for any step, as `score_input` numbers them.
  struct HeldInputs {
    Pack<ScoreInput, 2> pairs[kTileN / 8][2];

    FLY_INLINE HeldInputs(const Params& p, Index batch, Index warp_m0) {
      if constexpr (P::kHoldsScoreInput) {
#pragma unroll
        for (int i = 0; i < kTileN / 4; ++i) {
          const Index key = i / 2 * 8 + threadIdx.x % 4 * 2,
                      query = minimum<Index>(warp_m0 + threadIdx.x % 32 / 4 + i % 2 * 8,
                                             P::queries(p) - 1);
          pairs[i / 2][i % 2] = {{pair_of<ScoreInput>(P::held_input(p, batch, query, key),
                                                      P::held_input(p, batch, query, key + 1))}};
        }
      }
    }
  };

  static FLY_INLINE void producer(const Params& p, Pipelines& pipelines) {
    PipelineState<1> q_state;
    State state;
    Index last_batch = -1;
    for_each_tile(p, [&](const Tile& tile) {
      const TileKeys range = TileKeys::of<P, P::kTileM>(p, tile.batch, tile.m0);
      const Index key_end =
          P::kKvIsResident ? range.end : unmasked_key_end<P, 32>(p, tile.batch, range, [] {});
      const bool is_resident = P::kKvIsResident && tile.batch == last_batch;
      last_batch = tile.batch;
      Index n0 = range.begin;
#pragma unroll 1
      do {
        if (P::kBiasIsPerKey && !is_resident) load_biases(p, pipelines, state, tile.batch, n0);
        if constexpr (P::kHasScoreInput) {
          if (!P::kScoreInputIsOptional || range.needs_bias)
            load_score_input(p, pipelines, state, tile, n0);
        }
        load_tile<typename P::K, kBoxesQK, kTileN, P::kCluster>(p, pipelines.k, state, stages_k(),
                                                                tile.batch, n0, is_resident);
        if (n0 == range.begin) {
          pipelines.q.producer_wait(q_state);
          if (threadIdx.x % 32 == 0) pipelines.keys = {range.begin, key_end};
          load_tile<typename P::Q, kBoxesQK, P::kTileM, 1>(p, pipelines.q, q_state++, tile_q(),
                                                           tile.batch, tile.m0);
        }
        load_tile<typename P::V, kBoxesV, kTileN, P::kCluster>(p, pipelines.v, state++, stages_v(),
                                                               tile.batch, n0, is_resident);
      } while ((n0 += kTileN) < key_end);
    });
    if constexpr (P::kCluster > 1) {
      pipelines.k.producer_tail(state);
      pipelines.v.producer_tail(state);
    }
  }

  static FLY_INLINE void consumer(const Params& p, Pipelines& pipelines, int warpgroup) {
    constexpr int kTurnThreads = 2 * kWarpgroupThreads;  // One consumer hands over to the next.
    PipelineState<1> q_state;
    State state;
    if (kConsumers > 1 && warpgroup == kConsumers - 1)
      named_barrier_arrive(kTurnBarrier, kTurnThreads);
    for_each_tile(p, [&](const Tile& tile) {
      const Index warp_m0 = tile.m0 + threadIdx.x / 32 * 16;
      const ScoreRows<P> score_rows(p, tile.batch, warp_m0);
      const HeldInputs held(p, tile.batch, warp_m0);
      pipelines.q.consumer_wait(q_state++);
      const Index key_begin = P::kHasKeyBegin ? shuffle(pipelines.keys.begin, 0) : 0,
                  key_end = kHasKeyRanges<P> || P::kBiasIsPerKey ? shuffle(pipelines.keys.end, 0)
                                                                 : P::keys(p);
      FragmentsQ q;
      if constexpr (P::kQInRegisters) {
        read_q(q);
        pipelines.q.consumer_release(0);
      }
      Scores s;
      FragmentsP probabilities;
      Output o = {};
      OnlineSoftmax softmax;
      const auto release_k = [&](Index n0) {
        if constexpr (P::kHasScoreInput) fence_proxy_async();
        __syncwarp();
        if (!P::kQInRegisters && n0 + kTileN >= key_end) pipelines.q.consumer_release(0);
        pipelines.k.template consumer_release<P::kCluster>(state.stage);
      };
      const auto bias_and_mask = [&](Index n0) {
        fence_registers(s);
        score_rows.modify(
            p, s, n0,
            [&](int half, int n) {
              if constexpr (P::kHoldsScoreInput) return held.pairs[n / 8][half][n % 2];
              return score_input(state.stage, half, n);
            },
            [&](int n) {
              return load<2>(biases(state.stage) + threadIdx.x % 4 * 2 + n / 8 * 8)[n % 2];
            });
        if constexpr (P::kBiasIsPerKey) fence_registers(s);
        if constexpr (kHasKeyRanges<P> || !P::kBiasIsPerKey) score_rows.mask(p, s, n0, key_end);
      };
      const auto round_probabilities = [&] {
#pragma unroll
        for (int k = 0; k < kTileN / 16; ++k) to_fragment<Element>(probabilities[k], s, k);
      };
      const auto softmax_with_new_max = [&](auto before_rescaling) {
        f32 factors[2];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          factors[half] = softmax.template update<kScalesFirst<P>>(s, half, kLog2Scale<P>);
        before_rescaling();
        round_probabilities();
        rescale(o, factors);
      };
      const auto finish_pv = [&](State of_v) {
        wgmma_wait<0>();
        fence_registers(o);
        pipelines.v.template consumer_release<P::kCluster>(of_v.stage);
      };
      // QK and the softmax of one step, overlapped with nothing.
      const auto serial_step = [&](Index n0) {
        issue_qk(s, q, warpgroup, state.stage);
        wgmma_wait<0>();
        bias_and_mask(n0);
        release_k(n0);
        softmax_with_new_max([] {});
      };

      pipelines.k.consumer_wait(state);
      serial_step(key_begin);
      // Each iteration has its own step's QK and softmax, and the previous step's PV.
#pragma unroll 1
      for (Index n0 = key_begin + kTileN; n0 < key_end; n0 += kTileN) {
        const State previous = state++;
        pipelines.k.consumer_wait(state);
        pipelines.v.consumer_wait(previous);
        if constexpr (kConsumers > 1) named_barrier_sync(kTurnBarrier + warpgroup, kTurnThreads);
        if constexpr (!P::kOverlapsSoftmax) issue_pv(o, probabilities, previous.stage);
        issue_qk(s, q, warpgroup, state.stage);
        if constexpr (P::kOverlapsSoftmax) issue_pv(o, probabilities, previous.stage);
        if constexpr (kConsumers > 1)
          named_barrier_arrive(kTurnBarrier + (warpgroup + 1) % kConsumers, kTurnThreads);
        if constexpr (P::kOverlapsSoftmax && !P::kSpeculates) {
          wgmma_wait<1>();
          bias_and_mask(n0);
          release_k(n0);
          softmax_with_new_max([&] { finish_pv(previous); });
        } else if constexpr (P::kOverlapsSoftmax) {
          wgmma_wait<1>();
          bias_and_mask(n0);
          // PV still reads `probabilities`, so P overwrites S. The rare step whose speculation
          // fails must repeat QK, which takes the whole warpgroup.
          const auto speculation = softmax.speculate(s, kLog2Scale<P>, [&](int n, f32 a, f32 b) {
            s[n / 2][n % 2 * 2] = a, s[n / 2][n % 2 * 2 + 1] = b;
          });
          const bool is_safe = warpgroup_all(kVoteBarrier + warpgroup, speculation.is_safe);
          finish_pv(previous);
          if (is_safe) {
            release_k(n0);
            softmax.commit(speculation);
            round_probabilities();
          } else {
            serial_step(n0);
          }
        } else {
          finish_pv(previous);
          bias_and_mask(n0);
          release_k(n0);
          const auto speculation = softmax.speculate(s, kLog2Scale<P>, [&](int n, f32 a, f32 b) {
            probabilities[n / 4][n % 4] = pair_of<Element>(a, b);
          });
          __all_sync(kFullMask, speculation.is_safe) ? softmax.commit(speculation)
                                                     : softmax_with_new_max([] {});
        }
      }
      pipelines.v.consumer_wait(state);
      issue_pv(o, probabilities, state.stage);
      TileEpilogue<P, 16, kHeadDimV, 32> epilogue(p, threadIdx.x % 32, tile.batch, warp_m0, 0,
                                                  P::queries(p), kHeadDimV);
      epilogue.prefetch();
      const f32 inverses[2] = {inverse_row_sum<P>(softmax.full_row_sum(0)),
                               inverse_row_sum<P>(softmax.full_row_sum(1))};
      finish_pv(state++);
      rescale(o, inverses);
      if constexpr (!P::kIsPersistent)
        named_barrier_sync(kEndBarrier, kConsumers * kWarpgroupThreads);
      apply_epilogue(epilogue, o, softmax);
    });
  }

  static FLY_INLINE void read_q(FragmentsQ& q) {
    // TMA's swizzle XORs a chunk's index in its line with the low bits of its address / 128.
    const u32 line = threadIdx.x / 32 * 16 + threadIdx.x % 16,
              swizzle = line * kLineBytes / 128 % (kLineBytes / 16) * 16;
#pragma unroll
    for (int byte = 0; byte < P::kHeadDim * 2; byte += 32) {
      ldmatrix<false>(q[byte / 32], tile_q() + (byte / kLineBytes * P::kTileM + line) * kLineBytes +
                                        ((byte % kLineBytes + (threadIdx.x & 16)) ^ swizzle));
    }
    fence_registers(q);
    fence_proxy_async();  // TMA may now bring the next tile's Q.
    __syncwarp();
  }

  static FLY_INLINE void issue_qk(Scores& s, const FragmentsQ& q, int warpgroup, u32 stage) {
    const SmemDescriptor<kLineBytes> shared_q{shared_address(tile_q()) +
                                              warpgroup * 64 * kLineBytes},
        shared_k{shared_address(stages_k()) + stage * kBytesK};
    wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < P::kHeadDim * 2; byte += 32) {
      const int box = byte / kLineBytes, in_line = byte % kLineBytes;
      const u64 k = shared_k.at(box * kTileN * kLineBytes + in_line);
      if constexpr (P::kQInRegisters) {
        P::wgmma_qk(s, q[byte / 32], k, byte > 0);
      } else {
        P::wgmma_qk(s, shared_q.at(box * P::kTileM * kLineBytes + in_line), k, byte > 0);
      }
    }
    wgmma_commit();
  }

  static FLY_INLINE void issue_pv(Output& o, FragmentsP& probabilities, u32 stage) {
    const SmemDescriptor<kLineBytes, kTileN * kLineBytes> v{shared_address(stages_v()) +
                                                            stage * kBytesV};
    fence_registers(o);
    fence_registers(probabilities);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileN / 16; ++k)
      P::wgmma_pv(o, probabilities[k], v.at(k * 16 * kLineBytes), true);
    wgmma_commit();
  }

  static FLY_INLINE void rescale(Output& o, const f32 (&factors)[2]) {
#pragma unroll
    for (int n = 0; n < kHeadDimV / 2; ++n) o[n / 4][n % 4] *= factors[n % 4 / 2];
  }

  /// Each warp rounds its 16 rows of O into its own part of shared memory, and reads them as runs.
  /// A row's log-sum-exp goes into its padding.
  template <class Epilogue>
  static FLY_INLINE void apply_epilogue(Epilogue& epilogue, const Output& o,
                                        const OnlineSoftmax& softmax) {
    char* own = tile_o() + threadIdx.x / 32 * 16 * kPitchO;
    const auto log_sum_exp_at = [&](int m) -> f32& {
      return *reinterpret_cast<f32*>(own + (m + 1) * kPitchO - 16);
    };
    __syncwarp();
#pragma unroll
    for (int half = 0; !__is_empty(typename P::RowValues) && half < 2; ++half)
      log_sum_exp_at(threadIdx.x % 32 / 4 + half * 8) =
          log_sum_exp<P>(softmax.row_max[half], softmax.full_row_sum(half));
#pragma unroll
    for (int j = 0; j < ceil_div(kHeadDimV, 16); ++j) {
      u32 pairs[4];
      to_fragment<Element>(pairs, o, j);
      stmatrix<false>(own + threadIdx.x % 16 * kPitchO + j * 32 + threadIdx.x % 32 / 16 * 16,
                      pairs);
    }
    __syncwarp();
    const auto output_at = [&](int m, int column) {
      constexpr int kWidth = P::kEpilogueWidth;
      const auto run = load<kWidth>(reinterpret_cast<const Element*>(own + m * kPitchO) + column);
      AccRun<f32, kWidth> acc;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) acc.values[i] = run[i];
      return acc;
    };
    epilogue.apply(output_at, LogSumExps<P, decltype(log_sum_exp_at)>{log_sum_exp_at});
  }
};

}  // namespace fly
