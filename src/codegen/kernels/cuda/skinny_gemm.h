// The contraction of up to 16 rows, which runs at the speed at which its weights can be read.
//
// Weights are decoded in registers, and enter the tensor cores as the 16-row operand. A block owns
// `kTiles` tiles of 16 columns, and its warps split those and the depth. The order of the depth
// within a step is free, so a thread simply takes whole 16-byte runs. With many rows, the left
// operand is larger than a tile's weights. A warp then works on all its tiles at once, so that it
// reads its part of that operand only once.
//
// Memory should be busy from the start, but the prologue's loads queue behind all that was asked
// for before them. So the rings get one step before the wait, one behind those loads, and the rest
// after the prologue.
#pragma once

#include "cuda/skinny_fixed_point.h"
#include "cuda/skinny_w4a8.h"

namespace fly {

template <class P>
class SkinnyContraction {
  using Params = typename P::Params;
  using Element = typename P::Element;
  using Sum = typename P::Sum;
  using Ring = WeightRing<P>;

  /// How many 16-byte runs of the left operand meet one of the right.
  static constexpr int kGrowth = P::kPacking == Packing::Nibbles ? 2 * sizeof(Element)
                                 : P::kPacking == Packing::Bytes ? 2
                                                                 : 1;
  static constexpr int kLeftRuns = P::kDepth * sizeof(Element) / 16,
                       kRightRuns = kLeftRuns / kGrowth;
  static constexpr int kRuns = 2, kStepRuns = 4 * kRuns;
  static constexpr int kTileWarps = P::kThreads / 32 / P::kDepthWarps;
  static constexpr int kStepsPerTile = ceil_div(kRightRuns, kStepRuns* P::kDepthWarps);
  static constexpr bool kIsRagged = kRightRuns % (kStepRuns * P::kDepthWarps) != 0;
  static constexpr int kRowGroups = ceil_div(P::kMostRows, 8);
  /// Shared memory holds the whole left operand, or for each warp the part that its next step
  /// needs.
  static constexpr int kHeldRuns = P::kLeftIsResident ? kLeftRuns : kStepRuns * kGrowth;
  static constexpr int kLeftPitch = ceil_div(kHeldRuns, 8) * 128 + 32;
  static constexpr int kAtOnce = P::kTakesTilesAtOnce ? P::kTiles / kTileWarps : 1;
  static constexpr int kColumns = P::kTiles * 16, kSumPitch = kColumns + 4;
  static constexpr int kGroupRuns = P::kGroups > 0 ? kRightRuns / P::kGroups : kStepRuns,
                       kGroupPitch = P::kGroups | 1;
  /// Scaling a few sums costs far less than scaling each weight. It needs one scale in all of a
  /// tensor core's depth, which four threads' runs make up.
  static constexpr bool kScalesSums = P::kHasScales && !P::kHasOffsets && kGroupRuns % 4 == 0;
  /// Scaling once a step saves registers, but leaves a warp no products to overlap.
  static constexpr bool kScalesOnce =
      kGroupRuns % kStepRuns == 0 && P::kThreads > 256 && kRowGroups > 1;

  static constexpr bool kLeftIsCodes = P::kPacking == Packing::Nibbles && kSame<Element, i8>;

  using TileSums = Sum[kRowGroups][4];
  using LeftRuns = Pack<u32, 4>[kRuns * kGrowth][kRowGroups];
  using StepCodes = LeftCodes<kRowGroups, kGroupRuns % kStepRuns == 0 ? 1 : 2>;

  /// Of the block's, those that a thread has in one tile.
  struct Columns {
    int own[2];
  };

  /// Where a warp is in its share of the work.
  struct Cursor {
    int tile, depth_warp, step = 0, nth = 0;

    FLY_INLINE void advance() {
      if (++nth < kAtOnce) return;
      nth = 0;
      if (++step == kStepsPerTile) step = 0, tile += kTileWarps * kAtOnce;
    }
    FLY_INLINE u32 first_run() const { return (step * P::kDepthWarps + depth_warp) * kStepRuns; }
    FLY_INLINE u32 run(int i) const { return first_run() + i * 4 + threadIdx.x % 4; }
    FLY_INLINE bool has_run(int i) const { return !kIsRagged || run(i) < kRightRuns; }
  };

 public:
  static FLY_INLINE void run(const Params& p) {
    let_next_start();
    const u32 warp = own_warp();
    const Index column = blockIdx.x * kColumns;
    const int tiles = P::kTakesTilesAtOnce
                          ? P::kTiles
                          : minimum<Index>(ceil_div<Index>(P::columns(p) - column, 16), P::kTiles);
    const auto clamped = [&](int own) { return minimum<Index>(column + own, P::columns(p) - 1); };

    __shared__ typename P::Kept kept[P::kMostRows];
    Sum* partial =
        reinterpret_cast<Sum*>(dynamic_shared_memory() + (P::kTakesTilesAtOnce ? 0 : Ring::kBytes));
    auto* decoders = reinterpret_cast<Decoder<P>*>(
        dynamic_shared_memory() + Ring::kBytes +
        (P::kTakesTilesAtOnce ? 0 : P::kDepthWarps * P::kMostRows * kSumPitch * sizeof(Sum)));
    char* left = reinterpret_cast<char*>(decoders + (P::kGroups > 0 ? kColumns * kGroupPitch : 0)) +
                 (P::kLeftIsResident ? 0 : warp * P::kMostRows * kLeftPitch);

    const Cursor start{int(warp / P::kDepthWarps * kAtOnce), int(warp % P::kDepthWarps)};
    Cursor loading = start;
    Ring ring(warp);
    const auto fill = [&](int first, int end) {
#pragma unroll 1
      for (int slot = first; slot < end; ++slot, loading.advance())
        ring.fill(p, slot, column + (loading.tile + loading.nth) * 16, loading.first_run(),
                  kRightRuns, loading.tile < tiles);
    };
    constexpr int kEarly = P::kEarly, kSoon = 2 * kEarly < P::kAhead ? 2 * kEarly : P::kAhead;
    if constexpr (!P::Right::kConstant) wait_for_previous();
    prepare_decoders(p, decoders, tiles * 16, clamped, [&] {
      fill(0, kEarly);
      bring_left(p, left, start, kept, [&] { fill(kEarly, kSoon); });
      fill(kSoon, P::kAhead);
    });
    TileEpilogue<P, P::kMostRows, kColumns, P::kThreads, 1> epilogue(
        p, threadIdx.x, 0, 0, column, P::rows(p),
        minimum<Index>(column + tiles * 16, P::columns(p)));
    epilogue.load_first_batch();
    __syncthreads();

    P::read_ahead(p, warp);
    Turn<P::kAhead> turn;
    for (Cursor at = start; at.tile < tiles; at.tile += kTileWarps * kAtOnce) {
      const auto columns = [&](int n) {
        const int first = (at.tile + n) * 16;
        return Columns{first + Ring::column(p, column + first, 0),
                       first + Ring::column(p, column + first, 1)};
      };
      TileSums sums[kAtOnce] = {};
      f32 by_digits[2] = {};
#pragma unroll 1
      for (at.step = 0; at.step < kStepsPerTile; ++at.step) {
        LeftRuns runs;
        if constexpr (!P::kUsesDigits) take_left(p, runs, left, at);
        const auto& operand = arranged(runs);
#pragma unroll 1
        for (int n = 0; n < kAtOnce; ++n, turn.take()) {
          TileSums own = {};
          ring.wait(turn);
          if constexpr (!P::kUsesDigits) {
            multiply(kAtOnce > 1 ? own : sums[0], ring, turn.slot, decoders, columns(n), operand,
                     at);
          } else if (at.has_run(0)) {
            Digits<P>(left).multiply(by_digits, ring, turn.slot, at.first_run() / kStepRuns,
                                     {decoders + columns(0).own[0] * kGroupPitch,
                                      decoders + columns(0).own[1] * kGroupPitch});
          }
          fill(turn.slot, turn.slot + 1);
          if constexpr (kAtOnce > 1) add_to<0, kAtOnce>(sums, n, own);
        }
      }
      if constexpr (P::kUsesDigits) Digits<P>::collect(sums[0][0], by_digits);
      if constexpr (P::kTakesTilesAtOnce) __syncthreads();
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) put_aside(sums[n], partial, columns(n));
    }
    __syncthreads();
    epilogue.finish(
        [&](int r, int c) {
          return Sums<Sum, P::kWidth>::template of_parts<P::kDepthWarps>(
              partial + r * kSumPitch + c, P::kMostRows * kSumPitch);
        },
        kept);
  }

 private:
  /// Many loads go out together, so that they share one wait for memory. Loads return in order, so
  /// the first of them go before those that `meanwhile` makes.
  template <class Clamped, class Meanwhile>
  static FLY_INLINE void prepare_decoders(const Params& p, Decoder<P>* decoders, u32 columns,
                                          Clamped clamped, Meanwhile meanwhile) {
    if constexpr (P::kGroups > 0) {
      constexpr int kTurns = ceil_div(kColumns * P::kGroups, P::kThreads),
                    kBatch = kTurns < 10 ? kTurns : 10;
      const auto prepare = [&](u32 first, auto between) {
        typename P::FactorLoads loads[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const u32 entry = first + i * P::kThreads;
          loads[i] = P::load_factors(p, clamped(entry / P::kGroups), entry % P::kGroups);
        }
        between();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const u32 entry = first + i * P::kThreads;
          if (entry < columns * P::kGroups)
            decoders[entry / P::kGroups * kGroupPitch + entry % P::kGroups] =
                Decoder<P>(P::factors(p, loads[i]));
        }
      };
      prepare(threadIdx.x, meanwhile);
#pragma unroll 1
      for (int turn = kBatch; turn < kTurns; turn += kBatch)
        prepare(turn * P::kThreads + threadIdx.x, [] {});
    } else {
      meanwhile();
    }
  }

  /// Swizzled, so that the four threads of a column read from different banks.
  static FLY_INLINE int left_offset(int row, u32 run) {
    return row * kLeftPitch + (run ^ (run / 8 % kGrowth)) * 16;
  }

  /// `meanwhile` runs after the wait, while the first loads are on their way.
  template <class Meanwhile>
  static FLY_INLINE void bring_left(const Params& p, char* left, const Cursor& start,
                                    typename P::Kept* kept, Meanwhile meanwhile) {
    if constexpr (P::kHasPrologue) {
      constexpr int kRowsAtOnce = P::kThreads / P::kRowThreads;
#pragma unroll 1
      for (int first = 0; first < P::kMostRows; first += kRowsAtOnce) {
        const int wanted = first + threadIdx.x / P::kRowThreads,
                  r = minimum<Index>(wanted, P::rows(p) - 1);
        if (first > 0) __syncthreads();
        P::prologue(
            p, r, threadIdx.x % P::kRowThreads, blockIdx.x == 0 && wanted == r, kept[r],
            [&](Index column, const auto& values) {
              const u32 byte = column * sizeof(Element);
              if (wanted != r) return;
              if constexpr (P::kUsesDigits) {
                Digits<P>(left).put(r, column, values);
              } else {
                store(left + left_offset(r, byte / 16) + byte % 16, values);
              }
            },
            [&] {
              if (first == 0) meanwhile();
            });
      }
    } else if constexpr (P::kUsesDigits) {
      wait_for_previous();
      Pack<Element, 8> runs[ceil_div(P::kMostRows * kLeftRuns, P::kThreads)];
      const auto for_own_runs = [&](auto visit) {
#pragma unroll
        for (u32 first = 0; first < P::kMostRows * kLeftRuns; first += P::kThreads) {
          const u32 i = first + threadIdx.x;
          if (i < P::rows(p) * kLeftRuns)
            visit(runs[first / P::kThreads], i / kLeftRuns, i % kLeftRuns);
        }
      };
      for_own_runs([&](auto& own, u32 row, u32 run) { own = P::Left::gather(p, 0, row, run); });
      meanwhile();
      for_own_runs([&](auto& own, u32 row, u32 run) { Digits<P>(left).put(row, run * 8, own); });
    } else {
      wait_for_previous();
      if constexpr (P::kLeftIsResident) {
        for (u32 i = threadIdx.x; i < P::rows(p) * kLeftRuns; i += P::kThreads) {
          fetch_run<typename P::Left>(p, left + left_offset(i / kLeftRuns, i % kLeftRuns), 0,
                                      i / kLeftRuns, i % kLeftRuns, true);
        }
      } else {
        fetch_left(p, left, start);
      }
      commit_copies();
      meanwhile();
      wait_for_copies<0>();
    }
  }

  static FLY_INLINE void fetch_left(const Params& p, char* left, const Cursor& at) {
    const u32 own_row = threadIdx.x % 32 / kHeldRuns, own_run = threadIdx.x % kHeldRuns,
              run = at.first_run() * kGrowth + own_run;
    char* const own = left + left_offset(own_row, own_run);
#pragma unroll 4
    for (int first = 0; first < P::kMostRows; first += 32 / kHeldRuns) {
      if (first + own_row < P::rows(p))
        fetch_run<typename P::Left>(p, own + first * kLeftPitch, 0, first + own_row, run,
                                    !kIsRagged || run < kLeftRuns);
    }
  }

  /// What meets the thread's weights in one step. Rows past the last repeat it, and their sums are
  /// dropped.
  static FLY_INLINE void take_left(const Params& p, LeftRuns& runs, char* left, const Cursor& at) {
    if constexpr (!P::kLeftIsResident) Ring::template wait_for_others<kAtOnce>();
    const char* step = left + (P::kLeftIsResident ? at.first_run() * kGrowth * 16 : 0);
#pragma unroll
    for (int n = 0; n < kRuns * kGrowth * kRowGroups; ++n) {
      const int i = n / kRowGroups / kGrowth, part = n / kRowGroups % kGrowth,
                group = n % kRowGroups;
      // Spelled so that addresses differ by constants, and need few registers.
      const int row = minimum<Index>(threadIdx.x % 32 / 4, P::rows(p) - 1 - group * 8);
      const char* run = step + group * 8 * kLeftPitch + i * kGrowth * 64 +
                        left_offset(row, threadIdx.x % 4 * kGrowth + (part ^ i * (kGrowth / 2)));
      runs[i * kGrowth + part][group] = load<4>(reinterpret_cast<const u32*>(run), at.has_run(i));
    }
    if constexpr (!P::kLeftIsResident) {
      __syncwarp();
      if (at.step + 1 < kStepsPerTile) fetch_left(p, left, {at.tile, at.depth_warp, at.step + 1});
    }
  }

  static FLY_INLINE decltype(auto) arranged(const LeftRuns& runs) {
    if constexpr (kLeftIsCodes) {
      return StepCodes(runs);
    } else {
      return runs;
    }
  }

  /// For the thread's i-th run of a step.
  static FLY_INLINE Decoder<P> decoder_of(const Decoder<P>* decoders, int column, const Cursor& at,
                                          int i) {
    const u32 group = (kGroupRuns % kStepRuns == 0 ? at.first_run() : at.run(i)) / kGroupRuns;
    return decoders[column * kGroupPitch +
                    (kIsRagged ? minimum<u32>(group, P::kGroups - 1) : group)];
  }

  static FLY_INLINE void multiply(TileSums& sums, const Ring& ring, u32 slot,
                                  const Decoder<P>* decoders, const Columns& columns,
                                  const StepCodes& left, const Cursor& at) {
    left.template multiply<P::kHasOffsets>(
        sums, [&](int half, int i) { return ring.run(slot, half, i); },
        [&](int half, int i) {
          return decoder_of(decoders, columns.own[half], at, i).of_stored_codes();
        });
  }

  static FLY_INLINE void multiply(TileSums& sums, const Ring& ring, u32 slot,
                                  const Decoder<P>* decoders, const Columns& columns,
                                  const LeftRuns& runs, const Cursor& at) {
    TileSums unscaled = {};
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      Pack<u32, 4> codes[2];
      Decoder<P> decoder[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        codes[half] = ring.run(slot, half, i);
        if constexpr (P::kGroups > 0)
          decoder[half] = decoder_of(decoders, columns.own[half], at, i);
      }
      TileSums& into = kScalesSums ? unscaled : sums;
#pragma unroll
      for (int part = 0; part < kGrowth; ++part) {
        u32 weights[2][4];
#pragma unroll
        for (int n = 0; n < 8; ++n)
          weights[n / 4][n % 4] =
              decoder[n % 2].template weights<!kScalesSums>(codes[n % 2].words, part * 4 + n / 2);
#pragma unroll
        for (int group = 0; group < kRowGroups; ++group) {
          const Pack<u32, 4>& x = runs[i * kGrowth + part][group];
          multiply_tiles<Element>(into[group], weights[0], x.words[0], x.words[1]);
          multiply_tiles<Element>(into[group], weights[1], x.words[2], x.words[3]);
        }
      }
      if constexpr (kScalesSums) {
        if (kScalesOnce && i + 1 < kRuns) continue;
#pragma unroll
        for (int n = 0; n < kRowGroups * 4; ++n) {
          Sum &own = unscaled[n / 4][n % 4], &total = sums[n / 4][n % 4];
          total = multiply_add(own, decoder[n % 4 / 2].scale_of_sums(), total);
          own = 0;
        }
      }
    }
  }

  /// Finds the n-th tile's registers by branching. Unrolling the loop over the tiles would not need
  /// that, but code that runs so few times costs more to fetch than to run.
  template <int First, int End>
  static FLY_INLINE void add_to(TileSums (&sums)[kAtOnce], int n, const TileSums& own) {
    if constexpr (End - First > 1) {
      constexpr int kMiddle = (First + End) / 2;
      return n < kMiddle ? add_to<First, kMiddle>(sums, n, own)
                         : add_to<kMiddle, End>(sums, n, own);
    } else {
#pragma unroll
      for (int i = 0; i < kRowGroups * 4; ++i) sums[First][i / 4][i % 4] += own[i / 4][i % 4];
      hold(sums[First]);
    }
  }

  static FLY_INLINE void put_aside(const TileSums& sums, Sum* partial, const Columns& columns) {
    partial += threadIdx.x / 32 % P::kDepthWarps * P::kMostRows * kSumPitch;
#pragma unroll
    for (int n = 0; n < kRowGroups * 4; ++n) {
      const int group = n / 4, i = n % 4, row = group * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (row < P::kMostRows) partial[row * kSumPitch + columns.own[i / 2]] = sums[group][i];
    }
  }
};

}  // namespace fly
