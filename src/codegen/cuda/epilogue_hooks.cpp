// The hooks that turn a run of accumulators into the kernel's outputs, and that load its other
// inputs ahead of time.
#include "base/util.h"
#include "codegen/cuda/hooks.h"
#include "codegen/cuda/lanes.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kRow;

/// The longest run that never crosses from one part into the next. It holds both of a part's GEMMs.
int64_t run_width(const Problem& problem, int64_t width) {
  for (const Problem::Span& span : problem.spans) width = std::max(width, std::ssize(span.ops));
  const auto divides_span = [&](const Problem::Span& span) {
    return divides(width, span.part->columns * std::ssize(span.ops));
  };
  while (!std::ranges::all_of(problem.spans, divides_span)) width /= 2;
  return width;
}

class EpilogueWriter {
 public:
  EpilogueWriter(Hooks& hooks, const EpilogueOptions& options)
      : hooks_(hooks),
        out_(hooks.out),
        takes_rounded_(options.takes_rounded),
        width_(run_width(hooks.problem, options.max_width)),
        row_values_(row_values(hooks.problem)) {
    for (const Problem::Span& span : hooks.problem.spans) add_part(span);
  }

  void write() {
    hooks_.constant("kEpilogueWidth", width_);
    out_.open("struct RowValues");
    for (size_t i = 0; i < row_values_.size(); ++i)
      out_.line("{} v{};", register_type(out_.module().buffers[row_values_[i]].dtype), i);
    if (!log_sum_exps(parts_[0]).empty()) out_.line("f32 log_sum_exp;");
    out_.close(";");
    write_inputs(/*uses_row=*/false);
    write_inputs(/*uses_row=*/true);
    out_.open(
        "static FLY_INLINE void epilogue(const Params& p, Index batch, Index row, Index run, "
        "const ColumnInputs& column_inputs, const ElementInputs& element_inputs, "
        "const RowValues& row_values, const AccRun<Acc, kEpilogueWidth>& acc)");
    for_each_part([&](Part& part) { write_stores(part); });
    out_.close();
  }

 private:
  /// A member of `ElementInputs` if it uses the row, and otherwise of `ColumnInputs`.
  struct Input {
    bool uses_row = false;
    std::string type;

    bool operator==(const Input&) const = default;
  };

  /// One span's stores, split into runs.
  struct Part {
    const Problem::Span& span;
    Lanes lanes;
    std::vector<Store> stores;
    std::vector<Scalar> roots = {}, from_prologue = {};
    /// Loads, and their places in `inputs_`.
    std::vector<std::pair<Scalar, size_t>> prefetched = {};
  };

  static std::vector<Scalar> log_sum_exps(const Part& part) {
    return loops::all_of_kind(part.roots, loops::Kind::LogSumExp);
  }

  void add_part(const Problem::Span& span) {
    const int64_t width = width_ / std::ssize(span.ops);
    const Runs runs(Expr::index(loops::kColumn, span.part->columns), width);
    Part& part =
        parts_.emplace_back(Part{.span = span,
                                 .lanes = Lanes(out_, width),
                                 .stores = split_into_runs(out_.pool(), span.part->stores, runs)});
    part.roots = out_.pool().roots_of(part.stores);
    // A run belongs to one part, so parts can share members, and with them registers.
    std::vector<Input> unused = inputs_;
    for (const Scalar load : part.lanes.independent_loads(part.roots)) {
      if (contains(row_values_, load->buffer())) {
        part.from_prologue.push_back(load);
        continue;
      }
      const Input wanted{.uses_row = load->uses(kRow), .type = part.lanes.pack_type(load)};
      const size_t place = std::ranges::find(unused, wanted) - unused.begin();
      if (place == inputs_.size()) inputs_.push_back(wanted);
      unused.resize(inputs_.size());
      unused[place] = {};
      part.prefetched.emplace_back(load, place);
    }
  }

  /// Writes a block for each part, in which `column` counts the part's own runs.
  void for_each_part(const std::function<void(Part&)>& body) {
    for (Part& part : parts_) {
      const std::string begin = out_.index(part.span.begin / width_);
      out_.open("{}", parts_.size() == 1 ? ""
                                         : text("if (run >= {} && run < {})", begin,
                                                out_.index(part.span.end() / width_)));
      out_.line("const Index column = run - {};", begin);
      body(part);
      out_.close();
    }
  }

  void write_inputs(bool uses_row) {
    const std::string_view type = uses_row ? "ElementInputs" : "ColumnInputs";
    out_.open("struct {}", type);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].uses_row == uses_row) out_.line("{} v{};", inputs_[i].type, i);
    }
    out_.close(";");
    out_.open("static FLY_INLINE {} load_{}_inputs(const Params& p, Index batch, {}Index run)",
              type, uses_row ? "element" : "column", uses_row ? "Index row, " : "");
    out_.line("{} inputs = {{}};", type);
    // Parts select an address for one load. A second into the same registers would wait for the
    // first, even if it is predicated off.
    std::vector<int> selected = sequence(parts_.size() > 1 ? inputs_.size() : 0);
    std::erase_if(selected, [&](int i) { return inputs_[i].uses_row != uses_row; });
    for (const int i : selected) out_.line("const void* from{} = nullptr;", i);
    for_each_part([&](Part& part) {
      for (const auto& [load, place] : part.prefetched) {
        if (inputs_[place].uses_row != uses_row) continue;
        if (const auto from = selected.empty() ? std::nullopt : part.lanes.address_of_pack(load)) {
          out_.line("from{} = {};", place, *from);
        } else {
          out_.line("inputs.v{} = {};", place, part.lanes.load_pack(load));
        }
      }
    });
    for (const int i : selected) out_.line("load_unless_null(inputs.v{0}, from{0});", i);
    out_.line("return inputs;");
    out_.close();
  }

  void write_stores(Part& part) {
    for (const auto& [load, place] : part.prefetched) {
      part.lanes.bind_pack(
          load, text("{}_inputs.v{}", inputs_[place].uses_row ? "element" : "column", place));
    }
    for (const Scalar load : part.from_prologue) {
      out_.bind(load, text("row_values.v{}",
                           std::ranges::find(row_values_, load->buffer()) - row_values_.begin()));
    }
    const std::vector<Scalar> ops = schedule::heavy_scalars(out_.module(), {.stores = part.stores});
    for (const Scalar each : log_sum_exps(part)) out_.bind(each, "row_values.log_sum_exp");
    const auto accumulator = [&](size_t i) {
      return ops.size() == 1 ? "acc[lane]" : text("acc[lane * 2 + {}]", i);
    };
    for (size_t i = 0; i < ops.size(); ++i) {
      out_.bind(takes_rounded_ ? first_rounding(out_.pool(), part.stores, ops[i]).rounded : ops[i],
                accumulator(i));
    }
    part.lanes.emit(part.roots, part.stores);
  }

  Hooks& hooks_;
  Printer& out_;
  bool takes_rounded_;
  int64_t width_;
  std::vector<BufferId> row_values_;
  std::vector<Input> inputs_;
  std::vector<Part> parts_;
};

}  // namespace

void write_epilogue(Hooks& hooks, const EpilogueOptions& options) {
  EpilogueWriter(hooks, options).write();
}

Rounding first_rounding(const loops::Pool& pool, const std::vector<Store>& stores, Scalar gemm) {
  const std::vector<Scalar> roots = pool.roots_of(stores), scalars = loops::in_order(roots);
  const auto only_user = [&](Scalar used) -> Scalar {
    const auto uses_it = [&](Scalar user) { return contains(user->inputs, used); };
    if (contains(roots, used) || std::ranges::count_if(scalars, uses_it) != 1) return nullptr;
    const Scalar user = *std::ranges::find_if(scalars, uses_it);
    return user->kind == loops::Kind::Apply ? user : nullptr;
  };
  if (gemm->dtype != DType::F32) return {};
  Scalar user = only_user(gemm), bias = nullptr;
  if (user != nullptr && user->op() == Op::Add && user->dtype == DType::F32) {
    bias = user->operands[user->operands[0] == gemm ? 1 : 0];
    if (bias->uses(kRow) || !loops::all_of_kind({&bias, 1}, loops::Kind::Gemm).empty()) return {};
    user = only_user(user);
  }
  if (user == nullptr || user->op() != Op::Cast || !is_half(user->dtype)) return {};
  return {.rounded = user, .bias = bias};
}

}  // namespace flyback::codegen::cuda
