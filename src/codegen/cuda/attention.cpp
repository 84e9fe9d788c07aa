// Chooses tiles for `kernels/cuda/attention.h`, and instantiates it.
#include "codegen/cuda/attention.h"

#include "base/util.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kKey;

constexpr int64_t kReservedBytes = 2 << 10;

struct Tile {
  int64_t row_warps, warp_rows, key_warps, warp_keys, split;
  int64_t ahead = 1, slots = 2, shared_bytes = 0;

  int64_t rows() const { return row_warps * warp_rows; }
  int64_t keys() const { return key_warps * warp_keys; }
  int64_t threads() const { return 32 * row_warps * key_warps; }
};

Expr blocks_of(const Heavy& heavy, const Tile& tile) {
  return heavy.job.kernel.batches * ceil_div(heavy.rows, tile.rows()) * tile.split;
}

/// A cluster lies within one group of multiprocessors, whose sizes leave some over.
int64_t usable_processors(const Heavy& heavy, const Tile& tile) {
  return heavy.job.target.processors * (tile.split > 2 ? 7 : 8) / 8;
}

int64_t registers_of(const Heavy& heavy, const Tile& tile) {
  return tile.warp_rows * (heavy.columns->value + tile.warp_keys * 3 / 2 + heavy.depth->value / 2) /
             32 +
         48;
}

int64_t resident_blocks(const Heavy& heavy, const Tile& tile) {
  const int64_t by_memory =
      (heavy.job.target.shared_bytes + 1024) / (tile.shared_bytes + kReservedBytes);
  return std::max<int64_t>(
      std::min(by_memory, 65536 / (registers_of(heavy, tile) * tile.threads())), 1);
}

int64_t most_rows(const Heavy& heavy, const Tile& tile) {
  return std::clamp<int64_t>(heavy.rows->high, 1, tile.rows());
}

/// Where the first block of a cluster receives the results of the others.
int64_t inbox_bytes(const Heavy& heavy, const Tile& tile) {
  return (tile.split - 1) * most_rows(heavy, tile) * (heavy.columns->value + 8) * 4;
}

/// Fetches as far ahead as is useful and fits.
bool fit(const Heavy& heavy, Tile& tile) {
  const int64_t key_pitch = round_up(heavy.depth->value, 16) * 2 + 16,
                value_pitch = round_up(heavy.columns->value, 16) * 2 + 16;
  const int64_t steps =
      std::max<int64_t>(ceil_div(heavy.first->guard, tile.split * tile.keys())->high, 1);
  // All blocks of a small problem run at once, and share what room there is.
  const int64_t together = ceil_div(blocks_of(heavy, tile).hint(), usable_processors(heavy, tile));
  for (tile.ahead = std::min<int64_t>(steps, together <= 3 ? 3 : 1); tile.ahead > 0; --tile.ahead) {
    tile.slots = std::min(tile.ahead + 1, steps);
    tile.shared_bytes =
        std::max(tile.rows() * key_pitch + tile.slots * tile.keys() * (key_pitch + value_pitch),
                 tile.key_warps * tile.rows() * (heavy.columns->value + 8) * 4) +
        inbox_bytes(heavy, tile);
    if (tile.shared_bytes + kReservedBytes <=
        heavy.job.target.shared_bytes / (tile.ahead > 1 ? std::max<int64_t>(together, 1) : 1))
      return true;
  }
  return false;
}

double estimate(const Heavy& heavy, const Tile& tile) {
  const Rates rates(heavy.job.target);
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const double widths = real(heavy.depth->value + heavy.columns->value),
               warps = real(tile.threads() / 32);
  const double steps = real(ceil_div(ceil_div(heavy.first->guard.hint(), tile.split), tile.keys()));
  const double warp_scores = real(tile.warp_rows * tile.warp_keys);
  // Cycles of one step of one block.
  const double per_warp = warp_scores * (widths / 256 + 0.45) + 150;
  const double shared = real(tile.keys()) * widths / 64 * real(tile.row_warps + 1);
  const double cache = real(tile.keys()) * widths * 2 / rates.cache_bytes_per_cycle;
  const double turns =
      real(ceil_div(blocks_of(heavy, tile).hint(), usable_processors(heavy, tile)));
  const double together = std::min(real(resident_blocks(heavy, tile)), turns);
  const double step = std::max({per_warp * std::max(warps / 4, 1.4 / together), shared, cache,
                                800 / real(tile.ahead) / together});
  const double ends =
      1200 + real(tile.rows() * tile.key_warps) * widths / 40 + (tile.split > 1 ? 1000 : 0);
  return rates.launch_seconds + turns * (steps * step + ends / together) / rates.clock;
}

Generated generate(const Heavy& heavy, const Tile& tile) {
  Hooks hooks(heavy);
  for (const auto& [name, value] : {std::pair("kTileRows", tile.rows()),
                                    {"kTileKeys", tile.keys()},
                                    {"kRowWarps", tile.row_warps},
                                    {"kKeyWarps", tile.key_warps},
                                    {"kSplit", tile.split},
                                    {"kAhead", tile.ahead},
                                    {"kSlots", tile.slots},
                                    {"kMostRows", most_rows(heavy, tile)},
                                    {"kInbox", tile.shared_bytes - inbox_bytes(heavy, tile)}}) {
    hooks.constant(name, value);
  }
  const std::vector<Scalar>& operands = heavy.first->operands;
  const Expr depth = Expr::index(loops::kDepth, heavy.depth);
  hooks.operand("Queries", operands[0], loops::kRow, depth);
  hooks.operand("Keys", operands[1], kKey, depth);
  hooks.operand("Values", operands[2], kKey, Expr::index(loops::kColumn, heavy.columns));
  describe_attention(heavy, hooks);
  hooks.epilogue(heavy.rows->high < 8 ? 2 : 8);
  return hooks.finish(
      "cuda/attention.h", "Attention",
      {.blocks = blocks_of(heavy, tile),
       .threads = static_cast<int>(tile.threads()),
       .shared_bytes = static_cast<int>(tile.shared_bytes),
       .blocks_per_processor = static_cast<int>(std::min<int64_t>(resident_blocks(heavy, tile), 2)),
       .cluster = static_cast<int>(tile.split),
       .tile = text("mma {} queries x {} keys, warps {}x{}, {} ahead{}", tile.rows(), tile.keys(),
                    tile.row_warps, tile.key_warps, tile.ahead,
                    tile.split > 1 ? text(", keys in {}", tile.split) : "")});
}

}  // namespace

void describe_attention(const Heavy& heavy, Hooks& hooks) {
  const auto& how = std::get<graph::Attention>(heavy.first->what);
  const Scalar bias = heavy.first->operands.size() > 3 ? heavy.first->operands[3] : nullptr;
  hooks.constant("kDepth", heavy.depth->value);
  hooks.constant("kColumns", heavy.columns->value);
  hooks.constant("kCausal", how.causal);
  hooks.constant("kHasBias", bias != nullptr);
  hooks.constant("kBiasIsPerKey", bias != nullptr && !bias->uses(loops::kRow));
  hooks.out.line("static constexpr f32 kScale = {};", literal(how.scale, DType::F32));
  hooks.size("keys", heavy.first->guard);
  hooks.out.open("static FLY_INLINE f32 bias(const Params& p, Index batch, Index row, Index key)");
  hooks.out.line("return {};", bias != nullptr ? hooks.out.value(bias) : "0");
  hooks.out.close();
  hooks.prologue({});
}

std::vector<Candidate> attention_candidates(const Job& job) {
  const auto heavy = std::make_shared<Heavy>(job);
  std::vector<Candidate> found;
  for (const auto& [row_warps, key_warps] :
       {std::pair(1, 2), {1, 4}, {1, 8}, {2, 2}, {2, 4}, {4, 1}, {4, 2}, {8, 1}}) {
    for (const auto& [warp_rows, warp_keys] :
         {std::pair(16, 16), {16, 32}, {16, 64}, {32, 32}, {32, 64}}) {
      for (const int split : {1, 2, 3, 4, 6, 8}) {
        Tile tile{row_warps, warp_rows, key_warps, warp_keys, split};
        const bool may_split =
            job.target.sm >= 90 && blocks_of(*heavy, tile).hint() <= 2 * job.target.processors;
        if ((split > 1 && !may_split) || (registers_of(*heavy, tile) > 240 && warp_keys > 16) ||
            !fit(*heavy, tile))
          continue;
        found.push_back({estimate(*heavy, tile), [=] { return generate(*heavy, tile); }});
      }
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda
