// Elementwise work, reductions, scans and scatters on the CPU: a loop over rows, around vector
// loops.
#include "base/util.h"
#include "codegen/cpu/cpu.h"
#include "codegen/passes.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kRow;
using schedule::Kind;

/// Less work than this is not worth waking a thread for.
constexpr int64_t kElementsPerTask = 8192;
constexpr int64_t kLongestCarriedRow = 32768;

class RowsEmitter {
 public:
  explicit RowsEmitter(const Job& job)
      : job_(job),
        out_(job.module),
        stores_(job.kernel.parts[0].stores),
        rows_(job.kernel.rows),
        columns_(job.kernel.parts[0].columns) {}

  Generated generate() {
    if (job_.kernel.kind == Kind::Rows && columns_ == 1) fold_into_rows();
    const int64_t per_task = ceil_div(kElementsPerTask, std::max<int64_t>(columns_.hint(), 1));
    out_.open("FLY_INLINE void run(const Params& p, Index task)");
    out_.line("const Index end = minimum<Index>({}, (task + 1) * {});", out_.index(rows_),
              per_task);
    out_.open("for (Index row = task * {}; row < end; ++row)", per_task);
    if (job_.kernel.kind == Kind::Rows) {
      emit_passes();
    } else if (job_.kernel.kind == Kind::Rank) {
      emit_rank();
    } else {
      emit_in_order();
    }
    out_.close();
    out_.close();
    Generated generated = assemble(job_, out_, "cpu.h", entry_point(job_, "fly::run(p, task)"));
    generated.blocks = ceil_div(rows_, per_task);
    generated.tile = text("{} rows a task", per_task);
    return generated;
  }

 private:
  /// Elementwise work becomes rows with plain strides, or pieces of one long row.
  void fold_into_rows() {
    const Expr flat = Expr::index(kRow, rows_), total = rows_;
    columns_ = plain_run_length(out_.pool(), stores_, flat);
    const bool is_one_run =
        columns_ == total && (!total.is_constant() || total->value > kElementsPerTask);
    if (is_one_run) columns_ = kElementsPerTask;
    rows_ = exact_quotient(total, columns_).value_or(ceil_div(total, columns_));
    const Expr start = Expr::index(kRow, rows_) * columns_;
    if (is_one_run) limit_ = min(columns_, total - start);
    loops::Substitution folded(out_.pool(), kRow, start + Expr::index(kColumn, columns_));
    stores_ = mapped(stores_, [&](const Store& store) { return folded(store); });
  }

  void emit_passes() {
    const Expr column = Expr::index(kColumn, columns_);
    const Runs runs(column, limit_ ? columns_ : plain_run_length(out_.pool(), stores_, column));
    const Passes plan = plan_passes(out_.pool(), split_into_runs(out_.pool(), stores_, runs));
    for (const Pass& pass : plan.passes) emit_pass(pass, runs);
    for (const Store& store : plan.row_stores) out_.store(store);
  }

  void emit_pass(const Pass& pass, const Runs& runs) {
    out_.hoist(pass.roots, {kColumn, kLane});
    const std::string position = out_.index(runs.split(runs.whole));
    std::vector<std::string> totals, carriers;
    std::string pragma = "#pragma omp simd";
    bool is_vector = true;
    for (const Scalar reduction : pass.reductions) {
      const Accumulator total(reduction);
      const std::string& name = totals.emplace_back(out_.fresh("total"));
      out_.line("{} {} = {};", total.type, name, total.start);
      out_.line(
          "#pragma omp declare reduction(join_{} : {} : omp_out = {}(omp_out, omp_in)) "
          "initializer(omp_priv = {})",
          name, total.type,
          finds_index(total.combiner) ? total.join
                                      : std::string(name_of(joining_op(total.combiner))),
          total.start);
      pragma += text(" reduction(join_{0} : {0})", name);
      is_vector = is_vector && !finds_index(total.combiner);
    }
    const bool carries = columns_->high <= kLongestCarriedRow;
    for (const Scalar value : carries ? pass.carried : std::vector<Scalar>()) {
      out_.line("{} {}[{}];", register_type(value->dtype),
                carriers.emplace_back(out_.fresh("carried")), columns_->high);
    }

    out_.open("for (Index column = 0; column < {}; ++column)",
              out_.index(runs.run.is_constant() ? 1 : runs.run->operands[0]));
    out_.hoist(pass.roots, {kLane});
    out_.line("const Index lanes = {};", out_.index(limit_.value_or(runs.length)));
    if (is_vector) out_.line("{}", pragma);
    out_.open("for (Index lane = 0; lane < lanes; ++lane)");
    for (size_t i = 0; i < totals.size(); ++i) {
      out_.line("{}",
                Accumulator(pass.reductions[i])
                    .update(totals[i], out_.value(pass.reductions[i]->operands[0]), position));
    }
    for (size_t i = 0; i < carriers.size(); ++i)
      out_.line("{}[{}] = {};", carriers[i], position, out_.value(pass.carried[i]));
    for (const Scalar root : pass.roots) out_.value(root);  // Every load comes before any store.
    for (const Store& store : pass.stores) out_.store(store);
    out_.close();
    out_.close();

    for (size_t i = 0; i < totals.size(); ++i)
      out_.bind(pass.reductions[i], Accumulator(pass.reductions[i]).result(totals[i]));
    for (size_t i = 0; i < carriers.size(); ++i) {
      if (pass.carried[i]->uses(kLane))
        out_.bind(pass.carried[i], text("{}[{}]", carriers[i], position));
    }
  }

  /// A scan, or a scatter whose updates may meet.
  void emit_in_order() {
    const Store& store = stores_[0];
    const bool is_scan = job_.kernel.kind == Kind::Scan;
    if (is_scan)
      out_.line("{} running = {};", Accumulator(store.value).type, Accumulator(store.value).start);
    out_.open("for (Index column = 0; column < {}; ++column)", out_.index(columns_));
    if (is_scan) {
      out_.line("{}", Accumulator(store.value)
                          .update("running", out_.value(store.value->operands[0]), "column"));
      out_.bind(store.value, "running");
    }
    out_.store(store);
    out_.close();
  }

  void emit_rank() {
    const Scalar rank = stores_[0].value;
    const std::string_view key = register_type(rank->dtype);
    out_.open("const auto count_below = [&]({} bound)", key);
    out_.line("{} count = 0;", key);
    out_.line("#pragma omp simd reduction(+ : count)");
    out_.open("for (Index column = 0; column < {}; ++column)", out_.index(columns_));
    out_.line("count += {} < bound;", out_.value(rank->operands[0]));
    out_.close();
    out_.line("return count;");
    out_.close(";");
    out_.bind(rank, text("key_of_rank<{}>({}, count_below)", key, out_.index(rank->guard)));
    out_.store(stores_[0]);
  }

  const Job& job_;
  Printer out_;
  std::vector<Store> stores_;
  Expr rows_, columns_;
  std::optional<Expr> limit_;  ///< Where the row ends, if the last is short.
};

}  // namespace

Generated generate_rows(const Job& job) { return RowsEmitter(job).generate(); }

}  // namespace flyback::codegen::cpu
