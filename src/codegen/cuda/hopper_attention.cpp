// Chooses tiles for `kernels/cuda/hopper_attention.h`, and instantiates it.
#include <cmath>

#include "base/util.h"
#include "codegen/cuda/attention.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

struct Tile {
  int64_t groups, keys;
  int64_t cluster;
  int64_t slots = 0, shared_bytes = 0;
  bool overlaps = false, holds_queries = false, keeps_keys = false;

  int64_t rows() const { return 64 * groups; }
};

/// The i-th operand: queries, keys or values.
std::optional<Strided> strided(const Heavy& heavy, size_t i) {
  const Expr outer =
      i == 0 ? Expr::index(loops::kRow, heavy.rows) : Expr::index(loops::kKey, heavy.first->guard);
  const Expr inner =
      i < 2 ? Expr::index(loops::kDepth, heavy.depth) : Expr::index(loops::kColumn, heavy.columns);
  const std::optional<Strided> found =
      Strided::of(heavy.job.module, heavy.first->operands[i], outer, inner, 1);
  return found && found->coordinates[0] == outer ? found : std::nullopt;
}

int64_t chunk_of(const Heavy& heavy) {
  return round_up(heavy.depth->value, 32) % 64 == 0 && round_up(heavy.columns->value, 32) % 64 == 0
             ? 64
             : 32;
}

Expr tiles_of(const Heavy& heavy, const Tile& tile) {
  return heavy.job.kernel.batches * ceil_div(heavy.rows, tile.rows() * tile.cluster) * tile.cluster;
}

bool is_causal(const Heavy& heavy) { return std::get<graph::Attention>(heavy.first->what).causal; }

bool has_bias_per_score(const Heavy& heavy) {
  return heavy.first->operands.size() > 3 && heavy.first->operands[3]->uses(loops::kRow);
}

bool fit(const Heavy& heavy, Tile& tile) {
  const int64_t depth = round_up(heavy.depth->value, chunk_of(heavy)), width = heavy.columns->value;
  const int64_t registers = (tile.keys * 3 / 2 + width) / 2 + (has_bias_per_score(heavy) ? 44 : 30);
  const int64_t fixed = tile.rows() * (depth * 2 + round_up(width, 16) * 2 + 16);
  const int64_t slot = tile.keys * (depth + round_up(width, chunk_of(heavy)) + 2) * 2;
  const int64_t room = (heavy.job.target.shared_bytes - kBarrierBytes - fixed) / slot,
                spare_registers = (tile.groups == 3 ? 160 : 232) - registers;
  const Expr steps = ceil_div(heavy.first->guard, tile.keys);
  tile.keeps_keys =
      !is_causal(heavy) && tile.cluster == 1 && steps.is_constant() && steps->value <= room;
  tile.holds_queries = spare_registers >= round_up(heavy.depth->value, 16) / 4;
  tile.slots = tile.keeps_keys ? steps->value : std::min<int64_t>(room, 3);
  // It frees its keys later, so it must fetch further ahead.
  tile.overlaps = tile.keeps_keys || tile.slots >= 3;
  tile.shared_bytes = fixed + tile.slots * slot;
  return (tile.keeps_keys || tile.slots >= 2) && spare_registers >= 0;
}

double estimate(const Heavy& heavy, const Tile& tile) {
  const Rates rates(heavy.job.target);
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  const int64_t all = heavy.first->guard.hint();
  const double steps =
      is_causal(heavy)
          ? real(std::min(all, heavy.rows.hint()) + tile.rows() + tile.keys) / 2 / real(tile.keys)
          : real(ceil_div(all, tile.keys));
  // Cycles of one step of one group.
  const double products =
      real(tile.keys * (round_up(heavy.depth->value, 16) + heavy.columns->value)) / 32;
  const double softmax =
      real(tile.keys) * (has_bias_per_score(heavy) ? 10 : 7) + real(heavy.columns->value) + 100;
  const double overlapped =
      std::max(products, softmax) +
      (tile.groups == 3 || tile.overlaps ? 0.1 : 0.2) * std::min(products, softmax);
  // The copy engine is far slower on lines that do not start a sector.
  const int64_t chunk = chunk_of(heavy);
  const double lines = real(
      tile.keys * (ceil_div(heavy.depth->value, chunk) + ceil_div(heavy.columns->value, chunk)) /
      tile.cluster);
  const double step = std::max(
      {real(tile.groups) * overlapped, products * (tile.overlaps ? 0.6 : 1) + softmax + 300,
       tile.keeps_keys ? 0 : lines * (heavy.depth->value % 16 == 0 ? 3 : 4.5)});
  const double share = real(tiles_of(heavy, tile).hint()) / heavy.job.target.processors;
  const double waves = is_causal(heavy) ? std::max(share, 1.5) : std::ceil(share);
  return rates.launch_seconds +
         (waves * (steps * step + (tile.keeps_keys ? 2500 : 4000)) + 2000 * real(tile.cluster)) /
             rates.clock;
}

Generated generate(const Heavy& heavy, const Tile& tile) {
  Hooks hooks(heavy);
  Printer& out = hooks.out;
  std::vector<MappedBuffer> maps;
  for (const auto& [name, value] : {std::pair("kTileRows", tile.rows()),
                                    {"kTileKeys", tile.keys},
                                    {"kSlots", tile.slots},
                                    {"kCluster", tile.cluster},
                                    {"kChunk", chunk_of(heavy)}})
    hooks.constant(name, value);
  hooks.constant("kOverlaps", tile.overlaps);
  hooks.constant("kHoldsQueries", tile.holds_queries);
  hooks.constant("kKeepsKeys", tile.keeps_keys);
  for (const auto& [i, name] : {std::pair(0, "Queries"), {1, "Keys"}, {2, "Values"}}) {
    out.open("struct {}", name);
    open_copy(out);
    out.name_variable(i == 0 ? loops::kRow : loops::kKey, "outer");
    copy_box(out, maps, strided(heavy, i).value(), i == 0 ? tile.rows() : tile.keys / tile.cluster,
             2 * chunk_of(heavy), "transfer", "start");
    out.close();
    out.close(";");
  }
  define_product(out, "score", {heavy.element, tile.keys, tile.holds_queries});
  define_product(out, "mix",
                 {.element = heavy.element,
                  .columns = heavy.columns->value,
                  .left_in_registers = true,
                  .right_transposed = true});
  describe_attention(heavy, hooks);
  hooks.epilogue();
  // Causal tiles differ in length, so the GPU's own scheduler deals them out.
  const Expr tiles = tiles_of(heavy, tile);
  return hooks.finish(
      "cuda/hopper_attention.h", "HopperAttention",
      {.blocks = is_causal(heavy)
                     ? tiles
                     : min(tiles, heavy.job.target.processors / tile.cluster * tile.cluster),
       .threads = static_cast<int>(128 * (tile.groups + 1)),
       .shared_bytes = static_cast<int>(tile.shared_bytes),
       .cluster = static_cast<int>(tile.cluster),
       .tile = text("wgmma {} queries x {} keys, {} slots{}", tile.rows(), tile.keys, tile.slots,
                    tile.cluster > 1  ? ", in pairs"
                    : tile.keeps_keys ? ", kept"
                                      : ""),
       .maps = std::move(maps)});
}

}  // namespace

std::vector<Candidate> hopper_attention_candidates(const Job& job) {
  const auto heavy = std::make_shared<Heavy>(job);
  std::vector<Candidate> found;
  if (heavy->first->guard->low == 0 || !strided(*heavy, 0) || !strided(*heavy, 1) ||
      !strided(*heavy, 2))
    return found;
  for (const int64_t keys : {64, 80, 96, 112, 128, 144, 160, 176, 208}) {
    for (Tile tile : {Tile{1, keys, 1}, {2, keys, 1}, {2, keys, 2}, {3, keys, 1}, {3, keys, 2}}) {
      if (tile.cluster > 1 && is_causal(*heavy)) continue;
      if (fit(*heavy, tile))
        found.push_back({estimate(*heavy, tile), [=] { return generate(*heavy, tile); }});
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda
