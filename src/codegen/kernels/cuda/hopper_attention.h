// Attention for sm_90: persistent blocks, in which one thread has the copy engine fetch queries,
// keys and values, and each group of four warps owns 64 queries.
//
// The softmax takes about as long as the products, so the groups take turns at the tensor cores.
// With three slots, a group also weighs its next keys while it mixes the values of the last.
// Widths are padded only to 16 for the scores, and to 8 for the values. The two blocks of a cluster
// have queries of one head, and share the fetch of its keys. If the ring holds all keys of a head,
// they stay there for the block's next tile.
#pragma once

#include "cuda/hopper.h"
#include "cuda/softmax.h"

namespace fly {

template <class P>
class HopperAttention {
  using Params = typename P::Params;
  using Element = typename P::Element;

  static constexpr int kKeys = P::kTileKeys, kGroups = P::kTileRows / 64;
  /// A tile lies in shared memory as chunks of its width, one after another.
  static constexpr int kLineBytes = P::kChunk * 2;
  static constexpr int kDepthChunks = ceil_div(P::kDepth, P::kChunk),
                       kValueChunks = ceil_div(P::kColumns, P::kChunk);
  static constexpr int kQueryBytes = kDepthChunks * P::kTileRows * kLineBytes,
                       kKeyBytes = kDepthChunks * kKeys * kLineBytes,
                       kValueBytes = kValueChunks * kKeys * kLineBytes;
  static constexpr int kResultPitch = ceil_div(P::kColumns, 16) * 32 + 16;
  using Scores = f32[kKeys / 8][4];
  using Weights = u32[kKeys / 16][4];
  using Results = f32[P::kColumns / 8][4];
  /// If registers hold the queries, the next tile's can come meanwhile.
  using HeldQueries = u32[ceil_div(P::kDepth, 16)][4];

  struct Barriers {
    Pipeline<1> queries;
    Pipeline<P::kSlots> keys, values;
    Index end_key;  ///< It comes with the queries.
  };

  struct Tile {
    Index batch, row;
  };

  static FLY_INLINE char* queries() { return dynamic_shared_memory(); }
  static FLY_INLINE char* keys() { return queries() + kQueryBytes; }
  static FLY_INLINE char* values() { return keys() + P::kSlots * kKeyBytes; }
  static FLY_INLINE char* staged() { return values() + P::kSlots * kValueBytes; }
  /// A bias that all queries share comes with the keys, and masks those past the end.
  static FLY_INLINE f32* biases(u32 slot) {
    return reinterpret_cast<f32*>(staged() + P::kTileRows * kResultPitch) + slot * kKeys;
  }

 public:
  static FLY_INLINE void run(const Params& p) {
    let_next_start();
    __shared__ Barriers barriers;
    if (threadIdx.x == 0) {
      barriers.queries.start(4 * kGroups);
      barriers.keys.start(4 * kGroups * P::kCluster);
      barriers.values.start(4 * kGroups * P::kCluster);
    }
    publish_barriers<P::kCluster>(p);
    wait_for_previous();
    if (const int group = warp_group(); group < kGroups) {
      if constexpr (kGroups > 1) take_registers<kGroups == 2 ? 232 : 160>();
      attend(p, barriers, group);
    } else {
      if constexpr (kGroups > 1) give_up_registers<kGroups == 2 ? 40 : 32>();
      if (threadIdx.x % kGroupThreads < 32) fetch(p, barriers);
    }
  }

 private:
  /// Under a causal mask later queries see more keys, so they go first, a few heads at a time.
  template <class Visit>
  static FLY_INLINE void for_own_tiles(const Params& p, Visit visit) {
    const Index down = ceil_div<Index>(P::rows(p), P::kTileRows * P::kCluster);
    const Index count = P::batches(p) * down, clusters = gridDim.x / P::kCluster,
                own = blockIdx.x / P::kCluster;
    const auto share = [&](Index i) { return count / clusters * i + minimum(i, count % clusters); };
    const Index end = P::kKeepsKeys ? share(own + 1) : count;
#pragma unroll 1
    for (Index i = P::kKeepsKeys ? share(own) : own; i < end; i += P::kKeepsKeys ? 1 : clusters) {
      const Place at = P::kCausal ? place_in_bands(i, P::batches(p), down)
                                  : Place{quotient(i, down), rest(i, down)};
      visit(Tile{at.row, ((down - 1 - at.column) * P::kCluster + Index(blockIdx.x % P::kCluster)) *
                             P::kTileRows});
    }
  }

  /// Of a box that `Blocks` share, each fetches its part for all.
  template <class Operand, int Chunks, int Lines, int Blocks, int Slots>
  static FLY_INLINE void fetch_lines(const Params& p, Pipeline<Slots>& ring, Turn<Slots> turn,
                                     const char* memory, Index batch, Index first,
                                     bool are_there = false) {
    if (threadIdx.x % 32 == 0) {
      Transfer slot = ring.claim(turn, memory, are_there ? 0 : Chunks * Lines * kLineBytes);
      slot.to_both = Blocks > 1;
      const int own = blockIdx.x % Blocks * (Lines / Blocks);
#pragma unroll
      for (int chunk = 0; !are_there && chunk < Chunks; ++chunk)
        Operand::copy(p, slot.after((chunk * Lines + own) * kLineBytes), batch, first + own,
                      chunk * P::kChunk);
    }
    __syncwarp();
  }

  static FLY_INLINE void fetch_biases(const Params& p, Barriers& barriers, Turn<P::kSlots> turn,
                                      Index batch, Index first) {
    f32 own[ceil_div(kKeys, 32)];
#pragma unroll
    for (int i = 0; i < ceil_div(kKeys, 32); ++i)
      own[i] =
          P::bias(p, batch, 0, minimum<Index>(first + i * 32 + threadIdx.x % 32, P::keys(p) - 1));
    barriers.keys.wait_until_empty(turn);
#pragma unroll
    for (int i = 0; i < ceil_div(kKeys, 32); ++i) {
      const int key = i * 32 + threadIdx.x % 32;
      if (key < kKeys) biases(turn.slot)[key] = first + key < P::keys(p) ? own[i] : -infinity();
    }
    __syncwarp();
  }

  static FLY_INLINE void fetch(const Params& p, Barriers& barriers) {
    Turn<1> query_turn;
    Turn<P::kSlots> turn;
    Index last_batch = -1;
    for_own_tiles(p, [&](const Tile& tile) {
      const Index end_key =
          P::kKeepsKeys ? P::keys(p) : keys_seen<P, 32>(p, tile.batch, tile.row, [] {});
      const bool are_there = P::kKeepsKeys && tile.batch == last_batch;
      last_batch = tile.batch;
      Index key = 0;
#pragma unroll 1
      do {
        if (P::kBiasIsPerKey && !are_there) fetch_biases(p, barriers, turn, tile.batch, key);
        fetch_lines<typename P::Keys, kDepthChunks, kKeys, P::kCluster>(
            p, barriers.keys, turn, keys(), tile.batch, key, are_there);
        if (key == 0) {
          barriers.queries.wait_until_empty(query_turn);
          if (threadIdx.x % 32 == 0) barriers.end_key = end_key;
          fetch_lines<typename P::Queries, kDepthChunks, P::kTileRows, 1>(
              p, barriers.queries, query_turn.take(), queries(), tile.batch, tile.row);
        }
        fetch_lines<typename P::Values, kValueChunks, kKeys, P::kCluster>(
            p, barriers.values, turn.take(), values(), tile.batch, key, are_there);
      } while ((key += kKeys) < end_key);
    });
    if constexpr (P::kCluster > 1) {
      barriers.keys.outlive_arrivals(turn);
      barriers.values.outlive_arrivals(turn);
    }
  }

  static FLY_INLINE void attend(const Params& p, Barriers& barriers, int group) {
    Turn<1> query_turn;
    Turn<P::kSlots> turn;
    if (kGroups > 1 && group == kGroups - 1) arrive_at(1, 2 * kGroupThreads);
    for_own_tiles(p, [&](const Tile& tile) {
      const Index row = tile.row + threadIdx.x / 32 * 16;
      barriers.queries.wait_until_full(query_turn.take());
      const Index end_key =
          P::kBiasIsPerKey ? exchange(barriers.end_key, 0) : keys_in_reach<P>(p, tile.row);
      HeldQueries held;
      if constexpr (P::kHoldsQueries) {
        take_queries(held);
        barriers.queries.empty[0].arrive_as_warp();
      }
      Scores scores;
      Weights weights;
      Results results = {};
      OnlineSoftmax softmax;
      const auto free_keys = [&](Index key) {
        __syncwarp();
        if (!P::kHoldsQueries && key + kKeys >= end_key) barriers.queries.empty[0].arrive_as_warp();
        barriers.keys.empty[turn.slot].template arrive_as_warp<P::kCluster>();
      };
      const auto adjust = [&](Index key) {
        hold(scores);
        if constexpr (P::kBiasIsPerKey) {
          scale_scores<P>(scores, [&](int, int own) {
            return load<2>(biases(turn.slot) + threadIdx.x % 4 * 2 + own / 8 * 8)[own % 2];
          });
          hold(scores);
        } else {
          scale_scores<P>(p, scores, tile.batch, row, key);
        }
        if constexpr (P::kCausal || !P::kBiasIsPerKey) mask_scores<P>(scores, row, key, end_key);
      };
      const auto round_weights = [&] {
#pragma unroll
        for (int k = 0; k < kKeys / 16; ++k) to_operand<Element>(weights[k], scores, k);
      };
      const auto weigh_anew = [&] {
        f32 shrink[2];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          shrink[half] = softmax.template update<kScalesFirst<P>>(scores, half, kSoftmaxRate<P>);
        round_weights();
        rescale(results, shrink);
      };
      const auto end_mixing = [&](Turn<P::kSlots> mixed) {
        wait_for_products<0>();
        hold(results);
        barriers.values.empty[mixed.slot].template arrive_as_warp<P::kCluster>();
      };

      const auto score_alone = [&](Index key) {
        score(scores, held, group, turn.slot);
        wait_for_products<0>();
        adjust(key);
        free_keys(key);
        weigh_anew();
      };

      barriers.keys.wait_until_full(turn);
      score_alone(0);
#pragma unroll 1
      for (Index key = kKeys; key < end_key; key += kKeys) {
        const Turn<P::kSlots> before = turn.take();
        barriers.keys.wait_until_full(turn);
        barriers.values.wait_until_full(before);
        if constexpr (kGroups > 1) meet_at(1 + group, 2 * kGroupThreads);
        if constexpr (!P::kOverlaps) mix(results, weights, before.slot);
        score(scores, held, group, turn.slot);
        if constexpr (P::kOverlaps) mix(results, weights, before.slot);
        if constexpr (kGroups > 1) arrive_at(1 + (group + 1) % kGroups, 2 * kGroupThreads);
        if constexpr (P::kOverlaps) {
          wait_for_products<1>();
          adjust(key);
          // The weights take the scores' place, so the rare step that fails must score again.
          const auto added = softmax.weigh(scores, kSoftmaxRate<P>, [&](int n, f32 a, f32 b) {
            scores[n / 2][n % 2 * 2] = a, scores[n / 2][n % 2 * 2 + 1] = b;
          });
          const bool fits = all_in_group(kGroups + 1 + group, added.fits);
          end_mixing(before);
          if (fits) {
            free_keys(key);
            softmax.accept(added);
            round_weights();
          } else {
            score_alone(key);
          }
        } else {
          end_mixing(before);
          adjust(key);
          free_keys(key);
          const auto added = softmax.weigh(scores, kSoftmaxRate<P>, [&](int n, f32 a, f32 b) {
            weights[n / 4][n % 4] = pair_of<Element>(a, b);
          });
          __all_sync(kWholeWarp, added.fits) ? softmax.accept(added) : weigh_anew();
        }
      }
      barriers.values.wait_until_full(turn);
      mix(results, weights, turn.slot);
      TileEpilogue<P, 16, P::kColumns, 32> epilogue(p, threadIdx.x % 32, tile.batch, row, 0,
                                                    P::rows(p), P::kColumns);
      epilogue.load_first_batch();
      const f32 shares[2] = {share_of(softmax.row_total(0)), share_of(softmax.row_total(1))};
      end_mixing(turn.take());
      rescale(results, shares);
      finish(epilogue, results);
    });
  }

  static FLY_INLINE void take_queries(HeldQueries& held) {
    const u32 line = threadIdx.x / 32 * 16 + threadIdx.x % 16,
              swizzle = line * kLineBytes / 128 % (kLineBytes / 16) * 16;
#pragma unroll
    for (int byte = 0; byte < P::kDepth * 2; byte += 32) {
      load_matrices<false>(held[byte / 32],
                           queries() + (byte / kLineBytes * P::kTileRows + line) * kLineBytes +
                               ((byte % kLineBytes + (threadIdx.x & 16)) ^ swizzle));
    }
    hold(held);
    __syncwarp();
  }

  static FLY_INLINE void score(Scores& scores, const HeldQueries& held, int group, u32 slot) {
    const Matrix<kLineBytes> left{shared_address(queries()) + group * 64 * kLineBytes},
        right{shared_address(keys()) + slot * kKeyBytes};
    begin_products();
#pragma unroll
    for (int byte = 0; byte < P::kDepth * 2; byte += 32) {
      const int chunk = byte / kLineBytes * kLineBytes, inside = byte % kLineBytes;
      const u64 own_keys = right.at(chunk * kKeys + inside);
      if constexpr (P::kHoldsQueries) {
        P::score(scores, held[byte / 32], own_keys, byte > 0);
      } else {
        P::score(scores, left.at(chunk * P::kTileRows + inside), own_keys, byte > 0);
      }
    }
    end_products();
  }

  static FLY_INLINE void rescale(Results& results, const f32 (&factors)[2]) {
#pragma unroll
    for (int n = 0; n < P::kColumns / 2; ++n) results[n / 4][n % 4] *= factors[n % 4 / 2];
  }

  static FLY_INLINE void mix(Results& results, Weights& weights, u32 slot) {
    const Matrix<kLineBytes, kKeys * kLineBytes> right{shared_address(values()) +
                                                       slot * kValueBytes};
    hold(results);
    hold(weights);
    begin_products();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k)
      P::mix(results, weights[k], right.at(k * 16 * kLineBytes), true);
    end_products();
  }

  /// Each warp turns its results into whole runs, through shared memory of its own.
  template <class Epilogue>
  static FLY_INLINE void finish(Epilogue& epilogue, const Results& results) {
    char* own = staged() + threadIdx.x / 32 * 16 * kResultPitch;
    __syncwarp();
#pragma unroll
    for (int block = 0; block < ceil_div(P::kColumns, 16); ++block) {
      u32 pairs[4];
      to_operand<Element>(pairs, results, block);
      store_matrices<false>(
          own + threadIdx.x % 16 * kResultPitch + block * 32 + threadIdx.x % 32 / 16 * 16, pairs);
    }
    __syncwarp();
    epilogue.finish([&](int r, int c) {
      const auto run =
          load<P::kWidth>(reinterpret_cast<const Element*>(own + r * kResultPitch) + c);
      Sums<f32, P::kWidth> sums;
#pragma unroll
      for (int i = 0; i < P::kWidth; ++i) sums.values[i] = run[i];
      return sums;
    });
  }
};

}  // namespace fly
