// Elementwise kernels that read along another axis than they write, where those reads cannot be
// vectors: they are gathers, or their extents are odd.
//
// A block first makes those loads with its lanes along their axis, into a tile of shared memory.
// Then it does the rest with its lanes along the first store's axis. Stores along the other axis go
// back through a tile.
#include <ranges>

#include "base/util.h"
#include "codegen/cuda/lanes.h"
#include "codegen/cuda/light.h"
#include "codegen/digits.h"

namespace flyback::codegen::cuda {
namespace {

class SharedTransposition {
 public:
  SharedTransposition(const Job& job, const Digits& digits)
      : job_(job),
        digits_(digits),
        along_(Expr::index(Digits::kInner, digits.inner)),
        across_(Expr::index(Digits::kMiddle, digits.middle)),
        stores_(digits.placed(job.kernel.parts[0].stores, across_, 1)) {
    if (slope(stores_[0].offset, across_) == 1) std::swap(along_, across_);
    const auto is_transposed = [&](Scalar load) {
      return load->kind == loops::Kind::Load && (load->indices & across_->indices) != 0 &&
             slope(load->index, along_) >= 4 && slope(load->index, across_) <= 1 &&
             job.module.elements_under(load) >= job.kernel.rows.hint() / 4;
    };
    loops::in_order(job.module.pool.roots_of(stores_), [&](Scalar scalar) {
      if (is_transposed(scalar)) push_unique(transposed_, scalar);
      return is_transposed(scalar);
    });
    for (const Scalar load : transposed_) tile_bytes_ += bytes_of(widened(load->dtype));
    for (const int i : sequence(stores_.size())) {
      const Store& store = stores_[i];
      const int bytes = bytes_of(widened(store.value->dtype));
      if (!reaches_memory(job.module, store) || slope(store.offset, across_) != 1 ||
          tile_bytes_ + bytes > kMostTileBytes || store.guard != 1 ||
          !job.module.pool.checks_in(store.offset).empty())
        continue;
      turned_.push_back(i);
      tile_bytes_ += bytes;
    }
  }

  bool applies() const {
    return tile_bytes_ > 0 && tile_bytes_ <= kMostTileBytes &&
           slope(stores_[0].offset, along_) == 1 &&
           std::min(digits_.middle.hint(), digits_.inner.hint()) >= kLeastExtent;
  }

  Generated generate() const {
    Printer out(job_.module, DeviceKind::Cuda);
    const Launch launch = open(out);
    const std::vector<Element> loaded = elements(false), stored = elements(true);
    // A check may store, so no later load could overlap the one that it waits for.
    for (const Element& element : loaded) load_shared_by_outers(out, element.transposed);
    for (const Element& element : loaded) out.hoist(element.transposed, {Digits::kOuter});
    for (const Element& element : stored) {
      for (const int i : sequence(transposed_.size()))
        out.bind(element.transposed[i], text("tile{}{}", i, element.place));
    }
    std::vector<Scalar> checks;
    for (const Element& element : stored)
      std::ranges::copy(known_before_tiles(out, element, loops::Kind::Checked),
                        std::back_inserter(checks));
    load_shared_by_outers(out, checks);
    for (const Scalar check : checks) {
      if (!check->uses(Digits::kOuter)) out.value(check);
    }

    out.line("#pragma unroll 1");
    out.open("for (Index outer = first; outer < minimum<Index>(first + {}, {}); ++outer)",
             outers_per_block(), out.index(digits_.outer));
    out.line("__syncthreads();");
    for (const Element& element : loaded) {
      for (const Scalar load : element.transposed) out.value(load);
    }
    // The other loads wait for memory at the same time.
    for (const Element& element : stored) {
      const std::vector<Scalar> loads = known_before_tiles(out, element, loops::Kind::Load);
      for (const Scalar load : loads | std::views::take(kMostEarlyLoads)) out.value(load);
    }
    for (const Element& element : loaded) {
      for (const int i : sequence(transposed_.size()))
        out.line("tile{}{} = {};", i, element.place, out.value(element.transposed[i]));
    }
    out.line("__syncthreads();");
    for (const Element& element : stored) {
      for (const Scalar root : out.pool().roots_of(element.stores)) out.value(root);
    }
    for (const Element& element : stored) {
      for (const int i : sequence(stores_.size())) {
        if (!contains(turned_, i)) out.store(element.stores[i]);
      }
      for (const int i : turned_)
        out.line("turned{}{} = {};", i, element.place, out.value(element.stores[i].value));
    }
    if (!turned_.empty()) out.line("__syncthreads();");
    for (const Element& element : loaded) {
      for (const int i : turned_) {
        const Store& store = element.stores[i];
        out.line("if ({}) write({}, {}, turned{}{});", out.condition(store.guard),
                 out.buffer(store.buffer), out.index(store.offset), i, element.place);
      }
    }
    out.close();
    return close_kernel(job_, out, launch);
  }

 private:
  static constexpr int64_t kWarps = 8, kLeastExtent = 24;
  static constexpr int kMostTileBytes = 8;   ///< Of an element, in all tiles.
  static constexpr int kMostEarlyLoads = 3;  ///< Of an element. Each holds a register.
  /// With indices that all of the outer digit shares, a block looks them up once for so many.
  static constexpr int64_t kOutersPerLookup = 8;
  enum Variable : uint8_t { kAlongTile = Digits::kInner + 1, kAcrossTile, kWarp, kThread, kBlock };

  /// One of a thread's elements.
  struct Element {
    std::string place;  ///< Its subscripts in a tile.
    std::vector<Scalar> transposed;
    std::vector<Store> stores;
  };

  /// Those of this kind that the element's stores still need, and that read no tile.
  static std::vector<Scalar> known_before_tiles(Printer& out, const Element& element,
                                                loops::Kind kind) {
    std::vector<Scalar> found = out.missing(out.pool().roots_of(element.stores));
    std::erase_if(found, [&](Scalar scalar) {
      return scalar->kind != kind ||
             std::ranges::any_of(loops::in_order({&scalar, 1}),
                                 [&](Scalar under) { return contains(element.transposed, under); });
    });
    return found;
  }

  /// The loads under these that need no other, and are the same all along the outer digit.
  static void load_shared_by_outers(Printer& out, const std::vector<Scalar>& roots) {
    for (const Scalar load : out.missing(roots)) {
      if (load->kind == loops::Kind::Load && load->inputs.empty() && !load->uses(Digits::kOuter))
        out.value(load);
    }
  }

  static Expr extent_of(Expr variable) { return variable->operands[0]; }
  static int64_t side_for(Expr variable) {
    const int64_t extent = extent_of(variable).hint();
    return round_up(extent, 64) * 10 <= round_up(extent, 32) * 11 ? 64 : 32;
  }
  static Expr tiles_of(Expr variable) { return ceil_div(extent_of(variable), side_for(variable)); }

  int64_t outers_per_block() const {
    const auto checks =
        loops::all_of_kind(job_.module.pool.roots_of(stores_), loops::Kind::Checked);
    const auto is_shared = [](Scalar check) { return !check->uses(Digits::kOuter); };
    const int64_t threads =
        (digits_.outer * tiles_of(along_) * tiles_of(across_)).hint() * kWarps * 32;
    return std::ranges::any_of(checks, is_shared)
               ? std::clamp<int64_t>(threads / threads_to_fill(job_.target) / 2, 1,
                                     kOutersPerLookup)
               : 1;
  }

  /// Those past the edge repeat the last one, and store nothing.
  std::vector<Element> elements(bool lanes_go_along) const {
    const auto [by_lane, by_warp] =
        lanes_go_along ? std::pair(along_, across_) : std::pair(across_, along_);
    std::vector<Element> all;
    for (int64_t w = 0; w < side_for(by_warp); w += kWarps) {
      for (int64_t l = 0; l < side_for(by_lane); l += 32) {
        std::unordered_map<int64_t, Expr> values;
        Expr inside = 1;
        const auto place = [&](Expr variable, Expr offset) {
          const Expr tile =
              Expr::index(variable == along_ ? kAlongTile : kAcrossTile, tiles_of(variable));
          const Expr at = tile * side_for(variable) + offset;
          values[variable->value] = min(at, extent_of(variable) - 1);
          inside = inside * less(at, extent_of(variable));
        };
        place(by_lane, Expr::index(kThread, 32) + l);
        place(by_warp, Expr::index(kWarp, kWarps) + w);
        loops::Substitution placed(job_.module.pool, values);
        Element element{
            text(lanes_go_along ? "[warp + {0}][thread + {1}]" : "[thread + {1}][warp + {0}]", w,
                 l),
            mapped(transposed_, [&](Scalar load) { return placed(load); }),
            mapped(stores_, [&](const Store& store) { return placed(store); })};
        for (Store& store : element.stores) store.guard = store.guard * inside;
        all.push_back(std::move(element));
      }
    }
    return all;
  }

  Launch open(Printer& out) const {
    const Shape grid = {ceil_div(digits_.outer, outers_per_block()), tiles_of(across_),
                        tiles_of(along_)};
    const Indices block = unflatten(Expr::index(kBlock, element_count(grid)), grid);
    out.open("FLY_INLINE void run(const Params& p)");
    Digits::name_variables(out);
    out.name_variable(kBlock, "Index(blockIdx.x)");
    out.name_variable(kAcrossTile, "across");
    out.name_variable(kAlongTile, "along");
    out.name_variable(kWarp, "warp");
    out.name_variable(kThread, "thread");
    out.line("pdl_launch_dependents();");
    const auto declare = [&](std::string_view name, int i, Scalar held) {
      out.line("__shared__ {} {}{}[{}][{}];", register_type(held->dtype), name, i,
               side_for(across_), side_for(along_) + 1);  // Padded against bank conflicts.
    };
    for (const int i : sequence(transposed_.size())) declare("tile", i, transposed_[i]);
    for (const int i : turned_) declare("turned", i, stores_[i].value);
    out.line("const int warp = threadIdx.x / 32, thread = threadIdx.x % 32;");
    out.line("const Index first = {}, across = {}, along = {};",
             out.index(block[0] * outers_per_block()), out.index(block[1]), out.index(block[2]));
    out.line("pdl_wait();");
    return {.blocks = element_count(grid),
            .threads = kWarps * 32,
            .min_blocks_per_sm = 2,
            .tile = text("transposed through shared memory, in tiles of {}x{}", side_for(across_),
                         side_for(along_))};
  }

  Job job_;
  Digits digits_;
  Expr along_, across_;  ///< The digit in which the first store is contiguous, and the other.
  std::vector<Store> stores_;
  std::vector<Scalar> transposed_;
  std::vector<int> turned_;  ///< The stores that are contiguous across.
  int tile_bytes_ = 0;
};

}  // namespace

std::vector<Candidate> shared_transposition_candidates(const Job& job, double seconds) {
  const Shape periods = periods_of(job, Expr::index(loops::kRow, job.kernel.rows));
  for (size_t i = 0; i + 1 < periods.size(); ++i) {
    const SharedTransposition emitter(job, {job, periods[i], periods[i + 1]});
    if (emitter.applies()) return {{seconds, [=] { return emitter.generate(); }}};
  }
  return {};
}

}  // namespace flyback::codegen::cuda
