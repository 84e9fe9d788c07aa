// Instantiates `kernels/cpu_contraction.h`.
#include "base/util.h"
#include "codegen/cpu/cpu.h"
#include "codegen/passes.h"

namespace flyback::codegen::cpu {
namespace {

using loops::kColumn;
using loops::kDepth;

constexpr int64_t kMostTileRows = 288, kMostTileColumns = 256, kTileWords = 256;
/// Every tile's sides are multiples of this, so hooks may walk them in runs that divide it.
constexpr int64_t kTileGrain = 64;
constexpr int64_t kFewestTasks = 16;

/// What the operands are packed as: the narrowest type whose products the processor sums exactly.
DType packed_type(DType element, CpuLevel level) {
  if (element == DType::BF16 && level >= CpuLevel::Avx512Bf16) return element;
  if (is_float(element) || bytes_of(element) > 2) return widened(element);
  if (element == DType::I8 && level >= CpuLevel::Avx512) return element;
  return level >= CpuLevel::Avx2 ? DType::I16 : DType::I32;
}

class ContractionEmitter {
 public:
  explicit ContractionEmitter(const Job& job)
      : job_(job),
        part_(job.kernel.parts[0]),
        products_(heavy_scalars(job.module, part_)),
        out_(job.module) {}

  Generated generate() {
    const Scalar product = products_[0];
    const CpuLevel level = job_.target.level;
    const DType packed = packed_type(product->operands[0]->dtype, level);
    const Expr rows = job_.kernel.rows, column = Expr::index(kColumn, part_.columns),
               depth = Expr::index(kDepth, product->index);

    const int vector_bytes = level >= CpuLevel::Avx512 ? 64 : level == CpuLevel::Avx2 ? 32 : 16;
    const int sum_bytes = bytes_of(product->dtype), lanes = vector_bytes / sum_bytes;
    const int64_t block_rows =
        std::clamp<int64_t>(rows->high, 1, level == CpuLevel::Portable ? 4 : 6);
    int vectors = level >= CpuLevel::Avx512 ? 4 : 2;
    while (vectors > 1 && part_.columns->high <= vectors / 2 * lanes) vectors /= 2;
    const int64_t typical_rows = std::max<int64_t>(
        rows.is_constant() ? rows.hint() : std::min(rows->high, kMostTileRows), 1);
    const int64_t tile_rows =
        round_up(ceil_div(typical_rows, ceil_div(typical_rows, kMostTileRows)), block_rows);
    int64_t tile_columns = kMostTileColumns;
    const auto tasks = [&] {
      return job_.kernel.batches * ceil_div(rows, tile_rows) *
             ceil_div(part_.columns, tile_columns);
    };
    while (tile_columns > kTileGrain && tasks().hint() < kFewestTasks) tile_columns /= 2;
    const int64_t tile_depth = kTileWords * sum_bytes / bytes_of(packed);

    const Scalar first_load = first_load_of(product->operands[1]);
    const bool along_depth = first_load == nullptr || slope(first_load->index, column) == 0 ||
                             slope(first_load->index, depth) <= slope(first_load->index, column);

    out_.open("struct Problem");
    out_.line("using Params = fly::Params;");
    out_.line("using Packed = {};", stored_type(packed));
    out_.line("using Sum = {};", stored_type(product->dtype));
    out_.line("static constexpr int kVectorBytes = {}, kBlockRows = {}, kBlockVectors = {};",
              vector_bytes, block_rows, vectors);
    out_.line("static constexpr int kTileRows = {}, kTileColumns = {}, kTileDepth = {};", tile_rows,
              tile_columns, tile_depth);
    out_.line("static constexpr int kProducts = {};", products_.size());
    out_.line("static constexpr bool kRightLiesAlongDepth = {};", along_depth);
    for (const auto& [name, size] :
         {std::pair("rows", rows), {"columns", part_.columns}, {"depth", product->index}}) {
      out_.line("static Index {}([[maybe_unused]] const Params& p) {{ return {}; }}", name,
                out_.index(size));
    }
    out_.open(
        "static FLY_INLINE void left(const Params& p, Index batch, Index row, Index begin, Index "
        "end, Packed* to)");
    emit_packing(product->operands[0], depth, kDepth, kTileGrain);
    out_.close();
    out_.line("template <int Product>");
    out_.open(
        "static FLY_INLINE void right(const Params& p, Index batch, Index {}, Index begin, Index "
        "end, Packed* to)",
        along_depth ? "column" : "depth");
    for (size_t i = 0; i < products_.size(); ++i) {
      out_.open("if constexpr (Product == {})", i);
      emit_packing(products_[i]->operands[1], along_depth ? depth : column,
                   along_depth ? kDepth : kColumn, along_depth ? kTileGrain : vectors * lanes);
      out_.close();
    }
    out_.close();
    emit_epilogue(column);
    out_.close(";");
    out_.line("using Kernel = Contraction<Problem>;");

    const int64_t scratch_words = std::ssize(products_) * tile_rows * tile_columns +
                                  kTileWords * vectors * lanes +
                                  (tile_rows + lanes) * (kTileWords + 16) + tile_rows;
    out_.line("static_assert(sizeof(Kernel::Scratch) <= {});", scratch_words * sum_bytes);
    Generated generated = assemble(
        job_, out_, "cpu_contraction.h",
        entry_point(
            job_, "fly::Kernel::run(p, task, *reinterpret_cast<fly::Kernel::Scratch*>(scratch))"));
    generated.blocks = tasks();
    generated.scratch_bytes = static_cast<int>(scratch_words * sum_bytes);
    generated.tile = text("{}x{}x{} in {}", tile_rows, tile_columns, tile_depth, packed);
    return generated;
  }

 private:
  static Scalar first_load_of(Scalar operand) {
    const std::vector<Scalar> loads = loops::all_of_kind({&operand, 1}, loops::Kind::Load);
    return loads.empty() ? nullptr : loads[0];
  }

  /// Loops over `variable` from `begin` to `end`. `body` gets the stores for one element, and its
  /// position counted from `begin`.
  void emit_loop(std::vector<Store> stores, Expr variable, int id, int64_t grain,
                 const std::function<void(const std::vector<Store>&, const std::string&)>& body) {
    const Expr plain = plain_run_length(out_.pool(), stores, variable);
    const bool is_divided =
        !variable.is_constant() && plain.is_constant() && plain != variable->operands[0];
    const int64_t length = is_divided ? std::gcd(plain->value, grain) : 1;
    const std::string name = id == kDepth ? "depth" : "column";
    if (length >= 4) stores = split_into_runs(out_.pool(), stores, Runs(variable, length));
    const std::vector<Scalar> roots = out_.pool().roots_of(stores);
    for (const Scalar product : schedule::heavy_scalars(job_.module, {1, stores}))
      out_.bind(product, "");  // Hides their operands.
    out_.hoist(roots, {id, kLane});
    if (length >= 4) {
      out_.open("for (Index {0} = begin / {1}; {0} < end / {1}; ++{0})", name, length);
      out_.hoist(roots, {kLane});
    }
    out_.line("#pragma omp simd");
    out_.open("{}", length >= 4 ? text("for (Index lane = 0; lane < {}; ++lane)", length)
                                : text("for (Index {0} = begin; {0} < end; ++{0})", name));
    body(stores, length >= 4 ? text("{} * {} + lane - begin", name, length) : name + " - begin");
    out_.close();
    if (length >= 4) out_.close();
  }

  void emit_packing(Scalar operand, Expr variable, int id, int64_t grain) {
    emit_loop({{.value = operand}}, variable, id, grain,
              [&](const std::vector<Store>& one, const std::string& position) {
                out_.line("write(to, {}, Wide<Packed>({}));", position, out_.value(one[0].value));
              });
  }

  void emit_epilogue(Expr column) {
    out_.open(
        "static FLY_INLINE void epilogue(const Params& p, Index batch, Index row, Index begin, "
        "Index end, const Sum* sums0, const Sum* sums1)");
    emit_loop(part_.stores, column, kColumn, kTileGrain,
              [&](const std::vector<Store>& stores, const std::string& position) {
                const std::vector<Scalar> products =
                    schedule::heavy_scalars(job_.module, {1, stores});
                for (size_t i = 0; i < products.size(); ++i)
                  out_.bind(products[i], text("sums{}[{}]", i, position));
                for (const Scalar root : out_.pool().roots_of(stores)) out_.value(root);
                for (const Store& store : stores) out_.store(store);
              });
    out_.close();
  }

  const Job& job_;
  const schedule::Part& part_;
  std::vector<Scalar> products_;
  Printer out_;
};

}  // namespace

Generated generate_contraction(const Job& job) { return ContractionEmitter(job).generate(); }

}  // namespace flyback::codegen::cpu
