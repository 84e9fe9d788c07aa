// Writes the struct that a GEMM or attention template takes: its sizes, its configuration and its
// hooks. The concepts in kernels/cuda/ say what each member means.
#pragma once

#include "codegen/cuda/problem.h"
#include "codegen/cuda/rows.h"

namespace flyback::codegen::cuda {

class Hooks {
 public:
  /// Opens the struct, with its types and sizes.
  explicit Hooks(const Problem& problem);

  template <class Number>
  void constant(std::string_view name, Number value) {
    out.line("static constexpr {} {} = {};", std::is_same_v<Number, bool> ? "bool" : "int", name,
             value);
  }
  /// A function that gives a size, which may differ from call to call.
  void size(std::string_view name, Expr value);

  /// Writes an if-else chain over the spans, by the variable `column`. In `body`, the loops' column
  /// is the span's own.
  void for_each_span(std::string_view column,
                     const std::function<void(const Problem::Span&)>& body);

  /// One of the GEMMs that a column of N may belong to.
  struct Alternative {
    Scalar gemm;
    std::string condition;  ///< It is the first whose condition holds.
    std::string column;     ///< The variable that holds its own column.
  };
  /// For the column of N in the variable `column`.
  std::vector<Alternative> declare_alternatives(std::string_view column);
  /// An expression for the address of `loads[i]`, where i is the alternative that applies.
  std::string select_address(const std::vector<Alternative>& alternatives,
                             const std::vector<Scalar>& loads);

  /// Closes the struct, and writes an entry point that runs `kernel<Problem>`. A `static_assert`
  /// checks that the launch's shared memory is the template's `kSharedBytes` plus `padding_bytes`.
  Generated finish(std::string_view header, std::string_view kernel, Launch launch,
                   int64_t padding_bytes = 0);

  const Problem& problem;
  Printer out;
};

// operand_hooks.cpp

/// A `ThreadLoaded` operand. In `value`, the variable `line` picks a line and `inner` runs along
/// it.
struct ThreadLoaded {
  Scalar value;
  int line;
  Expr inner;
  bool is_transposed = false, is_constant = false;
};
void write_operand(Hooks& hooks, std::string_view name, const ThreadLoaded& operand);
void write_a(Hooks& hooks, OperandPath path);
void write_b(Hooks& hooks, OperandPath path);
void write_k_range(Hooks& hooks);

// quantization_hooks.cpp

/// The members of `WithQuantizedB`.
void write_quantization(Hooks& hooks);
/// `kHasAScales`, and if so `a_scale_address`.
void write_a_scales(Hooks& hooks);

// prologue_hook.cpp

/// The members of `WithPrologue`, whether or not the kernel has one.
void write_prologue(Hooks& hooks, int64_t threads_per_row);
/// The length of the runs that the prologue's threads take.
int64_t prologue_width(const Problem& problem);
/// The values of a whole row that the prologue computes and the epilogue reads, such as its scale.
std::vector<BufferId> row_values(const Problem& problem);

// epilogue_hooks.cpp

struct EpilogueOptions {
  int64_t max_width = 8;  ///< Of a run.
  /// Its accumulators have already been through their `first_rounding`.
  bool takes_rounded = false;
};
/// The members of `WithEpilogue`.
void write_epilogue(Hooks& hooks, const EpilogueOptions& options = {});

/// `rounded` is `cast<f16 or bf16>(gemm + bias)`. The bias is the same in all rows, or absent.
struct Rounding {
  Scalar rounded = nullptr, bias = nullptr;
};
/// Finds one if the stores use that GEMM only through it.
Rounding first_rounding(const loops::Pool& pool, const std::vector<Store>& stores, Scalar gemm);

}  // namespace flyback::codegen::cuda
