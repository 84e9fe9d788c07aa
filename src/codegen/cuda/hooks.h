// Writes the struct that a heavy kernel's template takes: its sizes and its generated hooks.
//
// A template sees one product with one range of columns. When a kernel has several parts, they lie
// side by side in that range, and a part's two products take turns column by column.
#pragma once

#include "codegen/cuda/cuda.h"
#include "codegen/cuda/rows.h"

namespace flyback::codegen::cuda {

enum class OperandPath : uint8_t { Copy, TransposedCopy, Gather };

/// The variable that runs along the i-th operand's depth. Packed codes have fewer elements.
Expr depth_variable(Scalar product, size_t operand);

/// What the candidates of a heavy kernel need to know of it.
struct Heavy {
  explicit Heavy(const Job& job);

  /// How the i-th operand of a product can be fetched.
  OperandPath path(size_t operand, bool may_be_transposed) const;
  /// Whether operands from the i-th on read only memory that the program never writes.
  bool is_constant_from(size_t operand) const;

  bool is_banded() const { return std::get<graph::Contraction>(first->what).is_banded; }
  /// Whether all rows of such a tile sum over the same depths.
  bool allows_rows(int64_t tile) const { return !is_banded() || graph::kBand % tile == 0; }

  /// How many sets of factors each column of packed weights has, or 0 if it needs none.
  int64_t factor_groups() const;
  bool has_wide_scales() const;
  /// Whether the i-th operand is absent, or always `number`.
  bool is_always(size_t operand, double number) const;

  struct Span {
    const schedule::Part* part;
    std::vector<Scalar> products;
    Expr first;  ///< Its first column, as the template counts.
  };

  Job job;
  std::vector<Span> spans;
  Scalar first;  ///< The first product. All have the same left operand.
  DType element;
  Expr rows, columns, depth;
};

class Hooks {
 public:
  /// Opens the struct, with its types and sizes.
  explicit Hooks(const Heavy& heavy);

  template <class Number>
  void constant(std::string_view name, Number value) {
    out.line("static constexpr {} {} = {};", std::is_same_v<Number, bool> ? "bool" : "int", name,
             value);
  }
  void size(std::string_view name, Expr value);

  /// A struct that fetches `value`, whose lines are picked by `outer` and run along `inner`.
  void operand(std::string_view name, Scalar value, int outer, Expr inner, bool transposed = false);
  /// The part of the depth that a tile sums over.
  void depths();
  void left(OperandPath path);
  void right(OperandPath path);
  /// The zero, scale and offset of packed weights.
  void factors();
  /// Without a prologue in the kernel, it says so.
  void prologue(const RowTeam& team);
  /// Takes at most `width` of the template's columns at a time.
  /// With `takes_rounded`, its sums are the values of each part's `first_rounding`.
  void epilogue(int64_t width = 8, bool takes_rounded = false);

  /// Closes the struct, and runs `kernel<Problem>`.
  Generated finish(std::string_view header, std::string_view kernel, Launch launch);

  /// Opens a block for each part in turn, in which `own` is the part's own column, given the
  /// template's `column`.
  void for_each_span(std::string_view column, const std::function<void(const Heavy::Span&)>& body);

  Printer out;

 private:
  struct Alternative {
    Scalar product;
    std::string condition, column;
  };

  /// Declares each product's own column, given the template's `column`.
  std::vector<Alternative> open_alternatives();
  /// The address of a load that each product makes, chosen by the column.
  std::string chosen_address(const std::vector<Alternative>& alternatives,
                             const std::vector<Scalar>& loads);
  std::vector<BufferId> kept_buffers() const;

  const Heavy& heavy_;
};

/// Where stores see their one product only after `cast<half>(product + addend)`. The addend is the
/// same for all rows, or absent.
struct Rounding {
  Scalar rounded = nullptr, addend = nullptr;
};
Rounding first_rounding(const loops::Pool& pool, const std::vector<Store>& stores);

/// The widest run of the prologue's columns that is worth taking at a time.
int64_t prologue_width(const Job& job);

}  // namespace flyback::codegen::cuda
