#include "codegen/cuda/rows.h"

#include <bit>

#include "base/util.h"
#include "codegen/cuda/lanes.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;

/// A thread keeps its part of a row in registers between passes if that is at most this long.
constexpr int64_t kMaxHeldElements = 64;

class RowEmitter {
 public:
  RowEmitter(Printer& out, Expr columns, const RowTeam& team, const PrologueOutputs& outputs)
      : out_(out),
        team_(team),
        outputs_(outputs),
        runs_(Expr::index(kColumn, columns), team.width),
        run_count_(ceil_div(columns, team.width)),
        in_bounds_(
            symbolic::divides(team.width, columns) ? 1 : less(runs_.split(runs_.whole), columns)),
        lanes_(out, team.width) {
    if (run_count_->high <= kMaxHeldElements / team.width * team.threads)
      iterations_ = std::max<int64_t>(ceil_div(run_count_->high, team.threads), 1);
  }

  void emit(const std::vector<Store>& whole_stores) {
    const std::vector<Store> stores = within_row(split_into_runs(out_.pool(), whole_stores, runs_));
    const Passes plan = plan_passes(out_.pool(), stores);
    // Weights can be loaded before the PDL wait.
    const std::vector<Scalar> roots = out_.pool().roots_of(stores);
    preload(roots, true);
    out_.line("pdl_wait();");
    preload(roots, false);
    if (outputs_.a >= 0) out_.line("overlap();");
    for (const Pass& pass : plan.passes) emit_pass(pass);
    if (plan.row_stores.empty()) return;
    out_.open("if (thread == 0)");
    for (const Scalar root : out_.pool().roots_of(plan.row_stores)) out_.value(root);
    for (const Store& store : plan.row_stores) {
      const auto kept = std::ranges::find(outputs_.row_values, store.buffer);
      if (kept != outputs_.row_values.end())
        out_.line("row_values.v{} = {};", kept - outputs_.row_values.begin(),
                  out_.value(store.value));
    }
    out_.open("if (publishes)");
    for (const Store& store : plan.row_stores) out_.store(store);
    out_.close();
    out_.close();
  }

 private:
  /// The lanes past the end of the row load and store nothing.
  std::vector<Store> within_row(const std::vector<Store>& stores) const {
    if (in_bounds_ == 1) return stores;
    loops::Substitution guarded(out_.pool(), {});
    guarded.on_load = [&](Scalar load) {
      return out_.pool().make({load->kind, load->dtype, load->what, load->index,
                               load->guard * (varies_along_row(load) ? in_bounds_ : 1)});
    };
    return mapped(stores, [&](const Store& whole) {
      Store store = guarded(whole);
      if (store.offset.uses(symbolic::index_bit(kLane))) store.guard = store.guard * in_bounds_;
      return store;
    });
  }

  /// Opens the loop over this thread's runs. Returns the condition for a run to exist.
  std::string open_loop() {
    const std::string count = out_.index(run_count_);
    if (iterations_ == 0) {
      out_.line("#pragma unroll {}", team_.width >= 4 ? 2 : 4);
      out_.open("for (Index column = thread; column < {}; column += {})", count, team_.threads);
      return "";
    }
    out_.line("#pragma unroll");
    out_.open("for (int iteration = 0; iteration < {}; ++iteration)", iterations_);
    out_.line("const Index column = thread + iteration * {};", team_.threads);
    return run_count_ == iterations_ * team_.threads ? "" : "column < " + count;
  }

  bool is_shared_by_rows(Scalar load) const {
    return out_.module().elements_under(load) <= 64 * runs_.whole->operands[0].hint();
  }

  void preload(const std::vector<Scalar>& roots, bool read_only) {
    std::vector<Scalar> loads = lanes_.independent_loads(roots);
    std::erase_if(loads, [&](Scalar load) {
      return !varies_along_row(load) || (team_.needs_occupancy && is_shared_by_rows(load)) ||
             out_.module().is_read_only(load->buffer()) != read_only;
    });
    if (iterations_ == 0 || loads.empty()) return;
    const auto names = mapped(loads, [&](Scalar load) {
      const std::string name = out_.fresh("in");
      out_.line("{} {}[{}];", lanes_.pack_type(load), name, iterations_);
      return name + "[iteration]";
    });
    const std::string exists = open_loop();
    for (size_t i = 0; i < loads.size(); ++i)
      out_.line("{} = {};", names[i], lanes_.load_pack(loads[i], exists));
    out_.close();
    for (size_t i = 0; i < loads.size(); ++i) lanes_.bind_pack(loads[i], names[i]);
  }

  /// The guard of the pass's only store, if it depends on data and lets a whole run be skipped.
  Expr guard_from_data(const Pass& pass) const {
    if (pass.stores.size() != 1) return 1;
    const Expr guard = pass.stores[0].guard;
    const bool applies = guard.uses(symbolic::index_bit(loops::kFirstChecked)) &&
                         !guard.uses(symbolic::index_bit(kLane)) &&
                         std::ranges::none_of(out_.pool().checks_in(guard),
                                              [](Scalar check) { return check->uses(kLane); });
    return applies ? guard : 1;
  }

  void emit_pass(const Pass& pass) {
    out_.hoist(pass.roots, {kColumn, kLane});
    std::vector<Scalar> carried = iterations_ > 0 ? pass.carried : std::vector<Scalar>();
    std::erase_if(carried, [&](Scalar value) { return team_.width > 1 && !value->uses(kLane); });
    const auto carriers = mapped(carried, [&](Scalar value) {
      const std::string name = out_.fresh("carried");
      out_.line("{} {}[{}][{}];", register_type(value->dtype), name, iterations_, team_.width);
      return name + (team_.width > 1 ? "[iteration][lane]" : "[iteration][0]");
    });
    const auto totals = mapped(pass.reductions, [&](Scalar reduction) {
      const std::string name = out_.fresh("total");
      out_.line("{} {} = {};", Accumulator(reduction).type, name, Accumulator(reduction).start);
      return name;
    });
    const auto operand = std::ranges::find(pass.stores, outputs_.a, &Store::buffer);
    const bool makes_a = operand != pass.stores.end();

    const std::string exists = open_loop(), position = out_.index(runs_.split(runs_.whole));
    if (!exists.empty()) out_.line("if (!({})) continue;", exists);
    if (const Expr guard = guard_from_data(pass); guard != 1)
      out_.line("if (!({})) continue;", out_.condition(guard));
    if (makes_a) out_.line("{} operand[{}];", register_type(operand->value->dtype), team_.width);
    lanes_.emit(pass.roots, pass.stores, "publishes", [&] {
      for (size_t i = 0; i < totals.size(); ++i) {
        const std::string element = out_.value(pass.reductions[i]->operands[0]);
        out_.line("{}{}", in_bounds_ == 1 ? "" : text("if ({}) ", out_.condition(in_bounds_)),
                  Accumulator(pass.reductions[i]).update(totals[i], element, position));
      }
      for (size_t i = 0; i < carried.size(); ++i)
        out_.line("{} = {};", carriers[i], out_.value(carried[i]));
      if (makes_a) out_.line("operand[lane] = {};", out_.unrounded(operand->value));
    });
    if (makes_a)
      out_.line("store_a(column * {}, pack<{}>(operand));", team_.width,
                stored_type(operand->value->dtype));
    out_.close();

    for (size_t i = 0; i < carried.size(); ++i) out_.bind(carried[i], carriers[i]);
    all_reduce(pass.reductions, totals);
  }

  /// All of a pass's reductions share one barrier.
  void all_reduce(const std::vector<Scalar>& reductions, const std::vector<std::string>& totals) {
    const auto each = [&](std::string_view phase) {
      for (size_t i = 0; i < totals.size() && team_.threads > 1; ++i) {
        const Accumulator total(reductions[i]);
        out_.line("{0} = AllReduce<{1}, {2}, {3}, {4}>::{5}({0}, {6});", totals[i], total.type,
                  team_.threads, team_.across_warps, reductions_ + i, phase, total.join);
      }
    };
    each("begin");
    if (!totals.empty() && team_.threads > (team_.across_warps ? 1 : 32)) {
      out_.line("__syncthreads();");
      each("end");
    }
    reductions_ += totals.size();
    for (size_t i = 0; i < totals.size(); ++i)
      out_.bind(reductions[i], Accumulator(reductions[i]).result(totals[i]));
  }

  Printer& out_;
  RowTeam team_;
  const PrologueOutputs& outputs_;
  Runs runs_;
  Expr run_count_, in_bounds_;
  Lanes lanes_;
  int64_t iterations_ = 0;  ///< How many runs a thread holds in registers, or 0 if it loops.
  size_t reductions_ = 0;   ///< So far. Each has shared memory of its own.
};

}  // namespace

void emit_row(Printer& out, const std::vector<Store>& stores, Expr columns, const RowTeam& team,
              const PrologueOutputs& outputs) {
  RowEmitter(out, columns, team, outputs).emit(stores);
}

int64_t round_up_team(int64_t threads) {
  return threads > 32
             ? round_up(threads, 32)
             : static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(threads, 1)));
}

}  // namespace flyback::codegen::cuda
