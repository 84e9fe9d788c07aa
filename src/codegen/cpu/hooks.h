// Writes the struct that a GEMM or attention template takes: its sizes, its configuration, and
// hooks whose loops the system's compiler vectorizes. The concepts in kernels/cpu/ say what each
// member means. Hooks take `Params` by value, which shows that compiler that no store changes them.
#pragma once

#include "codegen/cpu/cpu.h"
#include "select/families/cpu.h"

namespace flyback::codegen::cpu {

/// Every tile's sides are multiples of this, so hooks may walk them in runs that divide it.
inline constexpr int64_t kTileGrain = 64;
/// See `Hooks::write_line`.
inline constexpr int64_t kMostUnrolledLine = 512;

/// Up to `most` rows, in multiples of `grain`, and fewer where a call's threads need more tasks.
/// Each such piece of the rows makes `tasks_per_piece` of those.
Expr rows_per_task(Expr rows, int64_t most, int64_t grain, Expr tasks_per_piece);

/// Whether a GEMM's B lies in memory in the order of those panels.
bool is_in_panels(const Job& job, Scalar gemm, const select::CpuPanels& panels);

/// The load under `operand` that says best where it lies in memory. Null if none does.
Scalar main_load(const loops::Module& module, Scalar operand);
/// Whether it is simply memory, whose elements follow each other along `variable`.
bool is_contiguous(const loops::Module& module, Scalar operand, Expr variable);
/// Whether each row starts a fixed distance after the last.
bool has_constant_pitch(Scalar load, Expr row);

class Hooks {
 public:
  /// Opens the struct, with its types.
  Hooks(const Job& job, DType packed, DType accumulator, bool uses_tiles = false);

  bool is_grouped() const;
  /// What a GEMM template's `batch` counts. See `rows_of`.
  Expr batches() const { return is_grouped() ? ops[0]->groups() + 1 : job_.kernel.batches; }

  void constants(std::initializer_list<std::pair<std::string_view, int64_t>> values);
  void flags(std::initializer_list<std::pair<std::string_view, bool>> values);
  void size(std::string_view name, Expr formula);

  /// How to walk an operand: `across` picks a line, and `along` runs through its `extent` elements.
  struct Line {
    std::string_view name = {};
    loops::Coordinate across, along;
    Expr extent;
    Expr lines = 1;  ///< If their number is given, each line prefetches a later one.
    std::string_view type = "Packed";
    int64_t grain = kTileGrain;  ///< `begin` and `end` are multiples of it, or else the extent.
    bool is_whole = false;       ///< They are 0 and the extent.
  };
  /// `load_NAME(p, batch, line, begin, end, to)`.
  void write_load(const Line& line, Scalar operand);
  /// `NAME_address(p, batch, line, element)` gives that of the operand's main load, or null.
  void write_address(const Line& line, Scalar operand);
  /// The same two for the B of each GEMM. They take the GEMM's number after `p`.
  void write_load_b(const Line& line);
  void write_b_address();
  /// `load_b` for a B that lies in panels. It loads a whole line of one, with its padding.
  void write_panel_load(int64_t columns);

  /// The members of `WithFields`, for a B whose elements have this type in memory.
  void write_fields(DType stored);

  /// `epilogue(p, batch, row, begin, end, PARAMETERS)`. `result` spells the value of one of `ops`,
  /// from its number and its position after `begin`.
  void write_epilogue(std::string_view parameters,
                      const std::function<std::string(size_t, const std::string&)>& result);
  /// Its parameters are each GEMM's accumulators.
  void write_gemm_epilogue();

  /// Closes the struct, and writes an entry point that runs `kernel<Problem>`. A `static_assert`
  /// checks that the template's `Scratch` fits in `scratch_bytes`.
  Generated finish(std::string_view kernel, std::string_view header, int64_t scratch_bytes);

  const std::vector<Scalar> ops;  ///< The kernel's GEMMs, or its attention.
  Printer out;

 private:
  using Body = std::function<void(const std::vector<Store>&, const std::string& position)>;
  void loop(std::vector<Store> stores, const Line& line, const Body& body);
  void write_prefetch(const std::vector<Store>& stores, const Line& line);
  void write_groups();
  void write_line(const Line& line, Scalar operand);
  std::string address_of(Scalar operand);

  const Job& job_;
};

}  // namespace flyback::codegen::cpu
