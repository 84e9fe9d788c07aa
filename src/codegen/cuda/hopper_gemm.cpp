// Chooses tiles for `kernels/cuda/hopper_gemm.h`, and instantiates it.
#include "base/util.h"
#include "codegen/cuda/hopper.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kRow;

constexpr int64_t kTileColumns = 128, kGroupColumns = 64, kMostSlots = 8;

struct Tile {
  int64_t rows, cluster;
  bool is_persistent;  ///< Otherwise a block has one tile, and stages its sums over its ring.
  int64_t slots = 0, shared_bytes = 0;

  /// An instruction's operands must fit in the registers that each thread starts with.
  int threads() const { return rows > 192 ? 384 : 512; }
};

class HopperFamily {
 public:
  explicit HopperFamily(const Job& job)
      : heavy_(job), depth_(Expr::index(loops::kDepth, heavy_.depth)) {
    const Scalar right = heavy_.first->operands[1];
    widens_ = right->kind == loops::Kind::Apply && right->op() == Op::Cast &&
              right->operands[0]->dtype == DType::I8;
    weights_ = {kGroupColumns, widens_ ? 64 : 128, widens_};
    weights_.transposed = is_half(heavy_.element) && !widens_ && !weights_.fit(heavy_);
    const auto rounding = [&](const Heavy::Span& span) {
      return first_rounding(job.module.pool, span.part->stores).rounded;
    };
    const Scalar first = rounding(heavy_.spans[0]);
    const bool rounds = std::ranges::all_of(heavy_.spans, [&](const Heavy::Span& span) {
      return rounding(span) != nullptr && rounding(span)->dtype == first->dtype;
    });
    staged_ = (rounds ? first : heavy_.first)->dtype;
  }

  bool applies() const {
    if (!schedule::is_narrow(heavy_.element)) return false;
    return heavy_.job.kernel.prologue.empty() && heavy_.depth->low > 0 && rows() &&
           weights_.fit(heavy_);
  }

  bool fit(Tile& tile) const {
    // Registers must hold the sums, and widened weights or a step's own sums beside them.
    if (tile.rows > (sums_each_step() ? 128 : widens_ ? 240 : 256)) return false;
    // The blocks of a pair take their steps together.
    if (!heavy_.allows_rows(tile.rows) || (heavy_.is_banded() && has_odd_column(tile)))
      return false;
    const int64_t staged = tile.rows * kTileColumns * bytes_of(staged_);
    const int64_t room =
        heavy_.job.target.shared_bytes - kBarrierBytes - (tile.is_persistent ? staged : 0);
    tile.slots = std::min(room / slot_bytes(tile), kMostSlots);
    if (!tile.is_persistent) tile.slots = std::min(tile.slots, std::max<int64_t>(steps()->high, 2));
    const int64_t ring = tile.slots * slot_bytes(tile);
    tile.shared_bytes = tile.is_persistent ? ring + staged : std::max(ring, staged);
    const bool has_one_wave = tiles(tile)->high <= heavy_.job.target.processors;
    return tile.is_persistent ? tile.slots >= 3 && !has_one_wave : tile.slots >= 2;
  }

  double estimate(const Tile& tile) const {
    const Rates rates(heavy_.job.target);
    const auto real = [](int64_t number) { return static_cast<double>(number); };
    const double rows = real(tile.rows),
                 waves = real(ceil_div(tiles(tile).hint(), heavy_.job.target.processors));
    const double fetched = real(slot_bytes(tile)) - rows * 128 * (1 - 1 / real(tile.cluster));
    // Cycles of one step: in the tensor cores, in shared memory, from L2, and for a fetch to come.
    const double step =
        std::max({4.3 * rows, 3 * rows + 256, fetched / 48, 1300 / real(tile.slots - 1)}) +
        fetched / 1000;
    const double multiplying = real(steps().hint()) * step + rows * bytes_of(staged_) / 2,
                 ends = 1500 + 12 * rows;
    const double cycles =
        tile.is_persistent
            ? waves * std::max(multiplying, rows * 7000 / (tile.threads() - 288)) + ends
            : waves * (multiplying + ends);
    return rates.launch_seconds + (cycles + 1000 * real(tile.cluster)) / rates.clock;
  }

  Generated generate(const Tile& tile) const {
    Hooks hooks(heavy_);
    Printer& out = hooks.out;
    std::vector<MappedBuffer> maps;
    out.line("using Staged = {};", stored_type(staged_));
    for (const auto& [name, value] :
         {std::pair("kTileRows", tile.rows),
          {"kSlots", tile.slots},
          {"kCluster", tile.cluster},
          {"kLeadSteps", lead_steps(tile)},
          {"kBatch", epilogue_batch() * (tile.threads() == 384 ? 2 : 1)}})
      hooks.constant(name, value);
    hooks.constant("kWidens", widens_);
    hooks.constant("kHasOddColumn", has_odd_column(tile));
    hooks.constant("kSumsEachStep", sums_each_step());
    hooks.constant("kStagesInRing", !tile.is_persistent);
    hooks.depths();
    out.open("struct Left");
    open_copy(out);
    out.name_variable(kRow, "outer");
    copy_box(out, maps, rows().value(), tile.rows / tile.cluster, 128, "transfer", "start");
    out.close();
    out.close(";");
    weights_.describe(heavy_, hooks, maps);
    define_product(out, "multiply", {heavy_.element, tile.rows, widens_, weights_.transposed});
    out.open("static FLY_INLINE f32 addend(const Params& p, Index batch, Index column)");
    hooks.for_each_span("column", [&](const Heavy::Span& span) {
      const Scalar addend =
          is_half(staged_) ? first_rounding(out.pool(), span.part->stores).addend : nullptr;
      out.line("return {};", addend != nullptr ? out.value(addend) : "-0.0F");
    });
    out.close();
    hooks.prologue({});
    hooks.epilogue(8, is_half(staged_));
    const int64_t most_blocks = heavy_.job.target.processors / tile.cluster * tile.cluster;
    return hooks.finish("cuda/hopper_gemm.h", "HopperContraction",
                        {.blocks = tile.is_persistent ? min(tiles(tile), most_blocks) : tiles(tile),
                         .threads = tile.threads(),
                         .shared_bytes = static_cast<int>(tile.shared_bytes),
                         .cluster = static_cast<int>(tile.cluster),
                         .tile = text("wgmma {}x{}, {} slots{}{}", tile.rows, kTileColumns,
                                      tile.slots, tile.is_persistent ? ", persistent" : "",
                                      tile.cluster > 1 ? ", in pairs" : ""),
                         .maps = std::move(maps)});
  }

 private:
  std::optional<Strided> rows() const {
    return Strided::of(heavy_.job.module, heavy_.first->operands[0], Expr::index(kRow, heavy_.rows),
                       depth_, 256);
  }

  /// Tensor cores sum float8 products in few bits. A second set of registers then holds the totals.
  bool sums_each_step() const {
    return is_float8(heavy_.element) &&
           !std::get<graph::Contraction>(heavy_.first->what).coarse_sums;
  }

  /// A lead leaves fewer slots to fetch into, which costs long tiles more than it saves them.
  int64_t lead_steps(const Tile& tile) const {
    return !tile.is_persistent || steps().hint() > 32 ? 0 : tile.slots > 4 ? 2 : 1;
  }

  /// How many runs' loads the epilogue's registers hold at a time.
  int64_t epilogue_batch() const {
    int64_t bytes = 0;
    for (const Heavy::Span& span : heavy_.spans) {
      for (const Scalar load : loops::in_order(heavy_.job.module.pool.roots_of(span.part->stores),
                                               [](Scalar scalar) { return scalar->is_heavy(); })) {
        if (load->kind == loops::Kind::Load && load->uses(kRow))
          bytes += bytes_of(load->dtype) * (load->uses(kColumn) ? 8 : 2);
      }
    }
    return bytes <= 16 ? 4 : bytes <= 48 ? 2 : 1;
  }

  Expr steps() const { return ceil_div(heavy_.depth, 128 / bytes_of(heavy_.element)); }
  int64_t slot_bytes(const Tile& tile) const {
    return tile.rows * 128 + kTileColumns * (widens_ ? 64 : 128);
  }
  bool has_odd_column(const Tile& tile) const {
    return tile.cluster > 1 && ceil_div(heavy_.columns, kTileColumns) % 2 == 1 &&
           heavy_.rows.hint() > tile.rows;
  }
  Expr tiles(const Tile& tile) const {
    const int64_t down = has_odd_column(tile) ? 2 : 1, across = tile.cluster / down;
    return heavy_.job.kernel.batches * ceil_div(heavy_.rows, tile.rows * down) *
           ceil_div(heavy_.columns, kTileColumns * across) * tile.cluster;
  }

  Heavy heavy_;
  Expr depth_;
  bool widens_ = false;
  WeightBoxes weights_;
  DType staged_;
};

}  // namespace

std::vector<Candidate> hopper_contraction_candidates(const Job& job) {
  const auto family = std::make_shared<HopperFamily>(job);
  std::vector<Candidate> found;
  for (int64_t rows = 32; rows <= 256 && family->applies(); rows += 16) {
    for (Tile tile : {Tile{rows, 1, true}, {rows, 2, true}, {rows, 1, false}, {rows, 2, false}}) {
      if (family->fit(tile))
        found.push_back({family->estimate(tile), [=] { return family->generate(tile); }});
    }
  }
  return found;
}

}  // namespace flyback::codegen::cuda
