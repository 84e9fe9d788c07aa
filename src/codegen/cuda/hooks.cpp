#include "codegen/cuda/hooks.h"

#include "base/util.h"
#include "codegen/cuda/lanes.h"
#include "codegen/passes.h"

namespace flyback::codegen::cuda {
namespace {

using loops::kColumn;
using loops::kDepth;
using loops::kKey;
using loops::kRow;

int64_t per_run(Scalar value) { return kVectorBytes / bytes_of(value->dtype); }

bool is_copyable(const loops::Module& module, Scalar value, Expr inner) {
  if (value->kind != loops::Kind::Load || !value->inputs.empty() || inner.is_constant() ||
      is_by_value(module, value->buffer()))
    return false;
  const Runs runs(inner, per_run(value));
  return runs.is_vector(value->index) && runs.is_uniform(value->guard);
}

Scalar in_runs(loops::Pool& pool, Scalar value, const Runs& runs) {
  return split_into_runs(pool, {{.value = value}}, runs)[0].value;
}

/// `value` for the lanes of one run of 16 bytes along `inner`. It is zero past the end.
Scalar run_of(loops::Pool& pool, Scalar value, Expr inner) {
  const Runs runs(inner, per_run(value));
  const Expr extent = inner.is_constant() ? 1 : inner->operands[0],
             position = runs.run * runs.length + runs.lane;
  const Expr inside = divides(runs.length, extent) ? 1 : less(position, extent);
  const Scalar lanes = loops::Substitution(
      pool, std::unordered_map<int64_t, Expr>{{inner.is_constant() ? -1 : inner->value, position}},
      inside)(value);
  if (lanes->kind == loops::Kind::Load) return lanes;
  return pool.apply(Op::Select, value->dtype,
                    {pool.formula(inside, DType::Bool), lanes, pool.constant(0, value->dtype)});
}

}  // namespace

Expr depth_variable(Scalar product, size_t operand) {
  return Expr::index(kDepth, operand == 1 ? schedule::stored_depth(product) : product->index);
}

Heavy::Heavy(const Job& job) : job(job), rows(job.kernel.rows) {
  for (const schedule::Part& part : job.kernel.parts) {
    spans.push_back({&part, heavy_scalars(job.module, part), columns});
    columns = columns + part.columns * std::ssize(spans.back().products);
  }
  first = spans[0].products[0];
  element = first->operands[0]->dtype;
  depth = first->index;
}

OperandPath Heavy::path(size_t operand, bool may_be_transposed) const {
  const Scalar value = first->operands[operand];
  if (is_copyable(job.module, value, depth_variable(first, operand))) return OperandPath::Copy;
  const bool is_alone = operand == 0 || (spans.size() == 1 && spans[0].products.size() == 1);
  const Expr across = operand == 0 ? Expr::index(kRow, rows) : Expr::index(kColumn, columns);
  const bool transposes = may_be_transposed && is_alone && is_half(value->dtype) &&
                          is_copyable(job.module, value, across);
  return transposes ? OperandPath::TransposedCopy : OperandPath::Gather;
}

bool Heavy::is_constant_from(size_t operand) const {
  return std::ranges::all_of(spans, [&](const Span& span) {
    return std::ranges::all_of(span.products, [&](Scalar product) {
      return std::ranges::all_of(
          loops::in_order(std::span(product->operands).subspan(operand)), [&](Scalar scalar) {
            return scalar->kind == loops::Kind::Load ? job.module.is_read_only(scalar->buffer())
                                                     : scalar->kind != loops::Kind::Checked;
          });
    });
  });
}

bool Heavy::is_always(size_t operand, double number) const {
  if (operand >= first->operands.size()) return true;
  const Scalar value = first->operands[operand];
  return value->kind == loops::Kind::Constant && as_real(value->number()) == number;
}

bool Heavy::has_wide_scales() const {
  return first->operands.size() > 3 && first->operands[3]->dtype != first->operands[2]->dtype;
}

int64_t Heavy::factor_groups() const {
  if (first->operands.size() == 2) return 0;
  std::vector<Scalar> factors;
  for (const Span& span : spans) {
    for (const Scalar product : span.products)
      factors.insert(factors.end(), product->operands.begin() + 2, product->operands.end());
  }
  const std::vector<Scalar> scalars = loops::in_order(factors);
  const int64_t count = depth->value / graph::kCodeRun;
  for (const int64_t length : {count, int64_t{16}, int64_t{8}, int64_t{4}, int64_t{2}}) {
    const Runs runs(Expr::index(kKey, count), length);
    if (count % length == 0 &&
        std::ranges::all_of(scalars, [&](Scalar s) { return runs.is_uniform(s->index); }))
      return count / length;
  }
  return count;
}

Hooks::Hooks(const Heavy& heavy) : out(heavy.job.module, DeviceKind::Cuda), heavy_(heavy) {
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("using Element = {};", stored_type(heavy.element));
  out.line("using Sum = {};", register_type(heavy.first->dtype));
  size("rows", heavy.rows);
  size("columns", heavy.columns);
  size("depth", heavy.depth);
  size("batches", heavy.job.kernel.batches);
}

void Hooks::size(std::string_view name, Expr value) {
  out.line("static FLY_INLINE Index {}(const Params& p) {{ return {}; }}", name, out.index(value));
}

void Hooks::operand(std::string_view name, Scalar value, int outer, Expr inner, bool transposed) {
  const int64_t width = per_run(value);
  const bool copies = is_copyable(out.module(), value, inner);
  const Runs runs(inner, width);
  const Expr extent = inner.is_constant() ? 1 : inner->operands[0];
  out.open("struct {}", name);
  out.name_variable(outer, "outer");
  if (!inner.is_constant()) out.name_variable(static_cast<int>(inner->value), "run");
  constant("kTransposed", transposed);
  constant("kCopies", copies);
  constant("kConstant", name == "Right" && heavy_.is_constant_from(1));
  if (copies) {
    const Scalar load = in_runs(out.pool(), value, runs);
    const Expr bytes = min(extent - runs.run * width, width) * bytes_of(value->dtype);
    out.open(
        "static FLY_INLINE Source source(const Params& p, Index batch, Index outer, Index run)");
    const std::string from = out.buffer(load->buffer()), start = out.index(load->index - runs.lane);
    const std::string count = out.index(divides(width, extent) ? kVectorBytes : bytes);
    out.line("return {{{} + ({}), int({})}};", from, start,
             load->guard == 1 ? count : text("{} ? {} : 0", out.condition(load->guard), count));
    out.close();
  }
  out.open(
      "static FLY_INLINE Pack<{}, {}> gather(const Params& p, Index batch, Index outer, Index run)",
      stored_type(value->dtype), width);
  out.line("return {};", Lanes(out, width).gather(run_of(out.pool(), value, inner)));
  out.close();
  out.close(";");
}

void Hooks::depths() {
  out.open("static FLY_INLINE Depths depths(const Params& p, Index batch, Index row)");
  const std::string whole = out.index(heavy_.depth);
  if (heavy_.is_banded()) {
    const std::string first = out.value(heavy_.first->operands[2]),
                      end = out.value(heavy_.first->operands[3]);
    out.line("return band<{}>({}, {}, {});", graph::kBand, first, end, whole);
  } else {
    out.line("return {{0, {}}};", whole);
  }
  out.close();
}

void Hooks::left(OperandPath path) {
  const Scalar value = heavy_.first->operands[0];
  if (!heavy_.job.kernel.prologue.empty()) {
    out.line("struct Left {{ static constexpr bool kTransposed = false; }};");
  } else if (path == OperandPath::TransposedCopy) {
    operand("Left", value, kDepth, Expr::index(kRow, heavy_.rows), true);
  } else {
    operand("Left", value, kRow, depth_variable(heavy_.first, 0));
  }
}

std::vector<Hooks::Alternative> Hooks::open_alternatives() {
  std::vector<Alternative> alternatives;
  for (const Heavy::Span& span : heavy_.spans) {
    const auto count = std::ssize(span.products);
    const std::string own = out.fresh("column"), first = out.index(span.first);
    out.line("const Index {} = quotient(outer - {}, {});", own, first, count);
    for (const int turn : sequence(count)) {
      const std::string in_span =
          text("outer < {}", out.index(span.first + span.part->columns * count));
      alternatives.push_back({span.products[turn],
                              turn + 1 < count ? text("{} && outer % 2 == 0", in_span) : in_span,
                              own});
    }
  }
  return alternatives;
}

std::string Hooks::chosen_address(const std::vector<Alternative>& alternatives,
                                  const std::vector<Scalar>& loads) {
  // What is the same for all stays outside the choice, which a loop over the depth then makes once.
  const auto at_start = [](Expr offset) {
    return substitute(offset, [](Expr leaf) {
      return leaf->kind == symbolic::Kind::Index && leaf->value > kColumn ? 0 : leaf;
    });
  };
  Expr shared = loads[0]->index - at_start(loads[0]->index);
  if (shared.uses(symbolic::index_bit(kColumn)) || std::ranges::any_of(loads, [&](Scalar load) {
        return load->index - at_start(load->index) != shared;
      }))
    shared = 0;
  const Expr lane = loads[0]->uses(kLane) ? Expr::index(kLane, per_run(loads[0])) : 0;
  std::string choice;
  for (size_t i = 0; i < loads.size(); ++i) {
    out.name_variable(kColumn, alternatives[i].column);
    const std::string from = out.buffer(loads[i]->buffer());
    const std::string address =
        text("{} + ({})", from, out.index(loads[i]->index - (shared == 0 ? lane : shared)));
    choice +=
        i + 1 < loads.size() ? text("{} ? {} : ", alternatives[i].condition, address) : address;
  }
  return shared == 0 ? text("({})", choice) : text("({}) + ({})", choice, out.index(shared - lane));
}

void Hooks::right(OperandPath path) {
  const Scalar value = heavy_.first->operands[1];
  if (path == OperandPath::TransposedCopy)
    return operand("Right", value, kDepth, Expr::index(kColumn, heavy_.columns), true);
  const Expr depth = depth_variable(heavy_.first, 1);
  if (heavy_.spans.size() == 1 && heavy_.spans[0].products.size() == 1)
    return operand("Right", value, kColumn, depth);

  const int64_t width = per_run(value);
  const Runs runs(depth, width);
  const bool copies = path == OperandPath::Copy && value->guard == 1;
  out.open("struct Right");
  out.name_variable(kDepth, "run");
  constant("kTransposed", false);
  constant("kCopies", copies);
  constant("kConstant", heavy_.is_constant_from(1));
  const std::string pack = text("Pack<{}, {}>", stored_type(value->dtype), width);
  if (copies) {
    out.open(
        "static FLY_INLINE Source source(const Params& p, Index batch, Index outer, Index run)");
    const std::vector<Alternative> alternatives = open_alternatives();
    const auto loads = mapped(alternatives, [&](const Alternative& a) {
      return in_runs(out.pool(), a.product->operands[1], runs);
    });
    const Expr bytes = min(depth->operands[0] - runs.run * width, width) * bytes_of(value->dtype);
    out.line("return {{{}, int({})}};", chosen_address(alternatives, loads),
             out.index(divides(width, depth->operands[0]) ? kVectorBytes : bytes));
    out.close();
  }
  out.open("static FLY_INLINE {} gather(const Params& p, Index batch, Index outer, Index run)",
           pack);
  for (const Alternative& alternative : open_alternatives()) {
    out.open("if ({})", alternative.condition);
    out.name_variable(kColumn, alternative.column);
    out.line("return {};",
             Lanes(out, width).gather(run_of(out.pool(), alternative.product->operands[1], depth)));
    out.close();
  }
  out.line("return {{}};");
  out.close();
  out.close(";");
}

void Hooks::factors() {
  const auto& how = std::get<graph::Contraction>(heavy_.first->what);
  const int64_t groups = heavy_.factor_groups();
  out.line("static constexpr Packing kPacking = Packing::{};",
           groups == 0                            ? "None"
           : how.packing == graph::Packing::Bytes ? "Bytes"
                                                  : "Nibbles");
  out.line("using Weight = {};", stored_type(heavy_.first->operands[groups == 0 ? 0 : 2]->dtype));
  constant("kGroups", groups);
  constant("kBase", how.base);
  constant("kHasSmallWholeZeros", how.small_whole_zeros);
  constant("kHasZeros", !heavy_.is_always(2, 0));
  constant("kHasScales", !heavy_.is_always(3, 1) || !heavy_.is_always(4, 0));
  constant("kHasOffsets", !heavy_.is_always(4, 0));
  constant("kHasWideScales", heavy_.has_wide_scales());
  if (groups == 0) return;

  loops::Substitution at_run(
      out.pool(), kKey, Expr::index(kKey, groups) * (heavy_.depth / (graph::kCodeRun * groups)));
  const auto factors_of = [&](Scalar product) {
    return mapped(std::span(product->operands).subspan(2),
                  [&](Scalar factor) { return at_run(factor); });
  };
  const std::vector<Scalar> own = factors_of(heavy_.first),
                            loads = loops::all_of_kind(own, loops::Kind::Load);
  out.open("struct FactorLoads");
  for (size_t i = 0; i < loads.size(); ++i)
    out.line("Pack<{}, 1> v{};", stored_type(loads[i]->dtype), i);
  out.close(";");
  out.open("static FLY_INLINE FactorLoads load_factors(const Params& p, Index outer, Index key)");
  const std::vector<Alternative> alternatives = open_alternatives();
  out.line("return {{{}}};", join(mapped(sequence(loads.size()), [&](int i) {
             const auto each = mapped(alternatives, [&](const Alternative& a) {
               return loops::all_of_kind(factors_of(a.product), loops::Kind::Load).at(i);
             });
             return text("load<1>({})", chosen_address(alternatives, each));
           })));
  out.close();
  out.open("static FLY_INLINE Factors factors(const Params& p, const FactorLoads& loaded)");
  for (size_t i = 0; i < loads.size(); ++i) out.bind(loads[i], text("loaded.v{}[0]", i));
  out.line("return {{{}}};", join(mapped(own, [&](Scalar factor) { return out.value(factor); })));
  out.close();
}

std::vector<BufferId> Hooks::kept_buffers() const {
  const schedule::Kernel& kernel = heavy_.job.kernel;
  std::vector<BufferId> kept;
  for (const schedule::Part& part : kernel.parts) {
    for (const BufferId buffer : out.module().buffers_read(part.stores)) {
      const bool is_made_here = std::ranges::count(kernel.prologue, buffer, &Store::buffer) > 0;
      if (is_made_here && buffer != kernel.prologue[0].buffer) push_unique(kept, buffer);
    }
  }
  return kept;
}

void Hooks::prologue(const RowTeam& team) {
  const std::vector<Store>& stores = heavy_.job.kernel.prologue;
  const std::vector<BufferId> kept = kept_buffers();
  constant("kHasPrologue", !stores.empty());
  constant("kRowThreads", team.threads);
  out.open("struct Kept");
  for (size_t i = 0; i < kept.size(); ++i)
    out.line("{} v{};", register_type(out.module().buffers[kept[i]].dtype), i);
  out.close(";");
  if (stores.empty()) return;
  out.line("template <class Keep, class Meanwhile>");
  out.open(
      "static FLY_INLINE void prologue(const Params& p, Index row, int thread, bool publishes, "
      "Kept& kept, Keep keep, Meanwhile meanwhile)");
  emit_row(out, stores, heavy_.depth, team, {stores[0].buffer, kept});
  out.close();
}

void Hooks::for_each_span(std::string_view column,
                          const std::function<void(const Heavy::Span&)>& body) {
  for (const Heavy::Span& span : heavy_.spans) {
    const auto count = std::ssize(span.products);
    const bool is_last = &span == &heavy_.spans.back();
    const std::string end = is_last ? "" : out.index(span.first + span.part->columns * count);
    out.open("{}{}", &span == heavy_.spans.data() ? "" : "else ",
             is_last ? "" : text("if ({} < {})", column, end));
    out.line("const Index own = quotient({} - {}, {});", column, out.index(span.first), count);
    out.name_variable(kColumn, "own");
    body(span);
    out.close();
  }
}

void Hooks::epilogue(int64_t width, bool takes_rounded) {
  const auto fits = [&](const Heavy::Span& span) {
    return divides(width, span.part->columns * std::ssize(span.products));
  };
  for (const Heavy::Span& span : heavy_.spans) width = std::max(width, std::ssize(span.products));
  while (!std::ranges::all_of(heavy_.spans, fits)) width /= 2;
  constant("kWidth", width);

  struct Split {
    Lanes lanes;
    std::vector<Store> stores;
    std::vector<Scalar> roots, from_prologue;
    std::vector<std::pair<Scalar, size_t>> early;  ///< Each with its member.
  };
  /// Of `Early` if it depends on the row, else of `ColumnLoads`. Parts share them.
  using Member = std::pair<bool, std::string>;
  std::vector<Member> members;
  const std::vector<BufferId> kept = kept_buffers();
  std::vector<Split> splits;
  for (const Heavy::Span& span : heavy_.spans) {
    const int64_t own_width = width / std::ssize(span.products);
    Split& split = splits.emplace_back(
        Split{Lanes(out, own_width),
              split_into_runs(out.pool(), span.part->stores,
                              Runs(Expr::index(kColumn, span.part->columns), own_width))});
    split.roots = out.pool().roots_of(split.stores);
    std::vector<Member> free = members;
    for (const Scalar load : split.lanes.independent_loads(split.roots)) {
      if (contains(kept, load->buffer())) {
        split.from_prologue.push_back(load);
        continue;
      }
      const Member wanted(load->uses(kRow), split.lanes.pack_type(load));
      const size_t member = std::ranges::find(free, wanted) - free.begin();
      if (member == members.size()) members.push_back(wanted);
      free.resize(members.size());
      free[member] = {};
      split.early.emplace_back(load, member);
    }
  }

  const auto for_each_split = [&](const std::function<void(Split&)>& body) {
    for (size_t s = 0; s < splits.size(); ++s) {
      const Heavy::Span& span = heavy_.spans[s];
      const std::string first = out.index(span.first / width);
      out.open("{}",
               splits.size() == 1
                   ? ""
                   : text("if (run >= {} && run < {})", first,
                          out.index((span.first + span.part->columns * std::ssize(span.products)) /
                                    width)));
      out.line("const Index column = run - {};", first);
      body(splits[s]);
      out.close();
    }
  };
  for (const bool by_row : {false, true}) {
    const std::string_view type = by_row ? "Early" : "ColumnLoads";
    out.open("struct {}", type);
    for (size_t i = 0; i < members.size(); ++i) {
      if (members[i].first == by_row) out.line("{} v{};", members[i].second, i);
    }
    out.close(";");
    out.open("static FLY_INLINE {} {}(const Params& p, Index batch, {}Index run)", type,
             by_row ? "load_early" : "load_column", by_row ? "Index row, " : "");
    out.line("{} loaded = {{}};", type);
    for_each_split([&](Split& split) {
      for (const auto& [load, member] : split.early) {
        if (members[member].first == by_row)
          out.line("loaded.v{} = {};", member, split.lanes.load_pack(load));
      }
    });
    out.line("return loaded;");
    out.close();
  }

  out.open(
      "static FLY_INLINE void finish(const Params& p, Index batch, Index row, Index run, const "
      "ColumnLoads& fixed, const Early& early, const Kept& kept, const Sums<Sum, kWidth>& sums)");
  for_each_split([&](Split& split) {
    for (const auto& [load, member] : split.early)
      split.lanes.bind_pack(load,
                            text("{}.v{}", members[member].first ? "early" : "fixed", member));
    for (const Scalar load : split.from_prologue)
      out.bind(load, text("kept.v{}", std::ranges::find(kept, load->buffer()) - kept.begin()));
    const std::vector<Scalar> products = schedule::heavy_scalars(out.module(), {1, split.stores});
    for (size_t i = 0; i < products.size(); ++i) {
      out.bind(products[i], products.size() == 1 ? "sums[lane]" : text("sums[lane * 2 + {}]", i));
    }
    if (takes_rounded) out.bind(first_rounding(out.pool(), split.stores).rounded, "sums[lane]");
    split.lanes.emit(split.roots, split.stores);
  });
  out.close();
}

Generated Hooks::finish(std::string_view header, std::string_view kernel, Launch launch) {
  constant("kThreads", launch.threads);
  out.close(";");
  return cuda::finish(heavy_.job, out, header, text("fly::{}<fly::Problem>::run(p)", kernel),
                      std::move(launch));
}

Rounding first_rounding(const loops::Pool& pool, const std::vector<Store>& stores) {
  const std::vector<Scalar> roots = pool.roots_of(stores), scalars = loops::in_order(roots);
  const auto only_user = [&](Scalar used) -> Scalar {
    const auto uses_it = [&](Scalar user) { return contains(user->inputs, used); };
    if (contains(roots, used) || std::ranges::count_if(scalars, uses_it) != 1) return nullptr;
    const Scalar user = *std::ranges::find_if(scalars, uses_it);
    return user->kind == loops::Kind::Apply ? user : nullptr;
  };
  const std::vector<Scalar> products = loops::all_of_kind(roots, loops::Kind::Product);
  if (products.size() != 1 || products[0]->dtype != DType::F32) return {};
  Rounding found{only_user(products[0])};
  if (found.rounded != nullptr && found.rounded->op() == Op::Add &&
      found.rounded->dtype == DType::F32) {
    found.addend = found.rounded->operands[found.rounded->operands[0] == products[0] ? 1 : 0];
    if (found.addend->uses(kRow) || found.addend == products[0]) return {};
    found.rounded = only_user(found.rounded);
  }
  return found.rounded != nullptr && found.rounded->op() == Op::Cast &&
                 is_half(found.rounded->dtype)
             ? found
             : Rounding();
}

int64_t prologue_width(const Job& job) {
  if (job.kernel.prologue.empty()) return 1;
  Printer scratch(job.module, DeviceKind::Cuda);
  return choose_width(scratch, job.kernel.prologue, Expr::index(kColumn, Heavy(job).depth));
}

}  // namespace flyback::codegen::cuda
