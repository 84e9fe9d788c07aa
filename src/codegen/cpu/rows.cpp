// Elementwise work and reductions on the CPU: loops over rows and columns, of which the one that
// walks memory in order is vectorized.
#include <bit>

#include "base/util.h"
#include "codegen/cpu/gathers.h"
#include "codegen/cpu/light.h"
#include "codegen/cpu/spans.h"
#include "codegen/digits.h"
#include "codegen/passes.h"
#include "select/select.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kRow;

/// The most elements of a value that stay on the stack from one pass to the next.
constexpr int64_t kMaxCarried = 32768;
constexpr int64_t kMaxUnrolledColumns = 15, kMaxInterleaved = 4;
constexpr int64_t kWidestTail = 16, kSummedBlock = 64;
/// GCC sizes all of a loop's vectors by its narrowest type, which should fill this much.
constexpr int64_t kLeastTailBytes = 16, kLeastPieceBytes = 64;
/// In elementwise work on a longer run, the remainder costs too little to be worth more code.
constexpr int64_t kLongestRunWithTail = 512;

/// A reduction's `LaneReducer` or `LaneArgReducer`.
class Reducer {
 public:
  Reducer(Printer& out, Scalar reduction, int64_t lanes)
      : reduction_(reduction), name_(out.fresh("reducer")) {
    const DType dtype = reduction->operands[0]->dtype;
    const Combiner combiner = reduction->combiner();
    const std::string_view type = register_type(holds_bytes() ? DType::U8 : dtype);
    out.line("{}{}, {}> {}{{{}}};",
             finds() ? text("LaneArgReducer<{}, ", combiner == Combiner::ArgMax) : "LaneReducer<",
             type, lanes, name_, literal(neutral(combiner, dtype), dtype));
  }

  /// Where pieces overlap, it leaves out the slots below `repeated`. See `for_each_piece`.
  void add(Printer& out, const std::string& position, bool overlaps) const {
    std::string element = out.value(reduction_->operands[0]);
    if (finds()) return out.line("{}.update(slot, {}, {});", name_, element, position);
    const Accumulator accumulator(reduction_);
    if (holds_bytes()) element = text("u8({})", element);
    if (overlaps && accumulator.combiner != Combiner::Min && accumulator.combiner != Combiner::Max)
      element = text("i32(slot) < repeated ? {} : {}", accumulator.start, element);
    out.line("{}", accumulator.update(of_lane("slot"), element, position));
  }

  const std::string& name() const { return name_; }

  std::string of_lane(std::string_view lane) const {
    return text("{}{}.values[{}]", name_, finds() ? ".indices" : "", lane);
  }

  void bind_result(Printer& out, bool in_vectors) const {
    const std::string total = out.fresh("total");
    const std::string join = finds() ? ""
                                     : text("[](auto a, auto b) {{ return {}(a, b); }}",
                                            joining_op(reduction_->combiner()));
    out.line("const {} {} = {}.reduce<{}>({});", register_type(reduction_->dtype), total, name_,
             in_vectors, join);
    out.bind(reduction_, total);
  }

 private:
  bool finds() const { return finds_index(reduction_->combiner()); }
  /// GCC does not vectorize accumulators of `bool`.
  bool holds_bytes() const { return reduction_->dtype == DType::Bool; }

  Scalar reduction_;
  std::string name_;
};

/// The assertions that lanes make. Reporting a failure would keep their loop scalar, so the lanes
/// only note it, and it is reported after the loop.
class DeferredAsserts {
 public:
  DeferredAsserts(Printer& out, std::span<const Scalar> roots) : out_(out) {
    for (const Scalar step : out.missing(roots)) {
      if (!step->is(Op::Assert) || !step->uses(kLane)) continue;
      flags_.emplace_back(step, out.fresh("failed"));
      out.line("i32 {} = 0;", flags_.back().second);
    }
  }

  void check_lane() const {
    for (const auto& [assertion, failed] : flags_) {
      const std::string holds = out_.value(assertion->operands[0]);
      out_.line("{} |= {} == 0;", failed, holds);
      out_.bind(assertion, text("({} != 0)", holds));
    }
  }

  void report() const {
    for (const auto& [assertion, failed] : flags_) {
      out_.open("");
      out_.bind(assertion->operands[0], text("({} == 0)", failed));
      out_.value(assertion);
      out_.close();
    }
  }

 private:
  Printer& out_;
  std::vector<std::pair<Scalar, std::string>> flags_;
};

class RowsEmitter {
 public:
  explicit RowsEmitter(const Job& job)
      : job_(job),
        out_(job.module, DeviceKind::Cpu),
        stores_(job.kernel.parts[0].stores),
        rows_(job.kernel.rows),
        columns_(job.kernel.parts[0].columns) {}

  Generated generate() {
    if (is_worth_unrolling()) unroll_reduction();
    if (columns_ == 1) unroll_interleaving(), fold_into_rows(), block_transposition();
    if (!is_column_major()) {
      const TaskLoop tasks(out_, "row", rows_, columns_);
      const Span row{stores_, columns_};
      for (const Span& span :
           limit_ || spreads_ ? std::vector{row} : linear_spans(out_.pool(), row))
        emit_along(span.stores, span.columns);
      Generated generated = tasks.finish(job_);
      if (may_stay_scalar_ && (rows_ * columns_).hint() >= select::kLeastRemarkedElements)
        generated.remarks.emplace_back(
            "a loop may stay scalar, since it strides, gathers or divides integers");
      return generated;
    }
    const Runs runs(Expr::index(kRow, rows_), run_of_rows());
    const PieceLoop pieces(out_, runs, columns_);
    emit_across(runs);
    return pieces.finish(job_);
  }

 private:
  /// Whether it is one reduction, of rows too short to be worth a vector's horizontal sum.
  bool is_worth_unrolling() const {
    if (!columns_.is_constant() || columns_->value < 2 || columns_->value > kMaxUnrolledColumns ||
        is_column_major())
      return false;
    const std::vector<Pass> passes = plan_passes(out_.pool(), stores_).passes;
    return passes.size() == 1 && passes[0].stores.empty() && passes[0].reductions.size() == 1 &&
           !finds_index(passes[0].reductions[0]->combiner());
  }

  /// Spells it out, which leaves elementwise work that is vectorized across the rows.
  void unroll_reduction() {
    const Scalar reduction = plan_passes(out_.pool(), stores_).passes[0].reductions[0];
    Scalar total = nullptr;
    for (const int column : sequence(columns_->value)) {
      const Scalar element =
          loops::Substitution(out_.pool(), kColumn, column)(reduction->operands[0]);
      total = total == nullptr ? element
                               : out_.pool().apply(joining_op(reduction->combiner()),
                                                   reduction->dtype, {total, element});
    }
    loops::Substitution spelled(out_.pool(), {});
    spelled.bind(reduction, total);
    stores_ = mapped(stores_, [&](const Store& store) { return spelled(store); });
    columns_ = 1;
  }

  /// Where addresses repeat every few elements, as for complex numbers or interleaved RoPE, a lane
  /// takes all of those. Its loads then have plain strides, and no masks.
  void unroll_interleaving() {
    const Expr period = periods_of(job_, Expr::index(kRow, rows_)).front();
    if (job_.kernel.parts[0].columns != 1 || period == rows_ || !period.is_constant() ||
        period->value > kMaxInterleaved)
      return;
    rows_ = exact_quotient(rows_, period).value();
    std::vector<Store> each;
    for (const int phase : sequence(period->value)) {
      loops::Substitution at(out_.pool(), kRow, Expr::index(kRow, rows_) * period + phase);
      for (const Store& store : stores_) each.push_back(at(store));
    }
    stores_ = each, is_interleaved_ = true;
  }

  /// Lanes whose loads lie a large power of two apart evict each other from the cache, before the
  /// next row reads their neighbours. So a few lanes go through several rows before the next do.
  void block_transposition() {
    constexpr int64_t kBlockRows = 16, kBlockLanes = 8, kConflictBytes = 512;
    const Expr row = Expr::index(kRow, rows_), column = Expr::index(kColumn, columns_);
    if (limit_ || spreads_ || row.is_constant() || columns_.hint() <= kBlockLanes ||
        !divides(kBlockLanes, columns_) || !divides(kBlockRows, rows_))
      return;
    const auto conflicts = [&](Scalar load) {
      const Expr first = replaced(load->index, column, 0),
                 stride = replaced(load->index, column, 1) - first;
      return stride != 0 && stride->indices == 0 &&
             replaced(first, row, 1) - replaced(first, row, 0) == 1 &&
             stride.hint() * bytes_of(load->dtype) % kConflictBytes == 0;
    };
    if (std::ranges::none_of(loops::all_of_kind(out_.pool().roots_of(stores_), loops::Kind::Load),
                             conflicts))
      return;
    const Shape blocks = {rows_ / kBlockRows, columns_ / kBlockLanes, kBlockRows};
    rows_ = element_count(blocks), columns_ = kBlockLanes;
    const Indices at = unflatten(Expr::index(kRow, rows_), blocks);
    loops::Substitution blocked(out_.pool(),
                                {{kRow, at[0] * kBlockRows + at[2]},
                                 {kColumn, at[1] * kBlockLanes + Expr::index(kColumn, columns_)}});
    stores_ = mapped(stores_, [&](const Store& store) { return blocked(store); });
  }

  /// Elementwise work becomes rows with plain strides, or pieces of one long row.
  void fold_into_rows() {
    const Expr flat = Expr::index(kRow, rows_), total = rows_;
    columns_ = plain_run_length(out_.pool(), stores_, flat);
    // Runs too short for a vector, as GroupNorm's groups can be, give way to the next longer ones.
    for (const Expr period : periods_of(job_, flat)) {
      if (is_interleaved_ || columns_.hint() >= kLeastVector || !period.is_constant() ||
          period->value > kElementsPerTask || period->value < 2 * kLeastVector ||
          !repeats_in_runs(period))
        continue;
      columns_ = period, spreads_ = true;
    }
    const bool is_one_run =
        columns_ == total && (!total.is_constant() || total->value > kElementsPerTask);
    if (is_one_run) columns_ = kElementsPerTask;
    rows_ = exact_quotient(total, columns_).value_or(ceil_div(total, columns_));
    const Expr start = Expr::index(kRow, rows_) * columns_;
    if (is_one_run) limit_ = min(columns_, total - start);
    loops::Substitution folded(out_.pool(), kRow, start + Expr::index(kColumn, columns_));
    stores_ = mapped(stores_, [&](const Store& store) { return folded(store); });
  }

  /// Whether all that divides the rows more finely than `period` is loads that neighbours share.
  bool repeats_in_runs(Expr period) const {
    const Runs runs(Expr::index(kRow, rows_), period);
    const auto is_plain = [&](Expr index) {
      return !(runs.split(index) - runs.lane).uses(symbolic::index_bit(kLane));
    };
    return std::ranges::all_of(stores_,
                               [&](const Store& store) { return is_plain(store.offset); }) &&
           std::ranges::all_of(
               loops::all_of_kind(out_.pool().roots_of(stores_), loops::Kind::Load),
               [&](Scalar load) {
                 return load->inputs.empty() &&
                        (is_plain(load->index) || slope(runs.split(load->index), runs.lane) < 1);
               });
  }

  /// Copies each load that neighbouring lanes share into an array with an element for each lane.
  void spread_shared_loads(const std::vector<Scalar>& roots) {
    for (const Scalar load : out_.missing(roots)) {
      const Expr start = load->index - Expr::index(kLane, columns_);
      if (load->kind != loops::Kind::Load || !start.uses(symbolic::index_bit(kLane))) continue;
      const std::string name = out_.fresh("spread");
      out_.line("{} {}[{}];", register_type(load->dtype), name, columns_);
      out_.line("#pragma GCC unroll 32");
      out_.open("for (Index lane = 0; lane < {}; ++lane)", columns_);
      out_.line("{}[lane] = {};", name, out_.value(load));
      out_.close();
      out_.bind(load, name + "[lane]");
    }
  }

  /// GCC has no masked broadcast. So an element that all lanes share is loaded before their loop,
  /// if it exists whatever the guard says.
  void hoist_guarded_broadcasts(const std::vector<Scalar>& roots) {
    for (const Scalar load : out_.missing(roots)) {
      if (load->kind != loops::Kind::Load || load->guard == 1 || !load->inputs.empty() ||
          load->index.uses(symbolic::index_bit(kLane)) || non_negative(load->index) != 1 ||
          less(load->index, job_.module.buffers[load->buffer()].elements) != 1)
        continue;
      const std::string shared =
          out_.value(out_.pool().make({load->kind, load->dtype, load->buffer(), load->index}));
      out_.bind(load, text("({} ? {} : {})", out_.condition(load->guard), shared,
                           literal(0, load->dtype)));
    }
  }

  Expr run_of_rows() const {
    return plain_run_length(out_.pool(), stores_, Expr::index(kRow, rows_));
  }

  /// Whether it is a reduction whose neighbouring rows, rather than columns, lie together.
  bool is_column_major() const {
    const std::vector<Scalar> roots = out_.pool().roots_of(stores_);
    if (rows_ == 1 || columns_ == 1 || loops::all_of_kind(roots, loops::Kind::Reduce).empty() ||
        run_of_rows().hint() < 8)
      return false;
    const Runs of_rows(Expr::index(kRow, rows_), run_of_rows());
    const Expr column = Expr::index(kColumn, columns_);
    const Runs of_columns(column, plain_run_length(out_.pool(), stores_, column));
    const auto is_unit = [](const Runs& runs, Expr index) {
      return !(runs.split(index) - runs.lane).uses(symbolic::index_bit(kLane));
    };
    int votes = 0;
    for (const Scalar load : loops::all_of_kind(roots, loops::Kind::Load)) {
      if (!load->uses(kRow) || !load->uses(kColumn)) continue;
      // A short run of gathered taps would not fill a vector along the row.
      if (!load->inputs.empty() && !columns_.is_constant() &&
          columns_.hint() <= kMaxUnrolledColumns)
        return true;
      const auto moves = [&](Expr index) {
        return of_rows.split(index).uses(symbolic::index_bit(kLane));
      };
      if (load->inputs.empty() && !moves(load->index)) continue;  // Either way it is cheap.
      const bool is_along = of_columns.length.hint() >= 8 && is_unit(of_columns, load->index);
      votes += is_along ? -1 : is_unit(of_rows, load->index) ? 1 : 0;
    }
    return votes > 0;
  }

  /// Declares an array for each value that a later pass needs, if the rows are short enough.
  std::vector<std::string> declare_carriers(const Pass& pass, int64_t lanes) {
    if (columns_->high > kMaxCarried / lanes) return {};
    return mapped(pass.carried, [&](Scalar value) {
      const std::string name = out_.fresh("carried");
      out_.line("{} {}[{}];", register_type(value->dtype), name, columns_->high * lanes);
      return name;
    });
  }

  void hoist_divisions(const Pass& pass) {
    for (const Scalar scalar : out_.missing(pass.roots))
      out_.hoist_divisions(scalar->index, kLane), out_.hoist_divisions(scalar->guard, kLane);
    for (const Store& store : pass.stores)
      out_.hoist_divisions(store.offset, kLane), out_.hoist_divisions(store.guard, kLane);
  }

  /// One element of a pass, which is at the column `position` and at `place` in the carriers.
  void emit_element(const Pass& pass, const std::vector<Reducer>& reducers,
                    const std::vector<std::string>& carriers, const std::string& position,
                    const std::string& place, bool overlaps = false) {
    branch_around_gathers(out_, pass.roots);
    for (const Reducer& each : reducers) each.add(out_, position, overlaps);
    for (size_t i = 0; i < carriers.size(); ++i)
      out_.line("{}[{}] = {};", carriers[i], place, out_.value(pass.carried[i]));
    for (const Scalar root : pass.roots) out_.value(root);  // Every load comes before any store.
    for (const Store& store : pass.stores) out_.store(store);
  }

  /// Of the elements that the kernel loads or stores, and at most a float's.
  int64_t narrowest_bytes() const {
    std::vector<BufferId> buffers = job_.module.buffers_read(stores_);
    for (const Store& store : stores_) buffers.push_back(store.buffer);
    int64_t bytes = sizeof(float);
    for (const BufferId buffer : buffers) {
      if (buffer >= 0)
        bytes = std::min<int64_t>(bytes, bytes_of(job_.module.buffers[buffer].dtype));
    }
    return bytes;
  }

  /// Whether each load and store of a pass is one vector, or one element for all lanes, and no
  /// integers are divided.
  bool is_vectorizable(const Pass& pass, Expr lane) const {
    const auto is_plain = [&](Expr index) {
      return !index.uses(lane->indices) || !(index - lane).uses(lane->indices);
    };
    const auto has_vector_form = [&](Scalar step) {
      if (step->kind == loops::Kind::Load) return is_plain(step->index);
      if (step->kind != loops::Kind::Apply) return step->kind != loops::Kind::Checked;
      return is_float(step->dtype) || traits(step->op()).cost < traits(Op::Div).cost;
    };
    return std::ranges::all_of(pass.stores, is_plain, &Store::offset) &&
           std::ranges::all_of(out_.missing(pass.roots), has_vector_form);
  }

  /// The width of the overlapping vectors that end a run, in place of a scalar remainder loop. It
  /// is 0 if there is no remainder, or if doing an element twice would be wrong or slow.
  int64_t tail_width(const Pass& pass, Expr length) const {
    const int64_t width = std::bit_floor<uint64_t>(std::min(length.hint(), kWidestTail));
    const bool pays =
        pass.reductions.empty() ? length.hint() <= kLongestRunWithTail : width >= kLeastVector;
    const bool is_needed =
        pays && width * narrowest_bytes() >= kLeastTailBytes && !divides(width, length);
    return is_needed && !limit_ && !updates_in_place(job_) ? width : 0;
  }

  /// The lanes are columns of one row.
  void emit_along(const std::vector<Store>& stores, Expr columns) {
    const Expr column = Expr::index(kColumn, columns);
    const Runs runs(column,
                    limit_ || spreads_ ? columns : plain_run_length(out_.pool(), stores, column));
    const Passes plan = plan_passes(out_.pool(), split_into_runs(out_.pool(), stores, runs));
    const int64_t typical = std::max(runs.length.hint(), kLeastPieceBytes / narrowest_bytes()),
                  most = std::min(runs.length->high, typical),
                  slots = std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, kLanes));
    const std::string position = out_.index(runs.split(runs.whole));
    for (const Pass& pass : plan.passes) {
      out_.hoist(pass.roots, {kColumn, kLane});
      const auto reducers =
          mapped(pass.reductions, [&](Scalar each) { return Reducer(out_, each, slots); });
      const std::vector<std::string> carriers = declare_carriers(pass, 1);
      out_.open("for (Index column = 0; column < {}; ++column)",
                out_.index(runs.run.is_constant() ? 1 : runs.run->operands[0]));
      hoist_divisions(pass);
      out_.hoist(pass.roots, {kLane});
      hoist_padding(out_, pass.roots, runs.length);
      hoist_guarded_broadcasts(pass.roots);
      if (spreads_) spread_shared_loads(pass.roots);
      out_.line("const Index lanes = {};", out_.index(limit_.value_or(runs.length)));
      const bool is_vectorized = is_vectorizable(pass, runs.lane);
      may_stay_scalar_ |= !is_vectorized && !is_interleaved_;
      const int64_t tail = is_vectorized ? tail_width(pass, runs.length) : 0;
      const std::vector<Scalar> gathers =
          slots >= kLeastVector ? gathers_worth_a_loop(out_, pass.roots) : std::vector<Scalar>();
      const bool has_pieces = !reducers.empty() || tail > 0 || !gathers.empty();
      const DeferredAsserts asserts(out_, pass.roots);
      if (has_pieces) {
        out_.open(
            "for_each_piece<{}, {}>(lanes, [&](Index first, auto slots, i32 repeated) "
            "FLY_INLINE_LAMBDA",
            slots, tail);
        gather_piece(out_, gathers, slots);
        open_slots(out_, pass.roots);
      } else {
        open_lanes(out_, pass.roots, "lane", "lanes");
      }
      asserts.check_lane();
      emit_element(pass, reducers, carriers, position, position, tail > 0);
      out_.close();
      if (has_pieces) out_.close(");");
      asserts.report();
      out_.close();

      const bool in_vectors =
          tail > 0 || slots == kLanes || (is_vectorized && divides(kLeastVector, runs.length));
      for (const Reducer& each : reducers) each.bind_result(out_, in_vectors);
      for (size_t i = 0; i < carriers.size(); ++i) {
        if (pass.carried[i]->uses(kLane))
          out_.bind(pass.carried[i], text("{}[{}]", carriers[i], position));
      }
    }
    for (const Store& store : plan.row_stores) out_.store(store);
  }

  /// Down a long column, one float32 sum would lose far more than eager's cascade does. So it is
  /// moved into a float64 one after each block. Returns that one's name, or nothing.
  std::string declare_wide_totals(Scalar reduction) {
    if (reduction->combiner() != Combiner::Sum || reduction->dtype != DType::F32 ||
        columns_->high <= 2 * kSummedBlock)
      return {};
    const std::string name = out_.fresh("totals");
    out_.line("LaneReducer<f64, {}> {}{{0}};", kLanes, name);
    return name;
  }

  /// The lanes are rows, which go through the columns together.
  void emit_across(const Runs& runs) {
    // Passes are planned while rows are whole, since `kLane` there means a column.
    Passes plan = plan_passes(out_.pool(), stores_);
    loops::Substitution split(out_.pool(), kRow, runs.split(runs.whole));
    const auto split_all = [&](auto& items) {
      for (auto& item : items) item = split(item);
    };
    const std::string place = text("column * {} + slot", kLanes);
    for (Pass& pass : plan.passes) {
      split_all(pass.reductions), split_all(pass.stores), split_all(pass.roots),
          split_all(pass.carried);
      const auto reducers =
          mapped(pass.reductions, [&](Scalar each) { return Reducer(out_, each, kLanes); });
      const auto totals =
          mapped(pass.reductions, [&](Scalar each) { return declare_wide_totals(each); });
      const std::vector<std::string> carriers = declare_carriers(pass, kLanes);
      out_.line("#pragma GCC unroll 1");
      out_.open("for (Index column = 0; column < {}; ++column)", out_.index(columns_));
      hoist_divisions(pass);
      open_slots(out_);
      emit_element(pass, reducers, carriers, "column", place);
      out_.close();
      for (const int i : sequence(reducers.size())) {
        if (!totals[i].empty())
          out_.line("if (({} - 1 - column) % {} == 0) {}.take({});", out_.index(columns_),
                    kSummedBlock, totals[i], reducers[i].name());
      }
      out_.close();
      for (size_t i = 0; i < reducers.size(); ++i)
        out_.bind(pass.reductions[i], totals[i].empty() ? reducers[i].of_lane("slot")
                                                        : text("f32({}.values[slot])", totals[i]));
      for (size_t i = 0; i < carriers.size(); ++i)
        out_.bind(pass.carried[i], text("{}[{}]", carriers[i], place));
    }
    if (plan.row_stores.empty()) return;
    split_all(plan.row_stores);
    open_slots(out_);
    for (const Store& store : plan.row_stores) out_.store(store);
    out_.close();
  }

  const Job& job_;
  Printer out_;
  std::vector<Store> stores_;
  Expr rows_, columns_;
  std::optional<Expr> limit_;  ///< Where the row ends, if the last is short.
  bool spreads_ = false, is_interleaved_ = false, may_stay_scalar_ = false;
};

}  // namespace

Generated generate_rows(const Job& job) { return RowsEmitter(job).generate(); }

}  // namespace flyback::codegen::cpu
