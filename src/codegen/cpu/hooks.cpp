#include "codegen/cpu/hooks.h"

#include "base/util.h"
#include "codegen/passes.h"
#include "program/program.h"

namespace flyback::codegen::cpu {
namespace {

constexpr int kPrefetchLines = 8;

std::string_view variable_name(loops::Coordinate coordinate) {
  static constexpr std::array names = {"batch", "row", "column", "k", "key"};
  return names.at(coordinate - loops::kBatch);
}

}  // namespace

Expr rows_per_task(Expr rows, int64_t most, int64_t grain, Expr tasks_per_piece) {
  constexpr int64_t kTasksPerThread = 3, kLeastTasks = 8, kLeastRows = 24;
  const Expr threads = program::cpu_threads(),
             wanted = min(kLeastTasks * (threads - 1), max(kLeastTasks, kTasksPerThread * threads));
  const Expr pieces = max(max(ceil_div(rows, most), 1),
                          min(ceil_div(wanted, max(tasks_per_piece, 1)), rows / kLeastRows));
  return ceil_div(max(ceil_div(rows, pieces), 1), grain) * grain;
}

bool is_in_panels(const Job& job, Scalar gemm, const select::CpuPanels& panels) {
  const Scalar b = gemm->operands[1];
  const Expr column = Expr::index(loops::kColumn, job.kernel.parts[0].columns),
             k = Expr::index(loops::kK, gemm->k());
  if (b != main_load(job.module, b) || b->guard != 1 || column.is_constant() || gemm->k()->low == 0)
    return false;
  // A panel is read with its padding, so the buffer must hold whole ones.
  const Shape strides = contiguous_strides(panels.shape_of(job.kernel.parts[0].columns, gemm->k()));
  const Expr start = b->index - offset_of(panels.indices_of(column, k), strides),
             panel = panels.columns * panels.padded(gemm->k());
  return !start.uses(column->indices | k->indices) && divides(panel, start) &&
         divides(panel, job.module.buffers[b->buffer()].elements);
}

Scalar main_load(const loops::Module& module, Scalar operand) {
  std::vector<Scalar> loads = loops::all_of_kind({&operand, 1}, loops::Kind::Load);
  std::erase_if(loads, [&](Scalar load) {
    const auto is_per_batch = [](Scalar looked_up) {
      return looked_up->indices == symbolic::index_bit(loops::kBatch);
    };
    return !std::ranges::all_of(load->inputs, is_per_batch) || is_by_value(module, load->buffer());
  });
  const auto largest =
      std::ranges::max_element(loads, {}, [&](Scalar load) { return module.elements_under(load); });
  return largest == loads.end() ? nullptr : *largest;
}

bool is_contiguous(const loops::Module& module, Scalar operand, Expr variable) {
  return operand == main_load(module, operand) && operand->guard == 1 &&
         !(operand->index - variable).uses(variable->indices);
}

bool has_constant_pitch(Scalar load, Expr row) {
  if (row.is_constant()) return true;
  const Expr first = replaced(load->index, row, 0);
  return load->index == first + row * (replaced(load->index, row, 1) - first);
}

Hooks::Hooks(const Job& job, DType packed, DType accumulator, bool uses_tiles)
    : ops(heavy_scalars(job.module, job.kernel.parts[0])),
      out(job.module, DeviceKind::Cpu),
      job_(job) {
  out.open("struct Problem");
  out.line("using Params = fly::Params;");
  out.line("using Packed = {};", stored_type(packed));
  out.line("using Acc = {};", stored_type(accumulator));
  constants({{"kVectorBytes", uses_tiles ? 64 : job.target.cpu().vector_bytes}});
  flags({{"kUsesTiles", uses_tiles}});
  if (job.kernel.kind == schedule::Kind::Attention) {
    size("queries", job.kernel.rows);
  } else {
    size("m", job.kernel.rows);
    size("n", job.kernel.parts[0].columns);
    write_groups();
  }
}

bool Hooks::is_grouped() const { return ops[0]->gemm_operands().group_ends != nullptr; }

void Hooks::write_groups() {
  flags({{"kIsGrouped", is_grouped()}});
  if (!is_grouped()) return;
  size("groups", ops[0]->groups());
  out.open("static FLY_INLINE i64 group_end(Params p, Index key)");
  out.line("return {};", out.value(ops[0]->gemm_operands().group_ends));
  out.close();
}

void Hooks::constants(std::initializer_list<std::pair<std::string_view, int64_t>> values) {
  const auto each =
      mapped(values, [](const auto& n) { return text("{} = {}", n.first, n.second); });
  out.line("static constexpr int {};", join(each));
}

void Hooks::flags(std::initializer_list<std::pair<std::string_view, bool>> values) {
  const auto each =
      mapped(values, [](const auto& t) { return text("{} = {}", t.first, t.second); });
  out.line("static constexpr bool {};", join(each));
}

void Hooks::size(std::string_view name, Expr formula) {
  out.line("static FLY_INLINE Index {}(Params p) {{ return {}; }}", name, out.index(formula));
}

/// The hardware prefetcher does not follow short lines that lie far apart.
void Hooks::write_prefetch(const std::vector<Store>& stores, const Line& line) {
  const Expr along = Expr::index(line.along, line.extent),
             across = Expr::index(line.across, line.lines);
  if (along.is_constant() || across.is_constant()) return;
  std::vector<std::pair<BufferId, Expr>> starts;
  const auto add = [&](BufferId buffer, Expr index) {
    const Expr start = index - along;
    if (start.uses(across->indices) && !start.uses(along->indices) &&
        out.pool().checks_in(index).empty())
      push_unique(starts, {buffer, start});
  };
  for (const Store& store : stores) {
    if (store.buffer >= 0 && reaches_memory(job_.module, store)) add(store.buffer, store.offset);
  }
  for (const Scalar scalar :
       loops::in_order(out.pool().roots_of(stores), &loops::ScalarNode::is_heavy)) {
    if (scalar->kind == loops::Kind::Load) add(scalar->buffer(), scalar->index);
  }
  if (starts.empty()) return;
  out.open("");
  out.name_variable(line.across, text("({} + {})", variable_name(line.across), kPrefetchLines));
  for (const auto& [buffer, start] : starts) {
    const std::string from = out.buffer(buffer);
    out.line("prefetch({} + begin + ({}), end - begin);", from, out.index(start));
  }
  out.close();
}

/// `body` gets the stores for one element, and its position counted from `begin`.
void Hooks::loop(std::vector<Store> stores, const Line& line, const Body& body) {
  write_prefetch(stores, line);
  const Expr variable = Expr::index(line.along, line.extent);
  const Expr plain = plain_run_length(out.pool(), stores, variable);
  const bool is_divided = !variable.is_constant() && plain.is_constant() && plain != line.extent;
  const int64_t length = is_divided ? std::gcd(plain->value, line.grain) : 1;
  // Runs that are too short to vectorize are not worth the divisions that they save.
  const bool uses_runs = length >= 4;
  const std::string_view name = variable_name(line.along);
  if (uses_runs) stores = split_into_runs(out.pool(), stores, Runs(variable, length));
  const std::vector<Scalar> roots = out.pool().roots_of(stores);
  for (const Scalar result : schedule::heavy_scalars(job_.module, {1, stores}))
    out.bind(result, "");  // Hides their operands.
  out.hoist(roots, {line.along, kLane});
  if (uses_runs) {
    out.open("for (Index {0} = begin / {1}; {0} < end / {1}; ++{0})", name, length);
    out.hoist(roots, {kLane});
    hoist_padding(out, roots, length);
  }
  open_lanes(out, roots, "lane", uses_runs ? std::to_string(length) : "end - begin");
  if (!uses_runs) out.line("const Index {} = begin + lane;", name);
  body(stores, uses_runs ? text("{} * {} + lane - begin", name, length) : "lane");
  out.close();
  if (uses_runs) out.close();
}

void Hooks::write_line(const Line& line, Scalar operand) {
  // A short line of short runs, such as a stem's patch, is unrolled, which makes its offsets
  // constant.
  if (line.is_whole && line.extent.is_constant() && line.extent->value <= kMostUnrolledLine) {
    const Expr plain =
        plain_run_length(out.pool(), {{.value = operand}}, Expr::index(line.along, line.extent));
    if (plain.hint() < 16 || (plain == line.extent && operand->index->divisions > 0 &&
                              slope(operand->index, Expr::index(line.along, line.extent)) != 1)) {
      for (const int i : sequence(line.extent->value)) {
        out.line("write(to, {}, Wide<{}>({}));", i, line.type,
                 out.value(loops::Substitution(out.pool(), line.along, i)(operand)));
      }
      return;
    }
  }
  loop({{.value = operand}}, line, [&](const std::vector<Store>& one, const std::string& position) {
    // A `score_mod` replaces the scores in place.
    for (const Scalar score : loops::all_of_kind({&one[0].value, 1}, loops::Kind::Score))
      out.bind(score, text("(to[{}] * scale())", position));
    out.line("write(to, {}, Wide<{}>({}));", position, line.type, out.value(one[0].value));
  });
}

void Hooks::write_load(const Line& line, Scalar operand) {
  out.open(
      "static FLY_INLINE void load_{}(Params p, Index batch, Index {}, Index begin, Index end, "
      "{}* to)",
      line.name, variable_name(line.across), line.type);
  write_line(line, operand);
  out.close();
}

void Hooks::write_load_b(const Line& line) {
  out.open(
      "static FLY_INLINE void load_b(Params p, int gemm, Index batch, Index {}, Index "
      "begin, Index end, {}* to)",
      variable_name(line.across), line.type);
  for (size_t i = 0; i < ops.size(); ++i) {
    out.open("{}", ops.size() == 1 ? "" : text("if (gemm == {})", i));
    write_line(line, ops[i]->operands[1]);
    out.close();
  }
  out.close();
}

void Hooks::write_panel_load(int64_t columns) {
  const Expr n = job_.kernel.parts[0].columns;
  out.open(
      "static FLY_INLINE void load_b(Params p, int gemm, Index batch, Index k, Index column, "
      "Index, Packed* to)");
  for (size_t i = 0; i < ops.size(); ++i) {
    const Scalar b = ops[i]->operands[1];
    const Expr column = Expr::index(loops::kColumn, n),
               step = replaced(b->index, column, 1) - replaced(b->index, column, 0);
    out.open("if (gemm == {})", i);
    out.line("const auto* from = {};", address_of(b));
    out.line("FLY_LANES");
    out.line("for (int lane = 0; lane < {}; ++lane) write(to, lane, read(from, lane * {}));",
             columns, out.index(step));
    out.close();
  }
  out.close();
}

void Hooks::write_fields(DType stored) {
  const graph::OperandFormat& format = ops[0]->gemm().b_format;
  const Scalar table = ops[0]->gemm_operands().table;
  out.line("using Stored = {};", stored_type(stored));
  constants({{"kBits", 8 * bytes_of(stored) / format.codes_per_element()}});
  flags({{"kHasTable", table != nullptr},
         {"kIsE2M1", format.codes == graph::OperandFormat::Codes::E2M1}});
  if (table == nullptr) return;
  out.open("static FLY_INLINE f32 table_entry(Params p, Index key)");
  out.line("return {};", out.value(table));
  out.close();
}

std::string Hooks::address_of(Scalar operand) {
  const Scalar load = main_load(job_.module, operand);
  if (load == nullptr) return "static_cast<const char*>(nullptr)";
  const std::string buffer = out.buffer(load->buffer());
  return text("{} + ({})", buffer, out.index(load->index));
}

void Hooks::write_address(const Line& line, Scalar operand) {
  out.open("static FLY_INLINE auto {}_address(Params p, Index batch, Index {}, Index {})",
           line.name, variable_name(line.across), variable_name(line.along));
  out.line("return {};", address_of(operand));
  out.close();
}

void Hooks::write_b_address() {
  out.open(
      "static FLY_INLINE const void* b_address(Params p, int gemm, Index batch, Index "
      "column, Index k)");
  for (size_t i = 0; i < ops.size(); ++i) {
    out.line("{}return {};", i + 1 < ops.size() ? text("if (gemm == {}) ", i) : "",
             address_of(ops[i]->operands[1]));
  }
  out.close();
}

void Hooks::write_epilogue(std::string_view parameters,
                           const std::function<std::string(size_t, const std::string&)>& result) {
  const schedule::Part& part = job_.kernel.parts[0];
  out.open(
      "static FLY_INLINE void epilogue(Params p, Index batch, Index row, Index begin, Index "
      "end, {})",
      parameters);
  loop(part.stores,
       {.across = loops::kRow,
        .along = loops::kColumn,
        .extent = part.columns,
        .lines = job_.kernel.rows},
       [&](const std::vector<Store>& stores, const std::string& position) {
         const std::vector<Scalar> results = schedule::heavy_scalars(job_.module, {1, stores});
         for (size_t i = 0; i < results.size(); ++i) out.bind(results[i], result(i, position));
         const std::vector<Scalar> roots = out.pool().roots_of(stores);
         for (const Scalar each : loops::all_of_kind(roots, loops::Kind::LogSumExp))
           out.bind(each, "log_sum_exp");
         for (const Scalar root : roots) out.value(root);
         for (const Store& store : stores) out.store(store);
       });
  out.close();
}

void Hooks::write_gemm_epilogue() {
  write_epilogue("const Acc* acc0, const Acc* acc1", [](size_t gemm, const std::string& position) {
    return text("acc{}[{}]", gemm, position);
  });
}

Generated Hooks::finish(std::string_view kernel, std::string_view header, int64_t scratch_bytes) {
  out.close(";");
  out.line("using Kernel = {}<Problem>;", kernel);
  out.line("static_assert(sizeof(Kernel::Scratch) <= {});", scratch_bytes);
  Generated generated = assemble(
      job_, out, header,
      entry_point(job_,
                  "fly::Kernel::run(p, task, *reinterpret_cast<fly::Kernel::Scratch*>(scratch))"));
  generated.scratch_bytes = static_cast<int>(scratch_bytes);
  return generated;
}

}  // namespace flyback::codegen::cpu
