// Chooses tiles for `kernels/cuda/tiled_gemm.h`, and instantiates it.
#include "base/util.h"
#include "codegen/cuda/hooks.h"

namespace flyback::codegen::cuda {
namespace {

/// Static shared memory, and the driver's own.
constexpr int64_t kReservedBytes = 3 << 10;
/// Weights up to this size are worth asking L2 for ahead of time.
constexpr int64_t kMostWarmedBytes = 16 << 20;

struct Tile {
  int64_t rows, columns;
  int64_t row_warps, column_warps, depth_warps;
  // How many steps are fetched ahead, and how many have room.
  int64_t left_ahead = 0, right_ahead = 0, left_slots = 0, right_slots = 0;
  int64_t shared_bytes = 0;

  int64_t threads() const { return 32 * row_warps * column_warps * depth_warps; }
};

class TiledFamily {
 public:
  explicit TiledFamily(const Job& job)
      : heavy_(job),
        has_prologue_(!job.kernel.prologue.empty()),
        uses_tensor_cores_(schedule::is_narrow(heavy_.element) ||
                           std::get<graph::Contraction>(heavy_.first->what).tf32),
        left_(has_prologue_ ? OperandPath::Copy : heavy_.path(0, true)),
        right_(heavy_.path(1, true)),
        is_constant_(heavy_.is_constant_from(1)) {}

  /// For each tile shape the best arrangement of warps, with room for a second block and without.
  std::vector<std::pair<double, Tile>> tiles() const {
    std::vector<std::pair<double, Tile>> found;
    const int64_t room = heavy_.job.target.shared_bytes;
    for (const int64_t rows : {16, 32, 48, 64, 96, 128}) {
      if (!heavy_.allows_rows(rows)) continue;
      for (const int64_t columns : {16, 32, 48, 64, 96, 128, 192, 256}) {
        int64_t last_bytes = 0;
        for (const int64_t budget : {room / 2 - kReservedBytes, room - kReservedBytes}) {
          const auto best = best_arrangement(rows, columns, budget);
          if (best && best->second.shared_bytes != last_bytes) found.push_back(*best);
          last_bytes = best ? best->second.shared_bytes : 0;
        }
      }
    }
    return found;
  }

  Generated generate(const Tile& tile) const {
    Hooks hooks(heavy_);
    for (const auto& [name, value] : {std::pair("kTileRows", tile.rows),
                                      {"kTileColumns", tile.columns},
                                      {"kRowWarps", tile.row_warps},
                                      {"kColumnWarps", tile.column_warps},
                                      {"kDepthWarps", tile.depth_warps},
                                      {"kLeftAhead", tile.left_ahead},
                                      {"kRightAhead", tile.right_ahead},
                                      {"kLeftSlots", tile.left_slots},
                                      {"kRightSlots", tile.right_slots}}) {
      hooks.constant(name, value);
    }
    const int64_t weight_bytes =
        (heavy_.job.kernel.batches * heavy_.columns * heavy_.depth).hint() *
        bytes_of(heavy_.element);
    hooks.constant("kUsesTensorCores", uses_tensor_cores_);
    hooks.constant("kWarmsCache", is_constant_ && right_ == OperandPath::Copy &&
                                      heavy_.first->operands[1]->guard == 1 &&
                                      tile.right_ahead < most_steps(tile) &&
                                      weight_bytes <= kMostWarmedBytes);
    hooks.depths();
    hooks.left(left_);
    hooks.right(right_);
    hooks.prologue({prologue_width(heavy_.job), row_threads(tile)});
    hooks.epilogue();
    return hooks.finish(
        "cuda/tiled_gemm.h", "TiledContraction",
        {.blocks = blocks(tile),
         .threads = static_cast<int>(tile.threads()),
         .shared_bytes = static_cast<int>(tile.shared_bytes),
         .blocks_per_processor = static_cast<int>(std::min<int64_t>(resident_blocks(tile), 2)),
         .tile = text("mma {}x{}, warps {}x{}x{}, {}+{} steps ahead", tile.rows, tile.columns,
                      tile.row_warps, tile.column_warps, tile.depth_warps, tile.left_ahead,
                      tile.right_ahead)});
  }

 private:
  Expr blocks(const Tile& tile) const {
    return heavy_.job.kernel.batches * ceil_div(heavy_.rows, tile.rows) *
           ceil_div(heavy_.columns, tile.columns);
  }
  Expr steps(const Tile& tile) const {
    return ceil_div(heavy_.depth, 128 / bytes_of(heavy_.element) * tile.depth_warps);
  }
  int64_t most_steps(const Tile& tile) const { return std::max<int64_t>(steps(tile)->high, 1); }

  /// The most threads, up to a warp, with which the prologue's turns cover the tile's rows evenly.
  static int64_t row_threads(const Tile& tile) {
    int64_t threads = 1;
    while (threads < 32 &&
           (tile.threads() / threads > tile.rows || tile.rows % (tile.threads() / threads) != 0))
      threads *= 2;
    return threads;
  }

  int64_t sum_registers(const Tile& tile) const {
    return tile.rows / tile.row_warps * tile.columns / tile.column_warps / 32 *
           bytes_of(heavy_.first->dtype) / 4;
  }

  int64_t resident_blocks(const Tile& tile) const {
    const int64_t registers = sum_registers(tile) * 5 / 4 + (has_prologue_ ? 96 : 72);
    return std::max<int64_t>(
        std::min((heavy_.job.target.shared_bytes + 1024) / (tile.shared_bytes + kReservedBytes),
                 65536 / (registers * tile.threads())),
        1);
  }

  /// Fills the rings as far as `budget` allows. Weights that can come early get what is left over.
  bool fit(Tile& tile, int64_t budget) const {
    const auto step_bytes = [&](int64_t lines, OperandPath path) {
      return tile.depth_warps *
             (path == OperandPath::TransposedCopy ? 64 * (lines * 2 + 16) : lines * 128);
    };
    const int64_t all = most_steps(tile);
    const auto set = [&](int64_t left_ahead, int64_t right_ahead) {
      Tile next = tile;
      std::tie(next.left_ahead, next.right_ahead) = std::pair(left_ahead, right_ahead);
      next.left_slots = has_prologue_ ? all : std::min(left_ahead + 1, all);
      next.right_slots = std::min(right_ahead + 1, all);
      next.shared_bytes = std::max(
          next.left_slots * step_bytes(tile.rows, left_) +
              next.right_slots * step_bytes(tile.columns, right_),
          tile.depth_warps * tile.rows * (tile.columns + 8) * bytes_of(heavy_.first->dtype));
      if (next.shared_bytes > budget) return false;
      tile = next;
      return true;
    };
    const bool is_one_wave = blocks(tile).hint() <= 2 * heavy_.job.target.processors;
    if (!set(1, 1)) return false;
    for (int64_t ahead = 2;
         ahead <= std::min<int64_t>(all, is_one_wave ? 6 : 3) && set(ahead, ahead);)
      ++ahead;
    while (is_one_wave && is_constant_ && tile.right_ahead < std::min<int64_t>(all, 24) &&
           set(tile.left_ahead, tile.right_ahead + 1)) {
    }
    return true;
  }

  double estimate(const Tile& tile) const {
    const Rates rates(heavy_.job.target);
    const auto real = [](int64_t number) { return static_cast<double>(number); };
    const double step_count = real(steps(tile).hint()), slabs = step_count * real(tile.depth_warps);
    const double warps = real(tile.threads() / 32), area = real(tile.rows * tile.columns);
    const double fragment_lines =
        real(tile.rows * tile.column_warps + tile.columns * tile.row_warps);
    const auto lines = [&](int64_t count, OperandPath path) {
      return real(count) * (path == OperandPath::Gather ? 3 : 1);
    };
    const double early = is_constant_ && blocks(tile).hint() <= heavy_.job.target.processors
                             ? std::min(real(tile.right_ahead) / step_count, 1.0)
                             : 0;
    const double fetched_lines =
        lines(tile.rows, left_) + lines(tile.columns, right_) * (1 - 0.8 * early);

    // Cycles of one block that has a multiprocessor to itself.
    const double arithmetic = slabs * area * (uses_tensor_cores_ ? 1.0 / 20 : 0.4) *
                              real(round_up(tile.threads(), 128)) / real(tile.threads());
    const double shared = slabs * (fragment_lines + fetched_lines) * (warps < 8 ? 1.15 : 1);
    const double cache = slabs * fetched_lines * 128 / rates.cache_bytes_per_cycle;
    const double latency = 700 * step_count / real(tile.left_ahead) + 40 * step_count;
    // Prologues and epilogues are chains of dependent instructions, which only more warps hide.
    const double prologue = has_prologue_ ? 0.2 * real(tile.rows * heavy_.depth.hint()) : 0;
    const double ends =
        (area * (0.25 + 0.03 * real(tile.depth_warps)) + prologue) * std::max(8 / warps, 0.8);

    const double turns = real(ceil_div(blocks(tile).hint(), heavy_.job.target.processors));
    const double together = std::min(real(resident_blocks(tile)), turns),
                 busy = std::max({arithmetic, shared, cache});
    const double cycles =
        turns * (busy + ends / together + std::max(latency - busy, 700.0) / together);
    return rates.launch_seconds + cycles / rates.clock;
  }

  std::optional<std::pair<double, Tile>> best_arrangement(int64_t rows, int64_t columns,
                                                          int64_t budget) const {
    std::optional<std::pair<double, Tile>> best;
    for (const int64_t row_warps : {1, 2, 3, 4}) {
      for (const int64_t column_warps : {1, 2, 3, 4, 6, 8}) {
        for (const int64_t depth_warps : {1, 2, 3, 4}) {
          Tile tile{rows, columns, row_warps, column_warps, depth_warps};
          if (rows % (16 * row_warps) != 0 || columns % (16 * column_warps) != 0 ||
              tile.threads() < 128 || tile.threads() > 512)
            continue;
          if (sum_registers(tile) > (uses_tensor_cores_ && tile.threads() <= 256 ? 128 : 64))
            continue;
          if ((has_prologue_ && rows % (tile.threads() / row_threads(tile)) != 0) ||
              !fit(tile, budget))
            continue;
          const double seconds = estimate(tile);
          if (!best || seconds < best->first) best = {seconds, tile};
        }
      }
    }
    return best;
  }

  Heavy heavy_;
  bool has_prologue_, uses_tensor_cores_;
  OperandPath left_, right_;
  bool is_constant_;
};

}  // namespace

std::vector<Candidate> tiled_candidates(const Job& job) {
  const auto family = std::make_shared<TiledFamily>(job);
  return mapped(family->tiles(), [&](const auto& entry) {
    return Candidate{entry.first, [family, tile = entry.second] { return family->generate(tile); }};
  });
}

}  // namespace flyback::codegen::cuda
