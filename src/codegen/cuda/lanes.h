// Code for one thread's run of consecutive elements: vector loads, a loop over the run's "lanes",
// which are its elements and not a warp's threads, and vector stores.
#pragma once

#include "codegen/printer.h"

namespace flyback::codegen::cuda {

/// Its scalars have been split into runs of `width`, whose lane variable is `kLane`.
class Lanes {
 public:
  Lanes(Printer& out, int64_t width) : out_(out), width_(width), lane_(Expr::index(kLane, width)) {}

  /// Whether all lanes' elements lie side by side and aligned, with no unwanted one between two
  /// wanted ones.
  bool is_vector(Expr offset, Expr guard, DType dtype) const;
  /// One aligned vector, of which each lane takes a fixed element, or none for -1.
  struct Permuted {
    Expr start, guard;
    int64_t length;
    std::vector<int64_t> elements = {};
  };
  std::optional<Permuted> as_permuted(Scalar load) const;
  /// Whether all lanes can load it together: as a vector, as whole words, or as one element.
  bool can_load_at_once(Scalar scalar) const;
  /// The loads under `roots` that can be made at once, with nothing computed first.
  std::vector<Scalar> independent_loads(std::span<const Scalar> roots) const;

  std::string pack_type(Scalar load) const;
  /// The call that loads its pack. Zeros come instead unless `wanted`, if that is given.
  std::string load_pack(Scalar load, const std::string& wanted = "");
  /// If that is a plain load, with no guard.
  std::optional<std::string> address_of_pack(Scalar load);
  void bind_pack(Scalar load, const std::string& pack);

  /// Computes `roots` for each lane, runs `in_lane` there, and makes the stores unless `wanted` is
  /// false.
  void emit(std::span<const Scalar> roots, const std::vector<Store>& stores,
            const std::string& wanted = "", const std::function<void()>& in_lane = {});
  /// Computes `value` for each lane, and returns the expression of the pack.
  std::string gather(Scalar value);

 private:
  /// Narrow elements that lie side by side from `start` on, in the runs for which `holds`.
  struct Unaligned {
    Expr start, holds;
  };
  std::optional<Permuted> as_permuted(Scalar load, int64_t length) const;
  std::optional<Unaligned> as_unaligned(Scalar load) const;
  /// Whether it is one vector, or one element for all lanes.
  bool is_plain(Scalar load) const;
  std::string plain_address(Scalar load);

  Printer& out_;
  int64_t width_;
  Expr lane_;
};

/// The widest run of `variable`, up to `most`, that divides its extent and lets most accesses be
/// vectors. A narrower one is taken if it makes more gathers vectors.
int64_t choose_width(Printer& out, const std::vector<Store>& stores, Expr variable,
                     int64_t most = 8);

}  // namespace flyback::codegen::cuda
