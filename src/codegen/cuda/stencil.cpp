// Reductions whose neighbouring rows lie side by side in memory, as channels do in NHWC: depthwise
// convolution, pooling, and the statistics of an image.
//
// A thread takes a vector of rows. Where the columns are a window's taps, it also takes a tile of
// neighbouring pixels, which share their loads. Where they are many, a team of threads shares them.
#include <bit>

#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"
#include "codegen/digits.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::Kind;
using loops::kRow;

/// The taps along a window's innermost side are unrolled, and all of them if a thread then makes
/// few updates.
constexpr int64_t kMostUnrolledTaps = 32, kMostUnrolledUpdates = 200, kMostTaps = 1024;
/// How many loads a thread has in flight where the columns are not a window.
constexpr int64_t kUnrolledColumns = 4;
constexpr int64_t kBlockThreads = 128, kMostTeamThreads = 512;
/// Each has shared memory of its own in a team, and accumulators for each pixel of a tile.
constexpr int64_t kMostTeamReductions = 2, kMostReductions = 8;

struct Tiling {
  Digits digits;
  int64_t width;     ///< Rows in a vector.
  int64_t tile = 1;  ///< Of the middle digit.
  int64_t taps = 0;  ///< Columns in an iteration, if they are a window's.
  int64_t team = 1;  ///< Threads that share a vector's columns.
  int64_t block_runs = kBlockThreads, block_lines = 1;  ///< A block's vectors, and outer digits.
};

bool has_kind(std::span<const Scalar> roots, Kind kind) {
  return !loops::all_of_kind(roots, kind).empty();
}

class Stencil {
 public:
  explicit Stencil(const Job& job)
      : job_(job), part_(job.kernel.parts[0]), plan_(plan_passes(job.module.pool, part_.stores)) {}

  /// The best first.
  std::vector<Tiling> tilings() const {
    if (!has_one_pass()) return {};
    Shape periods = periods_of(job_, Expr::index(kRow, job_.kernel.rows));
    // A vector may hold several groups of channels.
    if (periods.size() > 2 && periods[0]->high <= 4 && periods[1].is_constant())
      periods.erase(periods.begin());
    const Expr line = periods_of(job_, Expr::index(kColumn, part_.columns)).front();
    const bool is_window = periods.size() > 1 && periods[0].is_constant() && line.is_constant() &&
                           line->value <= kMostUnrolledTaps && part_.columns.is_constant() &&
                           part_.columns->value <= kMostTaps && plan_.passes.size() == 1;
    if (is_window) return window_tilings({job_, periods[0], periods[1]}, line->value);
    if (std::ssize(reductions()) > kMostTeamReductions) return {};
    const Digits flat(job_, job_.kernel.rows, job_.kernel.rows);
    const int64_t width = widest_vector(flat);
    return width == 0 ? std::vector<Tiling>() : std::vector{team_tiling(flat, width)};
  }

  Generated generate(const Tiling& tiling) const {
    Printer out(job_.module, DeviceKind::Cuda);
    Lanes lanes(out, tiling.width);
    const Launch launch = open(out, tiling);
    const std::vector<Pixel> pixels = declare_totals(out, tiling);
    emit_columns(out, lanes, tiling, pixels);

    std::vector<Store> stores;
    for (const Pixel& pixel : pixels) {
      stores.insert(stores.end(), pixel.row_stores.begin(), pixel.row_stores.end());
      for (size_t i = 0; tiling.team > 1 && i < pixel.totals.size(); ++i) {
        out.line("reduce_over_team<{}, {}>({}, {});", tiling.block_runs, launch.threads,
                 pixel.totals[i], Accumulator(pixel.reductions[i]).join);
      }
    }
    if (tiling.team > 1) out.line("if (member != 0 || !publishes) return;");
    std::vector<Scalar> loads = loops::in_order(
        out.pool().roots_of(stores), [](Scalar scalar) { return scalar->kind == Kind::Reduce; });
    std::erase_if(loads, [](Scalar scalar) { return scalar->kind != Kind::Load; });
    lanes.emit(loads, stores, "", [&] {
      for (const Pixel& pixel : pixels) {
        for (const int i : sequence(pixel.totals.size()))
          out.bind(pixel.reductions[i], pixel.totals[i] + "[lane]");
      }
    });
    return close_kernel(job_, out, launch, "cuda/stencil.h");
  }

 private:
  /// The kernel at one position of a thread's tile.
  struct Pixel {
    std::vector<Scalar> reductions;
    std::vector<Store> column_stores, row_stores;
    std::vector<std::string> totals = {};
  };

  const std::vector<Scalar>& reductions() const { return plan_.passes[0].reductions; }
  std::vector<Store> reductions_as_stores() const {
    return mapped(reductions(), [](Scalar reduction) { return Store{.value = reduction}; });
  }

  /// Whether one walk over the columns does all the work.
  bool has_one_pass() const {
    if (job_.kernel.rows == 1 || plan_.passes.empty() || plan_.passes.size() > 2 ||
        reductions().empty() || std::ssize(reductions()) > kMostReductions || has_checks(job_) ||
        has_kind(job_.module.pool.roots_of(part_.stores), Kind::Checked))
      return false;
    const auto is_plain = [](Scalar reduction) {
      return !finds_index(reduction->combiner()) && bytes_of(reduction->dtype) <= 4;
    };
    const Pass& last = plan_.passes.back();
    return std::ranges::all_of(reductions(), is_plain) &&
           (plan_.passes.size() == 1 ||
            (last.reductions.empty() && !has_kind(last.roots, Kind::Reduce)));
  }

  /// The most rows with which all that is reduced loads as vectors, or 0.
  int64_t widest_vector(const Digits& digits) const {
    Printer scratch(job_.module, DeviceKind::Cuda);
    for (const int64_t width : {8, 4, 2}) {
      if (!divides(width, digits.inner)) continue;
      const Lanes lanes(scratch, width);
      const Expr middle = Expr::index(Digits::kMiddle, digits.middle);
      std::vector<Scalar> loads = loops::all_of_kind(
          scratch.pool().roots_of(digits.placed(reductions_as_stores(), middle, width)),
          Kind::Load);
      std::erase_if(loads, [](Scalar load) { return !load->uses(kLane) || !load->uses(kColumn); });
      const auto is_vector = [&](Scalar load) {
        return lanes.as_permuted(load) || (lanes.is_vector(load->index, load->guard, load->dtype) &&
                                           !load->guard.uses(symbolic::index_bit(kLane)));
      };
      const auto is_narrow = [](Scalar load) { return bytes_of(load->dtype) <= 2; };
      if (!loads.empty() && std::ranges::all_of(loads, is_vector) &&
          (width <= 4 || std::ranges::any_of(loads, is_narrow)))
        return width;
    }
    return 0;
  }

  /// The longest tile up to `most` that wastes little of a line. The last one overlaps its
  /// neighbour, so the kernel must not read what it writes.
  int64_t longest_tile(Expr line, int64_t most) const {
    const std::vector<BufferId> read = job_.module.buffers_read(part_.stores);
    const bool may_overlap = std::ranges::none_of(
        part_.stores, [&](const Store& store) { return contains(read, store.buffer); });
    for (int64_t tile = std::min(most, line->low); tile > 1; --tile) {
      const bool wastes_little = round_up(line.hint(), tile) * 10 <= line.hint() * 11;
      if (divides(tile, line) || (may_overlap && wastes_little)) return tile;
    }
    return 1;
  }

  Tiling window_tiling(const Digits& digits, int64_t taps, int64_t width, int64_t most) const {
    const int64_t pairs = ceil_div(std::ssize(reductions()), 2);
    Tiling tiling{digits, width, longest_tile(digits.middle, most / pairs), taps};
    if (pairs * tiling.tile * part_.columns->value * width <= kMostUnrolledUpdates)
      tiling.taps = part_.columns->value;
    // A block takes few channels of many lines, whose windows then meet in L1.
    const int64_t runs = digits.inner->value / width,
                  pieces = std::max<int64_t>(runs * width / 64, 1);
    tiling.block_runs = std::min(round_up(ceil_div(runs, pieces), 16 / width), runs);
    tiling.block_lines = std::clamp<int64_t>(kBlockThreads / tiling.block_runs, 1,
                                             std::max<int64_t>(digits.outer->high, 1));
    // With few lines, as of one sequence, more channels fill the block instead.
    const int64_t room =
        std::max<int64_t>(kBlockThreads / tiling.block_lines / tiling.block_runs, 1);
    tiling.block_runs = std::min(tiling.block_runs * room, runs);
    return tiling;
  }

  std::vector<Tiling> window_tilings(const Digits& digits, int64_t taps) const {
    const int64_t widest = widest_vector(digits);
    if (widest == 0) return {};
    // The elements that a thread can take while a third of a full GPU stays busy.
    const int64_t share = 3 * job_.kernel.rows.hint() / threads_to_fill(job_.target);
    std::vector<Tiling> found;
    const auto add = [&](int64_t width, int64_t most) {
      width = std::min(width, widest);
      const Tiling tiling = window_tiling(digits, taps, width, std::min(most, share / width));
      const auto is_same = [&](const Tiling& other) {
        return other.width == width && other.tile == tiling.tile;
      };
      if (std::ranges::none_of(found, is_same)) found.push_back(tiling);
    };
    // Wide windows are bound by arithmetic, which long tiles save, and narrow ones by memory.
    if (taps > 3 || share < 2 * widest) add(4, 8);
    add(widest, 4);
    add(4, 8);
    add(widest, 2);
    add(4, 4);
    return found;
  }

  Tiling team_tiling(const Digits& flat, int64_t width) const {
    Tiling tiling{flat, width};
    const int64_t runs = std::max<int64_t>(flat.inner.hint() / width, 1),
                  wanted = std::min(ceil_div(2 * threads_to_fill(job_.target), runs),
                                    part_.columns.hint() / kUnrolledColumns);
    if (wanted < 2) return tiling;
    tiling.block_runs = 32;
    while (tiling.block_runs > 2 && runs < tiling.block_runs * job_.target.processors &&
           tiling.block_runs * wanted > kBlockThreads)
      tiling.block_runs /= 2;
    tiling.team = std::min(static_cast<int64_t>(std::bit_ceil<uint64_t>(wanted)),
                           kMostTeamThreads / tiling.block_runs);
    return tiling;
  }

  /// Opens the kernel's function, finds the thread's place, and does the PDL wait.
  static Launch open(Printer& out, const Tiling& tiling) {
    enum : uint8_t { kBlock = Digits::kInner + 1 };
    const Digits& digits = tiling.digits;
    const Expr runs = digits.inner / tiling.width;
    const Shape grid = {ceil_div(digits.outer, tiling.block_lines),
                        ceil_div(digits.middle, tiling.tile), ceil_div(runs, tiling.block_runs)};
    const Indices block = unflatten(Expr::index(kBlock, element_count(grid)), grid);
    out.open("FLY_INLINE void run(const Params& p)");
    Digits::name_variables(out);
    out.name_variable(kBlock, "Index(blockIdx.x)");
    out.line("pdl_launch_dependents();");
    out.line("const int member = threadIdx.x / {};", tiling.block_runs);
    out.line("const Index outer = {}{};", out.index(block[0] * tiling.block_lines),
             tiling.team > 1 ? "" : " + member");
    out.line("const Index middle = {};",
             out.index(min(block[1] * tiling.tile, digits.middle - tiling.tile)));
    out.line("const Index own_run = {} + int(threadIdx.x % {});",
             out.index(block[2] * tiling.block_runs), tiling.block_runs);
    out.line("const bool publishes = own_run < {} && outer < {};", out.index(runs),
             out.index(digits.outer));
    // A team's spare threads repeat the last run, so that they reach the barrier.
    out.line("const Index inner = publishes ? own_run : {};", out.index(runs - 1));
    out.line("pdl_wait();");
    if (tiling.team == 1) out.line("if (!publishes) return;");
    return {.blocks = element_count(grid),
            .threads = static_cast<int>(tiling.block_runs * tiling.block_lines * tiling.team),
            .tile = text("stencil, vector width {}, {}", tiling.width,
                         tiling.taps > 0 ? text("tile of {}", tiling.tile)
                                         : text("team of {}", tiling.team))};
  }

  std::vector<Pixel> declare_totals(Printer& out, const Tiling& tiling) const {
    const Expr first = Expr::index(Digits::kMiddle, tiling.digits.middle - tiling.tile + 1);
    return mapped(sequence(tiling.tile), [&](int step) {
      const auto placed = [&](const std::vector<Store>& stores) {
        return tiling.digits.placed(stores, first + step, tiling.width);
      };
      Pixel pixel{
          mapped(placed(reductions_as_stores()), [](const Store& own) { return own.value; }),
          placed(plan_.passes.back().stores), placed(plan_.row_stores)};
      for (const Scalar reduction : pixel.reductions) {
        const Accumulator total(reduction);
        out.line("{} {}[] = {{{}}};", total.type, pixel.totals.emplace_back(out.fresh("total")),
                 join(std::vector(tiling.width, total.start)));
      }
      return pixel;
    });
  }

  void emit_columns(Printer& out, Lanes& lanes, const Tiling& tiling,
                    const std::vector<Pixel>& pixels) const {
    for (const Scalar load : lanes.independent_loads(pixels[0].reductions)) {
      if (load->uses(kColumn) || !load->uses(kLane)) continue;
      const std::string call = lanes.load_pack(load), name = out.fresh("in");
      out.line("const auto {} = {};", name, call);
      lanes.bind_pack(load, name);
    }
    if (tiling.taps > 0) {
      const Expr lines = part_.columns / tiling.taps;
      out.line("#pragma unroll 1");
      out.open("for (Index column = 0; column < {}; ++column)", out.index(lines));
      emit_steps(out, lanes, pixels, Expr::index(kColumn, lines) * tiling.taps, tiling.taps, 1);
      out.close();
      return;
    }
    const Expr column = Expr::index(kColumn, part_.columns);
    out.line("Index column = {};", tiling.team > 1 ? "member" : "0");
    for (const int64_t steps : {kUnrolledColumns, int64_t{1}}) {
      out.line("#pragma unroll 1");
      out.open("for (; column < {}; column += {})",
               out.index(part_.columns - (steps - 1) * tiling.team), steps * tiling.team);
      emit_steps(out, lanes, pixels, column, steps, tiling.team);
      out.close();
      if (divides(steps * tiling.team, part_.columns)) break;
    }
  }

  /// Adds `count` columns, `stride` apart, to each total. Equal loads among them are made once.
  static void emit_steps(Printer& out, Lanes& lanes, const std::vector<Pixel>& pixels, Expr first,
                         int64_t count, int64_t stride) {
    struct Update {
      Scalar reduction;
      std::string total;
      std::vector<Scalar> factors;  ///< The element, or the two whose product it is.
    };
    std::vector<Update> updates;
    std::vector<Store> stores;
    std::vector<Scalar> roots;
    for (const int step : sequence(count)) {
      loops::Substitution at_column(out.pool(), kColumn, first + step * stride);
      for (const Pixel& pixel : pixels) {
        for (const Store& store : pixel.column_stores) stores.push_back(at_column(store));
        for (const int i : sequence(pixel.totals.size())) {
          const Scalar reduction = pixel.reductions[i], element = at_column(reduction->operands[0]);
          const bool fuses = reduction->combiner() == Combiner::Sum && element->is(Op::Mul) &&
                             element->dtype == DType::F32;
          updates.push_back({reduction, pixel.totals[i] + "[lane]",
                             fuses ? element->operands : std::vector{element}});
          std::ranges::copy(updates.back().factors, std::back_inserter(roots));
        }
      }
    }
    std::ranges::copy(out.pool().roots_of(stores), std::back_inserter(roots));
    lanes.emit(roots, stores, "publishes", [&] {
      for (const auto& [reduction, total, factors] : updates) {
        const auto names = mapped(factors, [&](Scalar factor) { return out.value(factor); });
        out.line("{}", names.size() == 2 ? text("{0} = multiply_add({1}, {0});", total, join(names))
                                         : Accumulator(reduction).update(total, names[0], ""));
      }
    });
  }

  Job job_;
  const schedule::Part& part_;
  Passes plan_;
};

}  // namespace

std::vector<Candidate> stencil_candidates(const Job& job, double seconds) {
  const auto emitter = std::make_shared<Stencil>(job);
  return mapped(emitter->tilings(), [&](const Tiling& tiling) {
    return Candidate{seconds, [=] { return emitter->generate(tiling); }};
  });
}

}  // namespace flyback::codegen::cuda
